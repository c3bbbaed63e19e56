"""Each operator's definition, compared with scipy, Pillow and deepinv."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage, signal

from stm.operators import Blur, Downsample, Identity, Mask, as_operator, gaussian_kernel

SIDES = st.tuples(st.integers(1, 6), st.integers(1, 6))


def to_image_batch(array):
    return torch.as_tensor(np.array(array))[None, None]


@given(SIDES, st.sampled_from([("reflect", "reflect"), ("periodic", "wrap")]))
def test_blur_matches_scipy_convolve(sides, boundary_names):
    x, kernel = torch.rand(9, 7).double().numpy(), torch.rand(sides).double().numpy()
    expected = ndimage.convolve(x, kernel / kernel.sum(), mode=boundary_names[1])
    torch.testing.assert_close(Blur(kernel, boundary_names[0]).A(to_image_batch(x)), to_image_batch(expected))


@given(SIDES)
def test_valid_blur_is_aligned_with_crop(sides):
    x, kernel = torch.rand(9, 7).double().numpy(), torch.rand(sides).double().numpy()
    blur = Blur(kernel, "valid")
    torch.testing.assert_close(
        blur.A(to_image_batch(x)), to_image_batch(signal.convolve(x, kernel / kernel.sum(), "valid"))
    )
    torch.testing.assert_close(blur.A(to_image_batch(x)), blur.crop(Blur(kernel).A(to_image_batch(x))))
    torch.testing.assert_close(blur.crop(blur.guess(to_image_batch(x))), to_image_batch(x))


@pytest.mark.parametrize("boundary", ["reflect", "periodic", "valid"])
def test_solve_is_differentiable_in_the_kernel(boundary):
    kernel, z = torch.rand(3, 2).double().requires_grad_(), torch.rand(1, 1, 6, 5).double()
    y, rho = torch.rand_like(Blur(kernel, boundary).A(z)), z.new_full((1, 1, 1, 1), 0.1)
    assert torch.autograd.gradcheck(lambda k: Blur(k, boundary).solve(y, z, rho), kernel, eps=1e-4, atol=1e-3)


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_downsample_matches_pillow_and_scipy(scale):
    x = torch.rand(36, 48).numpy()
    bicubic = to_image_batch(Image.fromarray(x).resize((48 // scale, 36 // scale), Image.Resampling.BICUBIC))
    torch.testing.assert_close(
        Downsample(scale).A(to_image_batch(x))[..., 2:-2, 2:-2], bicubic[..., 2:-2, 2:-2]
    )
    strided = ndimage.gaussian_filter(x, 1.3)[::scale, ::scale]
    torch.testing.assert_close(Downsample(scale, "stride", 1.3).A(to_image_batch(x)), to_image_batch(strided))


def test_bicubic_repeats_the_edge():
    x = torch.rand(1, 1, 8, 8)
    padded = torch.nn.functional.pad(x, [4] * 4, "replicate")
    torch.testing.assert_close(Downsample(2).A(x), Downsample(2).A(padded)[..., 2:-2, 2:-2])


@pytest.mark.parametrize("scale", [2, 3, 4])
@pytest.mark.parametrize("sampling", ["bicubic", "stride"])
def test_downsampled_ramp_equals_sample_positions(sampling, scale):
    ramp = torch.arange(16.0 * scale).expand(1, 1, scale, -1)
    operator = Downsample(scale, sampling, blur=0.7)
    positions = scale * torch.arange(16.0) + ((scale - 1) / 2 if sampling == "bicubic" else 0)
    y = operator.A(ramp)
    torch.testing.assert_close(y[0, 0, 0, 4:-4], positions[4:-4])
    inside = slice(6 * scale, -6 * scale)
    torch.testing.assert_close(operator.guess(y)[..., inside], ramp[..., inside])


@pytest.mark.parametrize("scale", [2, 3])
def test_fourier_sampling_keeps_only_low_frequencies(scale):
    angle = (torch.arange(10.0 * scale).double() * 2 * torch.pi / (10 * scale)).expand(1, 1, scale, -1)
    low, operator = (3 * angle + 1).sin(), Downsample(scale, "fourier")
    y = operator.A(low + (6 * angle).cos())
    torch.testing.assert_close(y, low[..., ::scale, ::scale])
    torch.testing.assert_close(operator.guess(y), low)


def test_downsample_ignores_a_remainder_and_compares_by_value():
    x, operator = torch.rand(1, 1, 11, 7), Downsample(3)
    torch.testing.assert_close(operator.A(x), operator.A(x[..., :9, :6]))
    torch.testing.assert_close(operator.solve(operator.A(x), x, torch.ones(1, 1, 1, 1)), x)
    assert {operator} == {Downsample(3, "bicubic", 0)} != {Downsample(3, blur=0.5)}


@pytest.mark.parametrize("valid_first", [True, False])
def test_composition_crop_is_aligned_with_measurement(valid_first):
    blur, downsample = Blur(torch.ones(3, 4), "valid"), Downsample(2)
    operator = downsample @ blur if valid_first else blur @ downsample
    assert operator.crop(operator.guess(torch.rand(1, 1, 5, 6))).shape == (1, 1, 10, 12)


def test_mask_fills_holes_and_does_not_propagate_nan():
    ramp = torch.linspace(0, 1, 45).expand(1, 2, 37, 45)
    observed = torch.rand(37, 45) > 0.5
    observed[10:25, 15:30] = False
    mask, y = Mask(observed), ramp.where(observed, torch.nan)
    assert (mask.guess(y) - ramp).abs().max() < 0.07
    for operator in (mask, mask @ Identity()):
        torch.testing.assert_close(operator.solve(y, ramp, torch.ones(1, 1, 1, 1)), ramp)


def test_guess_inverts_deepinv_tomography():
    deepinv = pytest.importorskip("deepinv")
    noise = deepinv.physics.GaussianNoise(10.0)
    operator = as_operator(deepinv.physics.Tomography(20, 16, normalize=False, noise_model=noise))
    x = gaussian_kernel(2.0)[None, None, :16, :16].float()
    assert (operator.guess(operator.A(x)) - x).norm() < 0.1 * x.norm()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Blur(torch.zeros(3, 3)), "positive sum, got sum 0"),
        (lambda: Blur(torch.ones(3)), "2-D or 3-D"),
        (lambda: Blur(torch.ones(3, 3), "wrap"), "boundary"),
        (lambda: Blur(torch.ones(5, 5), "valid").A(torch.ones(1, 1, 4, 4)), "larger than"),
        (lambda: Blur(torch.ones(2, 2, 2)).A(torch.ones(1, 1, 4, 4)), "volumes.*got 2 spatial axes"),
        (lambda: Mask(torch.tensor([0, 255])), "only 1.*got 255"),
        (lambda: Mask(torch.ones(3, 3)).A(torch.ones(1, 1, 4, 4)), "does not fit"),
        (lambda: Downsample(1.5), "integer"),
        (lambda: Downsample(2, "nearest"), "sampling"),
        (lambda: Downsample(2, blur=-1), "blur"),
        (lambda: Downsample(2).A(torch.ones(4, 4)), "expected images"),
        (lambda: as_operator(torch.ones(3, 3)), "A_adjoint"),
    ],
)
def test_invalid_input_raises_descriptive_error(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
