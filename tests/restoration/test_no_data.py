"""Fill values, NaN and highlights must not affect the other pixels."""

import math

import pytest
import torch
from torch.nn.functional import interpolate

import stm
from stm.operators import Blur, gaussian_kernel
from stm.restoration.no_data import detect_no_data
from tests.helpers import add_noise, compute_psnr, load_photo

KERNEL = gaussian_kernel(1.0, 2)
OBSERVED = torch.arange(48 * 48).view(48, 48) % 7 > 0
TASKS = {
    "denoise": lambda y: stm.denoise(y, 0.02),
    "deblur": lambda y: stm.deblur(y, KERNEL, 0.02),
    "inpaint": lambda y: stm.inpaint(y, OBSERVED, 0.02),
    "upscale": lambda y: stm.upscale(y, 2, 0.0),
}


def create_border():
    border = torch.zeros(1, 1, 48, 48, dtype=torch.bool)
    border[..., :4, :] = border[..., :3] = True
    return border


def create_measurement():
    return add_noise(Blur(KERNEL, "reflect").A(load_photo(48)), 0.02)


@pytest.mark.parametrize(
    ("fill_value", "offset", "span"), [(-9999, 0, 2e3), (-9999, 0, 1e6), (-9999, -3e4, 6e4), (-32768, 0, 6e4)]
)
def test_fill_value_is_kept_for_any_span(fill_value, offset, span):
    y, border = offset + span * create_measurement(), create_border()
    actual = stm.denoise(y.masked_fill(border, fill_value), 0.02 * span)
    assert (actual[border] == fill_value).all()
    assert (actual - stm.denoise(y, 0.02 * span))[~border].std() < 0.004 * span


def test_ordinary_extreme_values_are_not_fill_values():
    drawing = create_border().float()
    drawing[..., 20, 20:22] = torch.tensor([0.5, 0.52])
    clipped, counts = (4 * create_measurement() - 3).clamp(min=-1), torch.poisson(2 * load_photo(48)) - 100
    assert detect_no_data(torch.cat([drawing, clipped, counts]), None) is None


@pytest.mark.parametrize("task", TASKS)
def test_nan_is_kept_and_does_not_spread(task):
    y, is_nan = create_measurement(), create_border()
    is_nan[..., 30:36, 30:36] = is_nan[..., 20, 20] = True
    actual, expected = TASKS[task](y.masked_fill(is_nan, math.nan)), TASKS[task](y)
    is_inside = interpolate(is_nan.float(), actual.shape[2:]) > 0
    assert torch.equal(actual.isnan(), is_inside & OBSERVED if task == "inpaint" else is_inside)
    assert (actual - expected)[~is_inside].std() < 0.01


def test_nan_is_excluded_from_noise_estimate_and_gradient():
    y = add_noise(load_photo(64), 0.05)
    y[..., :20] = y[..., 40, 40] = math.nan
    noise, x = stm.estimate_noise(y), stm.denoise(y.requires_grad_())
    x.nansum().backward()
    assert noise.white_sigma(y[..., 20:40]).item() == pytest.approx(0.05, rel=0.15) and noise.outliers == 0
    assert torch.equal(x.isnan(), y.isnan()) and y.grad.isfinite().all()


def test_infinite_values_are_refused():
    with pytest.raises(ValueError, match="y contains 48 infinite values"):
        stm.denoise(create_measurement().index_fill(2, torch.tensor([3]), math.inf))


@pytest.mark.parametrize("task", TASKS)
def test_highlight_does_not_affect_distant_pixels(task):
    y = create_measurement()
    bright = y.clone()
    bright[..., :6, :6] += 1000
    actual, expected = (TASKS[task](t)[..., -24:, -24:] for t in (bright, y))
    assert compute_psnr(actual, expected) > 48


def test_contrast_of_stars_is_not_that_of_the_sky():
    y = add_noise(torch.zeros(1, 1, 48, 48), 1)
    y[..., 6:12, 6:12] += 1000
    assert stm.kernels.measure_contrast(y).item() > 1000
