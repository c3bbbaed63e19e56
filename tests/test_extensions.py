"""Extension points: a family, a scatter structure, an operator, a restorer and an estimator."""

import math
from contextlib import ExitStack
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
import torch
from scipy import special
from torch import Tensor

import stm
from stm.mixtures.density import DENSITIES
from stm.mixtures.modules import MixtureModel
from stm.mixtures.scatter import STRUCTURES, Scatter
from stm.numerics.families import Family
from stm.operators import Downsample, Operator
from stm.optim.estimators import ESTIMATORS, Estimate, Minibatch
from stm.restoration import RESTORERS, Restorer
from tests.helpers import (
    add_noise,
    compute_mean_log_prob,
    compute_psnr,
    compute_scipy_log_prob,
    get_dense_parameters,
    load_photo,
    make_random_model,
)


@pytest.fixture(autouse=True)
def restore_registries():
    with ExitStack() as stack:
        for registry in (DENSITIES, STRUCTURES, RESTORERS, ESTIMATORS):
            stack.enter_context(mock.patch.dict(registry))
        yield


@pytest.fixture
def model_type():
    """A model class with contaminated Gaussian components: 10% of the rows have 3 times the deviation."""

    def compute_log_terms(delta, dim):
        return torch.stack([math.log(0.9) - delta / 2, math.log(0.1 / 3**dim) - delta / 18])

    @dataclass(frozen=True)
    class Contaminated(Family):
        def log_normalizer(self, dim):
            return -dim / 2 * math.log(2 * math.pi)

        def log_kernel(self, delta, dim, rough=False):
            return compute_log_terms(delta, dim).logsumexp(0)

        def weigh(self, responsibilities, delta, dim):
            narrow, wide = compute_log_terms(delta, dim).softmax(0)
            return responsibilities * (narrow + wide / 9)

        def draw_scales(self, components, generator):
            return 1 + 8.0 * (torch.rand(components.shape, generator=generator) < 0.1)

        def scale_grid(self, like):  # required only for restoration
            return like.new_tensor([[1, 9]] * len(like)), like.new_tensor([[0.9, 0.1]] * len(like)).log()

    class ContaminatedMixture(MixtureModel):
        kind, family_type = "contaminated-mixture", Contaminated

    return ContaminatedMixture


def save_and_load(model, directory):
    stm.save(model, directory / "model")
    return stm.load(directory / "model")


@pytest.mark.parametrize("method", ["em", "online", "ispring"])
def test_custom_family_scores_samples_fits_and_saves(model_type, method, tmp_path):
    true_model = model_type(2, 3).double()
    true_model.means.data = 10 * torch.eye(2, 3).double()
    x, (weights, means, scatter) = true_model.sample(4000), get_dense_parameters(true_model)
    log_terms = [
        np.log(weight) + compute_scipy_log_prob(x, weights, means, scale * scatter)
        for weight, scale in ((0.9, 1), (0.1, 9))
    ]
    np.testing.assert_allclose(true_model.log_prob(x).detach(), special.logsumexp(log_terms, 0))

    model, gaussian = model_type(2, 3), stm.GaussianMixture(2, 3)
    stm.fit(model, x.float(), method, batch_size=1000)
    stm.fit(gaussian, x.float())
    assert compute_mean_log_prob(save_and_load(model, tmp_path), x) == pytest.approx(
        compute_mean_log_prob(true_model, x), abs=0.02
    )
    assert compute_mean_log_prob(model, x) > compute_mean_log_prob(gaussian, x) + 0.2


def test_custom_family_denoises_images(model_type):
    prior, x = stm.PatchPrior(model_type(6, 15, zero_mean=True)), load_photo(48)
    stm.fit(prior, load_photo(128, top=250, left=50), "em", max_iter=10)
    y = add_noise(x, 0.1)
    assert compute_psnr(stm.denoise(y, 0.1, prior=prior), x) > compute_psnr(y, x) + 6


@pytest.mark.parametrize("method", ["em", "online", "ispring"])
def test_custom_structure_fits_and_saves(method, tmp_path):
    mask = torch.block_diag(torch.ones(2, 2), torch.ones(2, 2))

    @dataclass(frozen=True)
    class Pairs(Scatter):
        """The first two columns are independent of the last two."""

        name = "pairs"
        matrices: Tensor

        @classmethod
        def blank(cls, deviations, rank):
            return {"root": torch.diag_embed(deviations)}

        @classmethod
        def from_raw(cls, raw, floor):
            root = raw["root"] * mask
            return cls(root.mT @ root + torch.diag_embed(floor))

        def raw(self, floor):
            values, vectors = torch.linalg.eigh(self.matrices - torch.diag_embed(floor))
            return {"root": vectors * values.clamp(min=0).sqrt()[..., None, :] @ vectors.mT}

        def dense(self):
            return self.matrices

        def fitted(self, moments, floor):
            return Pairs(moments * mask)

        def direction(self, raw, relative, boost):
            step = relative["root"] @ raw["root"].mT / 2
            return {"root": step @ raw["root"]}, 2 * torch.linalg.matrix_norm(step)

    weights, means, scatter = get_dense_parameters(make_random_model(2, 4, spread=6.0))
    true_model = stm.StudentTMixture.from_parameters(weights, means, scatter * mask.numpy(), 4.0).float()
    x, model = true_model.sample(4000), stm.StudentTMixture(2, 4, structure="pairs")
    stm.fit(model, x, method, batch_size=1000)
    assert not (model.scatter * (1 - mask)).any()
    assert compute_mean_log_prob(save_and_load(model, tmp_path), x) == pytest.approx(
        compute_mean_log_prob(true_model, x), abs=0.02
    )


def test_restore_inverts_custom_operator():
    class ShiftBlend(Operator):
        """Blend the image with a copy shifted three pixels to the right."""

        def A(self, x):
            return 0.6 * x + 0.4 * x.roll(3, -1)

        def A_adjoint(self, y):
            return 0.6 * y + 0.4 * y.roll(-3, -1)

    x = load_photo(48)
    y = add_noise(ShiftBlend().A(x), 0.01)
    for method in ("epll", "tv"):
        assert compute_psnr(stm.restore(y, ShiftBlend(), 0.01, method=method), x) > compute_psnr(y, x) + 6


def test_tasks_dispatch_to_custom_restorer():
    class InitialEstimateRestorer(Restorer, method="first-guess"):
        def solve(self, measurement):
            return measurement.operator.guess(measurement.y)

    y = load_photo(8)
    assert torch.equal(stm.upscale(y, 2, method="first-guess"), Downsample(2).guess(y))
    assert torch.equal(stm.denoise(y, 0.1, method="first-guess"), y)


def test_fit_uses_custom_estimator():
    batches = []

    class SequentialBatches(Minibatch):
        """Batches of consecutive rows."""

        name = "in-order"

        def __call__(self, block, sweep):
            batches.append((torch.arange(self.batch_size) + sweep * self.batch_size) % self.n_samples)
            sample = block.evaluate(batches[-1])
            return Estimate(sample.loss, sample.gradient, [sample], **self.coverage(self.batch_size))

    true_model = make_random_model(2, 3, 4.0, spread=6.0).float()
    x, model = true_model.sample(4000), stm.StudentTMixture(2, 3)
    stm.fit(model, x, "ispring", estimator="in-order", batch_size=1000, max_iter=60, tol=0)
    assert (
        len(batches) == 60 and compute_mean_log_prob(model, x) > compute_mean_log_prob(true_model, x) - 0.01
    )
