import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import stm
from stm.restoration import tiling
from tests.helpers import add_noise, compute_psnr, fit_small_prior, load_photo


@pytest.mark.parametrize("colour", [False, True])
@pytest.mark.parametrize("level", [2, 25, 75])
def test_gated_psnr_exceeds_ungated_at_every_noise_level(colour, level):
    x, ungated = load_photo(96, colour), stm.bundled("colour" if colour else "grey")
    y, ungated.tuning = add_noise(x, level / 255), None
    assert compute_psnr(stm.denoise(y, level / 255), x) > compute_psnr(
        stm.denoise(y, level / 255, prior=ungated), x
    )


@pytest.mark.parametrize("colour", [False, True])
def test_tiled_gated_result_matches_untiled(monkeypatch, colour):
    y = add_noise(load_photo(300, colour)[..., :40, :], 0.1).double()
    untiled = stm.denoise(y, 0.1)
    monkeypatch.setattr(
        tiling, "split_into_tiles", lambda shape, _: [[slice(0, 40)], [slice(0, 151), slice(151, 300)]]
    )
    torch.testing.assert_close(stm.denoise(y, 0.1), untiled)


def test_gated_gradients_match_finite_differences():
    y, denoiser = add_noise(load_photo(12), 0.1).double(), stm.Denoiser()
    sigma = torch.tensor(0.1, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        denoiser, (y.requires_grad_(), sigma), eps=1e-8, atol=1e-4, fast_mode=True
    )


@pytest.mark.parametrize(
    ("size", "dtype", "atol"),
    [(16, torch.float32, 1e-5), (160, torch.float32, 1e-3), (160, torch.float64, 1e-9)],
)
def test_torch_func_grad_agrees_with_backward(size, dtype, atol):
    """At size 160 `backward` sends float32 products to oneDNN and `torch.func` to MKL, which may round
    differently. That changes the gradient by up to 3e-4, so the strict comparison is in float64."""
    y, denoiser = add_noise(load_photo(size), 0.1).to(dtype), stm.Denoiser()
    actual = torch.func.grad(lambda y: denoiser(y, 0.1).square().sum())(y)
    denoiser(y.requires_grad_(), 0.1).square().sum().backward()
    torch.testing.assert_close(actual, y.grad, atol=atol, rtol=0)


def test_second_call_reuses_factorisation():
    class OperatorRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            operator_names.add(function.overloadpacket.__name__)
            return function(*args, **kwargs or {})

    prior, y, factorisations = stm.bundled("grey"), add_noise(load_photo(16), 0.1), []
    for _ in range(2):
        operator_names = set()
        with OperatorRecorder():
            stm.denoise(y, 0.1, prior=prior)
        factorisations.append({name for name in operator_names if "eigh" in name or "baddbmm" in name})
    assert factorisations[0] and not factorisations[1]


def test_gate_round_trips_through_model_file(tmp_path):
    prior, y = fit_small_prior(), add_noise(load_photo(24), 0.1)
    stm.tune(prior, load_photo(64), max_iter=2, batch_size=1)
    stm.save(prior, tmp_path / "prior")
    assert torch.equal(
        stm.denoise(y, 0.1, prior=stm.load(tmp_path / "prior")), stm.denoise(y, 0.1, prior=prior)
    )


def test_refitting_density_preserves_gated_result():
    prior, y = fit_small_prior(), add_noise(load_photo(24), 0.1)
    stm.tune(prior, load_photo(64), max_iter=2, batch_size=1)
    before, density = stm.denoise(y, 0.1, prior=prior), copy.deepcopy(prior.model)
    stm.fit(prior, load_photo(64, top=400, left=300), "em", max_iter=3)
    assert not torch.allclose(density.scatter, prior.model.scatter, rtol=0.1)
    torch.testing.assert_close(stm.denoise(y, 0.1, prior=prior), before, atol=1e-4, rtol=0)


def test_inherit_true_improves_initial_gate_psnr():
    x, scores = load_photo(48), {}
    y = add_noise(x, 0.1)
    for inherit in (True, False):
        prior = fit_small_prior(size=8)
        stm.tune(prior, load_photo(32), max_iter=1, batch_size=1, inherit=inherit)
        scores[inherit] = compute_psnr(stm.denoise(y, 0.1, prior=prior), x)
    assert scores[True] > scores[False] + 0.5


def test_tuning_3d_gate_improves_psnr():
    field = torch.nn.functional.interpolate(torch.randn(1, 1, 6, 6, 6), (18,) * 3, mode="trilinear")
    prior, x = stm.PatchPrior(stm.StudentTMixture(3, 63, zero_mean=True), ndim=3), (4 * field).sigmoid()
    stm.fit(prior, add_noise(x, 0.003), max_iter=3)
    y, scores = add_noise(x, 0.1), []
    for steps in (1, 15):
        prior.tuning = None
        stm.tune(prior, x, max_iter=steps, batch_size=1)
        scores.append(compute_psnr(stm.denoise(y, 0.1, prior=prior), x))
    assert scores[1] > scores[0] > compute_psnr(y, x) + 3
