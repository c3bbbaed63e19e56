import deepinv
import pytest
import torch
from torch import nn

import stm
from tests.helpers import add_noise, compute_psnr, fit_small_prior, load_photo


@pytest.mark.parametrize("task", ["denoise", "inpaint"])
def test_gradients_in_image_noise_level_and_prior_match_finite_differences(task):
    prior, y = (
        fit_small_prior(n_components=6, size=3, dtype=torch.float64),
        add_noise(load_photo(9), 0.1).double(),
    )
    module, operator_arguments = stm.Denoiser(prior), ()
    if task == "inpaint":
        module, operator_arguments = stm.EPLL(prior), (stm.operators.Mask(torch.rand(9, 9) > 0.3),)
    names, values = zip(*module.named_parameters(), strict=True)

    def run_module(y, sigma, *parameters):
        return torch.func.functional_call(
            module, dict(zip(names, parameters, strict=True)), (y, *operator_arguments, sigma)
        )

    inputs = (y.requires_grad_(), torch.tensor(0.1, dtype=torch.float64, requires_grad=True), *values)
    assert torch.autograd.gradcheck(run_module, inputs, eps=1e-8, atol=1e-4, fast_mode=True)


def test_bundled_prior_is_frozen_until_requires_grad():
    denoiser, y, sigma = stm.Denoiser(), add_noise(load_photo(16), 0.1), nn.Parameter(torch.tensor(0.1))
    assert not denoiser(y, 0.1).requires_grad
    assert torch.equal(denoiser(y, 0.1), stm.denoise(y, torch.tensor([0.1])))
    denoiser.requires_grad_()(y, sigma).square().sum().backward()
    for gradient in (sigma.grad, denoiser.prior.model.scatter_root.grad):
        assert gradient.isfinite().all() and gradient.any()


def test_denoiser_works_as_deepinv_pnp_prior():
    x = load_photo(40)
    physics = deepinv.physics.Inpainting(
        (1, 40, 40), mask=0.6, noise_model=deepinv.physics.GaussianNoise(0.02)
    )
    solver = deepinv.optim.optim_builder(
        "HQS",
        prior=deepinv.optim.PnP(stm.Denoiser()),
        data_fidelity=deepinv.optim.L2(),
        params_algo={"stepsize": 100.0, "g_param": torch.logspace(-0.3, -1.5, 8).tolist()},
        max_iter=8,
    )
    assert compute_psnr(solver(physics(x), physics), x) > 26


def test_epll_exceeds_fbp_psnr_on_deepinv_tomography():
    x = load_photo(32)
    physics = deepinv.physics.Tomography(
        20, 32, normalize=True, noise_model=deepinv.physics.GaussianNoise(0.005)
    )
    y, model = physics(x), stm.EPLL()
    actual = model(y, physics)
    assert compute_psnr(actual, x) > compute_psnr(physics.A_dagger(y, fbp=True), x) + 3
    assert torch.equal(actual, model(y, physics))  # physics.forward would add new noise


def test_patch_loss_gradient_step_reduces_noise():
    x, loss = load_photo(32), stm.PatchLoss(stride=2)
    y = add_noise(x, 0.05).requires_grad_()
    assert loss(y) > loss(x) + 0.5
    [gradient] = torch.autograd.grad(loss(y), y)
    assert compute_psnr(y.detach() - 0.01 * gradient / gradient.std(), x) > compute_psnr(y.detach(), x) + 1


def test_denoiser_works_in_deepinv_anscombe_wrapper():
    x = load_photo(32)
    y = deepinv.physics.PoissonGaussianNoise(gain=0.03, sigma=0.02)(x)
    actual = deepinv.models.AnscombeDenoiser(stm.Denoiser())(y, sigma=0.02, gain=0.03, unused_option=1)
    assert compute_psnr(actual, x) > compute_psnr(y, x) + 7


@pytest.mark.parametrize("shape", [(3,), (1, 3), (1, 3, 1, 1)])
def test_denoiser_accepts_sigma_for_each_channel(shape):
    x, sigma = load_photo(16, colour=True).expand(2, -1, -1, -1), torch.tensor([0.02, 0.05, 0.2])
    y = x + sigma.view(3, 1, 1) * torch.randn(x.shape)
    torch.testing.assert_close(stm.Denoiser()(y, sigma.view(shape)), stm.denoise(y, stm.Noise(sigma)))


def test_epll_weights_stacked_physics_by_their_noise():
    x, physics = load_photo(24), deepinv.physics
    first = physics.Inpainting((1, 24, 24), mask=0.3, noise_model=physics.GaussianNoise(0.01))
    second = physics.Denoising(physics.GaussianNoise(0.1))
    stacked, model = physics.stack(first, second), stm.EPLL()
    ys = stacked(x)
    single_psnrs = [compute_psnr(model(ys[i], part), x) for i, part in enumerate((first, second))]
    unweighted_psnr = compute_psnr(model(ys, stacked, 0.1), x)
    assert compute_psnr(model(ys, stacked, x_gt=None), x) > max(*single_psnrs, unweighted_psnr + 1)
