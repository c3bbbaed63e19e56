"""Each scatter structure, compared with its dense matrices."""

import numpy as np
import pytest
import torch
from sklearn.mixture import GaussianMixture as SklearnMixture
from torch.utils._python_dispatch import TorchDispatchMode

import stm
from stm.mixtures.conversion import build_sklearn_attributes
from stm.mixtures.scatter import STRUCTURES
from tests.helpers import (
    compute_mean_log_prob,
    compute_scipy_log_prob,
    get_dense_parameters,
    make_structured_model,
)

parametrize_structures = pytest.mark.parametrize("structure", STRUCTURES)
parametrize_families = pytest.mark.parametrize("nu", [None, 4.0])


@parametrize_structures
@parametrize_families
@pytest.mark.parametrize("spread", [1.0, 1e4])
def test_log_prob_matches_scipy_in_float32(structure, nu, spread):
    model = make_structured_model(structure, nu, spread=spread).float()
    x = model.sample(200)
    expected = compute_scipy_log_prob(x.double().numpy(), *get_dense_parameters(model))
    np.testing.assert_allclose(model.log_prob(x).detach(), expected, atol=2e-3)


@parametrize_structures
@parametrize_families
def test_gradients_match_finite_differences(structure, nu):
    model = make_structured_model(structure, nu, n_components=2, dim=4)
    names, values = zip(*model.named_parameters(), strict=True)

    def compute_log_prob(x, *parameters):
        return torch.func.functional_call(model, dict(zip(names, parameters, strict=True)), (x,))

    assert torch.autograd.gradcheck(
        compute_log_prob, (model.sample(3).requires_grad_(), *values), fast_mode=True
    )


@parametrize_structures
@parametrize_families
def test_marginal_times_conditional_equals_joint(structure, nu):
    model, x = make_structured_model(structure, nu), torch.randn(5, dtype=torch.float64)
    observed, unobserved = [3, 0], [1, 2, 4]
    weights, means, scatter, *family_parameters = get_dense_parameters(model)
    marginal = model.marginal(observed).log_prob(x[observed])
    expected = compute_scipy_log_prob(
        x[observed], weights, means[:, observed], scatter[:, observed][..., observed], *family_parameters
    )
    assert marginal.item() == pytest.approx(expected[0])
    torch.testing.assert_close(
        marginal + model.condition(observed, x[observed]).log_prob(x[unobserved]), model.log_prob(x)
    )


@parametrize_structures
def test_sample_covariance_matches_scatter(structure):
    model = make_structured_model(structure, n_components=1)
    torch.testing.assert_close(model.sample(40_000).T.cov(), model.scatter[0], atol=0.06, rtol=0)


@pytest.mark.parametrize(
    ("structure", "n_components", "dim"),
    [("tied", 3, 5), ("spherical", 3, 5), ("diag", 3, 5), ("diag", 30, 130)],
)
def test_em_step_matches_sklearn(structure, n_components, dim):
    model = make_structured_model(structure, n_components=n_components, dim=dim)
    x, start = model.sample(1500), build_sklearn_attributes(model.mixture())
    start = {f"{name}_init": start[f"{name}_"] for name in ("weights", "means", "precisions")}
    with pytest.warns(UserWarning):
        estimator = SklearnMixture(n_components, covariance_type=structure, max_iter=1, **start).fit(
            x.numpy()
        )
    stm.fit(model.assign(model.mixture()), x, "em", max_iter=1, shrinkage=0, floor=0)
    for name, actual in build_sklearn_attributes(model.mixture()).items():
        np.testing.assert_allclose(actual, getattr(estimator, name), atol=1e-4, err_msg=name)


@pytest.mark.parametrize("structure", ["tied", "diag", "spherical", "low-rank"])
@pytest.mark.parametrize(
    ("method", "nu"),
    [("em", None), ("mmf", 4.0), ("online", 4.0), ("palm", 4.0), ("ipalm", None), ("ispring", 4.0)],
)
def test_every_method_fits_every_structure(structure, method, nu):
    true_model = make_structured_model(structure, nu, spread=3.0).float()
    x, model = true_model.sample(3000), type(true_model)(3, 5, structure=structure)
    stm.fit(model, x, method, batch_size=1000, max_iter=40, starts=3)
    assert compute_mean_log_prob(model, x) > compute_mean_log_prob(true_model, x) - 0.01


class MaxNumelRecorder(TorchDispatchMode):
    max_numel = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.max_numel = max(self.max_numel, result.numel())
        return result


@pytest.mark.parametrize("structure", ["diag", "spherical", "low-rank"])
@pytest.mark.parametrize("method", ["mmf", "ispring"])
def test_compact_structures_allocate_no_dense_matrix(structure, method):
    x, model = torch.randn(60, 1000), stm.StudentTMixture(2, 1000, structure=structure)
    with MaxNumelRecorder() as recorder:
        stm.fit(model, x, method, max_iter=2, starts=1)
        model.condition([0], [0.0]).sample(2)
    assert x.numel() <= recorder.max_numel < 1000**2 / 2


@parametrize_structures
def test_save_and_load_preserve_structure_and_fixed_nu(structure, tmp_path):
    model = stm.StudentTMixture(3, 4, structure=structure, nu=3.0)
    stm.fit(model, torch.randn(100, 4), max_iter=2, starts=1)
    stm.save(model, tmp_path / "model")
    loaded = stm.load(tmp_path / "model")
    assert (loaded.structure, loaded.nu.tolist()) == (structure, [3.0] * 3)
    assert torch.equal(loaded.scatter, model.scatter)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"structure": "diagonal"}, "'diag'"),
        ({"rank": 2}, "does not apply"),
        ({"structure": "low-rank", "rank": 9}, "rank"),
        ({"nu": 0}, "nu must"),
    ],
)
def test_invalid_options_raise_value_error(options, message):
    with pytest.raises(ValueError, match=message):
        stm.StudentTMixture(2, 3, **options)
