from types import SimpleNamespace

import pytest
import torch
from scipy.optimize import minimize
from skimage import data
from skimage.restoration import denoise_tv_chambolle

from stm.metrics import psnr
from stm.operators import Blur, Downsample, Identity, Mask, gaussian_kernel
from stm.restoration.tv import default_weight, solve_tv

PHOTO = torch.tensor(data.camera()[100:196:2, 200:296:2] / 255)[None, None]
OPERATORS = [Blur(gaussian_kernel(1.0), "valid"), Downsample(2), Mask(torch.arange(12) % 3 > 0)]


@pytest.mark.parametrize("shape", [(20, 24), (6, 7, 8)])
def test_denoising_matches_scikit_image(shape):
    y = torch.rand(shape, dtype=torch.float64)
    expected = torch.tensor(denoise_tv_chambolle(y.numpy(), 0.1, eps=0, max_num_iter=3000))
    torch.testing.assert_close(solve_tv(y[None, None], Identity(), 0.1)[0, 0], expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("operator", OPERATORS)
def test_reaches_the_objective_of_a_quasi_newton_method(operator):
    clean = torch.cat([PHOTO[..., :12, :12], PHOTO[..., 20:32, 20:32]], 1)
    y = operator.A(clean + 0.02 * torch.randn_like(clean))

    def compute_objective(x):
        squares = x.diff(dim=2, append=x[:, :, -1:]) ** 2 + x.diff(dim=3, append=x[..., -1:]) ** 2
        return 0.5 * (operator.A(x) - y).square().sum() + 0.005 * (squares.sum(1) + 1e-9).sqrt().sum()

    def compute_value_and_gradient(flat):
        x = torch.tensor(flat, requires_grad=True)
        value = compute_objective(x.view_as(clean))
        return value.item(), torch.autograd.grad(value, x)[0].numpy()

    options = {"maxiter": 1000, "ftol": 0, "gtol": 0}
    optimum = minimize(
        compute_value_and_gradient, clean.flatten(), jac=True, method="L-BFGS-B", options=options
    )
    assert compute_objective(solve_tv(y, operator, 0.005)).item() == pytest.approx(optimum.fun, rel=2e-3)


def test_batch_matches_single_images_and_is_differentiable():
    y, weight = torch.rand(2, 2, 5, 4).double(), torch.tensor([0.01, 0.1]).double()
    loop = [solve_tv(y[[i]], Downsample(2), weight[i], 20) for i in range(2)]
    torch.testing.assert_close(solve_tv(y, Downsample(2), weight, 20), torch.cat(loop))
    inputs = y.requires_grad_(), weight.requires_grad_()
    assert torch.autograd.gradcheck(lambda y, w: solve_tv(y, Identity(), w, 10), inputs, fast_mode=True)


@pytest.mark.parametrize("weight", [0, 0.1])
def test_constant_image_with_masked_nan_is_recovered(weight):
    mask = torch.rand(8, 8) > 0.5
    flat = torch.full((1, 1, 8, 8), 0.5)
    torch.testing.assert_close(solve_tv(flat.where(mask, torch.nan), Mask(mask), weight), flat)


@pytest.mark.parametrize("operator", [Identity(), *OPERATORS[:2]])
def test_default_weight_has_higher_psnr_than_distant_weights(operator):
    y = operator.A(PHOTO)
    y = y + 0.03 * torch.randn_like(y)
    weights = default_weight(0.03, operator) * torch.tensor([1, 0.2, 5])
    x = operator.crop(solve_tv(y.expand(3, -1, -1, -1), operator, weights, 100))
    assert psnr(x, operator.crop(PHOTO).expand_as(x)).argmax() == 0


def test_result_is_invariant_to_scale_of_external_operator():
    scaled_operator, y = (
        SimpleNamespace(A=lambda x: 100 * x, A_adjoint=lambda y: 100 * y),
        torch.rand(1, 1, 8, 8),
    )
    expected = solve_tv(y, Identity(), default_weight(0.1, Identity()))
    x = solve_tv(100 * y, scaled_operator, default_weight(10.0, scaled_operator, 100 * y))
    torch.testing.assert_close(x, expected, atol=1e-3, rtol=0)


def test_invalid_weight_or_sigma_raises():
    with pytest.raises(ValueError, match="weight"):
        solve_tv(PHOTO, Identity(), -1)
    with pytest.raises(ValueError, match="sigma"):
        default_weight(float("nan"), Identity())
