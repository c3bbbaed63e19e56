"""The documented accuracy on real patches. The interpreter rounds the float16 operands as a GPU does."""

from dataclasses import replace

import pytest
import torch

import stm
from stm import kernels
from stm.mixtures.mixture import Mixture
from stm.numerics.families import Gaussian
from stm.numerics.patch_grids import PatchGrid
from tests.helpers import add_noise, compute_psnr, load_photo
from tests.kernels import reference
from tests.kernels.reference import DEVICE

MAX_MEAN_ERROR, MAX_ERROR = 1e-3, 0.05  # nats
MAX_PSNR_ERROR = 0.01  # dB


@pytest.fixture(scope="module")
def prior():
    return stm.bundled("grey").requires_grad_(False).to(DEVICE)


@pytest.fixture(scope="module")
def rows(prior):
    """Patches from all over the photograph."""
    image = stm.images.to_grey(stm.images.sample()).to(DEVICE)
    patches = PatchGrid(image.shape, prior.size, prior.size).extract_patches(image)
    return prior.encode(patches[torch.linspace(0, len(patches) - 1, 512).long()])


@pytest.fixture
def large_tiles(fused, monkeypatch):
    """The interpreter's time is proportional to the tile count, not the row count."""
    if DEVICE.type == "cpu":
        monkeypatch.setattr("stm.kernels.fused.scoring.BLOCK_ROWS", 512)


def subsample_components(prior, step):
    log_weights, *others = (t[::step] for t in prior.model.mixture().tensors())
    return Mixture.from_dense(log_weights.log_softmax(0), *others)


def compute_errors(rows, mixture):
    return kernels.compute_log_prob(rows, mixture.components) - reference.compute_log_joint(
        rows, mixture
    ).logsumexp(1)


def test_log_likelihood_is_within_documented_bounds(large_tiles, backend, prior, rows):
    student = subsample_components(prior, 1 if DEVICE.type == "cuda" or backend == "torch" else 4)
    for mixture in (student, replace(subsample_components(prior, 5), family=Gaussian())):
        error = compute_errors(rows, mixture)
        assert error.mean().abs() < MAX_MEAN_ERROR
        assert error.abs().max() < MAX_ERROR


def test_accuracy_depends_on_low_halves(large_tiles, prior, rows, monkeypatch):
    from stm.kernels.fused.whitening import Whitening

    mixture, build_whitening = subsample_components(prior, 20), Whitening.from_whiteners
    baseline_error = compute_errors(rows, mixture).abs().max()
    monkeypatch.setattr(
        Whitening, "from_whiteners", lambda *tables: (w := build_whitening(*tables))._replace(low=w.low * 0)
    )
    assert compute_errors(rows, mixture).abs().max() > 30 * baseline_error


def test_screening_rescores_few_entries_and_accuracy_depends_on_them(fused, prior, rows, monkeypatch):
    from stm.kernels.fused import scoring, screening

    monkeypatch.setattr(scoring, "MIN_SCREENED_COMPONENTS", 1)
    mixture, rows = subsample_components(prior, 5), rows[::4]
    scorer = scoring.Scorer.from_components(mixture.components)
    [(_, rescored, _)] = scorer.iterate_tables(rows, None)
    baseline_error = compute_errors(rows, mixture).abs().max()
    monkeypatch.setattr(screening, "TOLERANCE", 2.0)
    [(_, screened, _)] = scorer.iterate_tables(rows, None)
    assert (rescored != screened).float().mean() < 0.15
    assert compute_errors(rows, mixture).abs().max() > 30 * baseline_error

    expected = (mixture.components.whiteners @ rows.double().T).norm(dim=1)
    screening_operands = scorer.screening
    lengths = ((rows - screening_operands.centre[:63]) * screening_operands.gains[:63]).norm(dim=1)
    assert ((screened.sqrt() - expected).abs() <= screening_operands.sensitivities[:, None] * lengths).all()


def test_skipped_rows_do_not_change_second_moments(large_tiles, prior, rows):
    mixture = subsample_components(prior, 40)
    actual = kernels.compute_statistics(rows, mixture.components)
    expected = reference.compute_statistics(rows, mixture)
    whiteners = mixture.components.whiteners
    error, size = (
        torch.linalg.matrix_norm(whiteners @ s @ whiteners.mT)
        for s in (actual.second_moments - expected.second_moments, expected.second_moments)
    )
    assert (error < 1e-4 * size).all()


def test_denoising_matches_float64(large_tiles, prior):
    if DEVICE.type == "cpu":  # all 200 components would take the interpreter most of a minute
        mixture = subsample_components(prior, 34)
        prior = stm.PatchPrior(stm.StudentTMixture.from_parameters(mixture.weights, *mixture.tensors()[1:]))
    clean = load_photo(12 if DEVICE.type == "cpu" else 128).to(DEVICE)
    y = add_noise(clean, 0.1)
    actual, expected = (stm.denoise(image, 0.1, prior=prior) for image in (y, y.double()))
    assert abs(compute_psnr(actual, clean) - compute_psnr(expected.float(), clean)) < MAX_PSNR_ERROR
    # On a GPU the gate's network runs in float16.
    assert (actual - expected).abs().max() < (1e-4 if DEVICE.type == "cpu" else 1 / 255)


@pytest.mark.parametrize("method", ["em", "ispring"])
def test_fit_matches_torch_backend(large_tiles, rows, method):
    def fit_parameters(backend):
        kernels.use(backend)
        model = stm.StudentTMixture(2, 6).to(DEVICE)
        stm.fit(model, rows[::4, :6], method, starts=1, max_iter=2, tol=0, batch_size=32)
        return model.mixture().tensors()

    torch.testing.assert_close(fit_parameters("triton"), fit_parameters("torch"), rtol=1e-3, atol=1e-6)
