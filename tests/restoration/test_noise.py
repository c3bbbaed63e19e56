import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from skimage import data

from stm.operators import Blur, gaussian_kernel
from stm.restoration.noise.level import estimate_sigma

COLOUR = torch.tensor(data.astronaut()[:256, 128:384] / 255).float().permute(2, 0, 1)[None]
GREY = COLOUR.mean(1, keepdim=True)
IMAGES = {
    "grey": GREY,
    "colour": COLOUR,
    "blurred": Blur(gaussian_kernel(2.0)).A(GREY),
    "volume": 10 * Blur(gaussian_kernel(2.0, 3)).A(torch.rand(1, 1, 32, 40, 40, generator=torch.Generator())),
    "thin volume": COLOUR[:, None],
    "many channels": GREY * torch.linspace(0.5, 1, 9)[:, None, None],
}


def add_white_noise(x, sigma=0.08):
    return x + sigma * torch.randn_like(x)


@pytest.mark.parametrize("name", IMAGES)
def test_sigma_is_accurate_for_each_image_in_batch(name):
    y = torch.cat([add_white_noise(IMAGES[name], 0.06), add_white_noise(IMAGES[name], 0.2)])
    assert estimate_sigma(y).tolist() == pytest.approx([0.06, 0.2], rel=0.025)
    assert estimate_sigma(y)[1] == estimate_sigma(y[1:])


@pytest.mark.parametrize("shape", [(40, 1, 40, 40), (200, 1, 8, 8), (100, 3, 5, 5), (100, 1, 1, 40)])
def test_variance_is_unbiased_on_small_pure_noise_images(shape):
    assert estimate_sigma(torch.randn(shape)).square().mean().item() == pytest.approx(1, abs=0.07)


@given(st.floats(-20, 20), st.floats(-100, 100))
def test_sigma_is_equivariant_to_scale_and_offset(exponent, offset):
    y, scale = add_white_noise(GREY[..., :48, :48]).double(), 10**exponent
    assert estimate_sigma(scale * (y + offset)).item() / scale == pytest.approx(estimate_sigma(y).item())


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_sigma_is_accurate_at_extreme_scales_in_float32(scale):
    assert estimate_sigma(scale * add_white_noise(GREY)).item() / scale == pytest.approx(0.08, rel=0.03)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda y: torch.nn.functional.pad(y, [300] * 4),
        lambda y: y.where(torch.arange(256) > 150, 0.5),
        lambda y: y.where(torch.arange(256) > 150, torch.nan),
        lambda y: y.where(torch.arange(256) > 150, add_white_noise(torch.full_like(y, 1.5))).clamp_max(1.5),
        lambda y: torch.cat([y, y, y, torch.ones_like(y)], 1),
    ],
    ids=["padded", "flat", "nan", "saturated", "grey as RGBA"],
)
def test_noiseless_pixels_are_excluded(corrupt):
    assert estimate_sigma(corrupt(add_white_noise(GREY))).item() == pytest.approx(0.08, rel=0.04)


@pytest.mark.parametrize("missing_fraction", [0.02, 0.5, 0.8])
@pytest.mark.parametrize(("name", "mask_channels"), [("grey", 1), ("colour", 1), ("colour", 3)])
def test_sigma_is_accurate_with_random_mask(name, mask_channels, missing_fraction):
    mask = torch.rand(mask_channels, 256, 256) > missing_fraction
    assert estimate_sigma(add_white_noise(IMAGES[name]) * mask, mask).item() == pytest.approx(0.08, rel=0.07)


def test_sigma_is_zero_for_noiseless_or_unobserved_images():
    square = torch.nn.functional.pad(torch.ones(1, 1, 30, 30), [20] * 4)
    for y in (torch.ones(1, 3, 20, 20), torch.ones(1, 1, 1, 1), square):
        assert estimate_sigma(y) == 0
    assert estimate_sigma(add_white_noise(GREY), torch.zeros(256, 256)) == 0


def test_gradient_satisfies_euler_identity():
    y = add_white_noise(GREY).requires_grad_()
    sigma = estimate_sigma(y)
    assert (torch.autograd.grad(sigma, y)[0] * y).sum().item() == pytest.approx(sigma.item(), rel=1e-3)
