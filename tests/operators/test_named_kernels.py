import math

import numpy as np
import pytest
import torch
from scipy import ndimage

from stm.operators import build_disc_kernel, build_motion_kernel, gaussian_kernel, resample_kernel
from stm.operators.kernel_geometry import centre_wrapped_kernel
from stm.operators.named_kernels import parse_kernel


def compute_moments(kernel):
    offsets = np.indices(kernel.shape).reshape(kernel.ndim, -1) - np.array(kernel.shape)[:, None] // 2
    weights = kernel.flatten().numpy()
    return offsets @ weights, np.cov(offsets, aweights=weights, ddof=0)


@pytest.mark.parametrize("radius", [0.3, 1.5, 4.0, 7.3])
def test_disc_equals_supersampled_disc(radius):
    kernel = build_disc_kernel(radius)
    side = len(kernel)
    points = (np.arange(100 * side) + 0.5) / 100 - side / 2
    areas = (np.hypot(points[:, None], points) < radius).reshape(side, 100, side, 100).sum((1, 3))
    np.testing.assert_allclose(kernel, areas / areas.sum(), atol=0.01 * kernel.max().item())


def test_motion_has_the_named_length_and_anticlockwise_angle():
    centroid, covariance = compute_moments(parse_kernel("motion:15,30"))
    variances, directions = np.linalg.eigh(covariance)
    assert np.abs(centroid).max() < 1e-9
    assert math.sqrt(12 * variances[1]) == pytest.approx(15, abs=0.1)
    assert math.degrees(math.atan(-directions[0, 1] / directions[1, 1])) == pytest.approx(30, abs=0.2)


def test_named_gaussian_of_a_volume_equals_scipy():
    impulse = np.pad(np.ones((1, 1, 1)), 6)
    expected = ndimage.gaussian_filter(impulse, 1.5, mode="constant")
    np.testing.assert_allclose(parse_kernel("gaussian:1.5", 3), expected, atol=1e-12)


@pytest.mark.parametrize(
    "text", ["disc", "disc:0", "disc:4,5", "box:3", "gaussian:nan", "gaussian:1e9", "motion:5,inf"]
)
def test_invalid_name_raises(text):
    with pytest.raises(ValueError, match="must be .* got"):
        parse_kernel(text)


def build_shake():
    kernel = torch.zeros(21, 21, dtype=torch.float64)
    kernel[8:13, 7:14] = build_motion_kernel(7, 30)
    kernel[12:16, 7] += 0.1
    return kernel


@pytest.mark.parametrize(
    "kernel",
    [
        gaussian_kernel(1.0)[2:-2, 2:-2],
        gaussian_kernel(2.0)[:-1, :-1] + 0.01,
        gaussian_kernel(1.0, 3),
        torch.nn.functional.pad(build_disc_kernel(3), [4] * 4),
        torch.nn.functional.pad(build_motion_kernel(7), [5] * 4),
        build_shake(),
    ],
)
def test_kernel_centred_on_index_zero_is_recentred(kernel):
    assert centre_wrapped_kernel(kernel) is kernel
    assert torch.equal(centre_wrapped_kernel(torch.from_numpy(np.fft.ifftshift(kernel))), kernel)


def test_volume_wrapped_in_its_planes_only_is_recentred():
    kernel = gaussian_kernel(1.0, 3)
    assert torch.equal(centre_wrapped_kernel(torch.fft.ifftshift(kernel, (1, 2))), kernel)


@pytest.mark.parametrize(
    "weights",
    [[1.0] * 7, [9.0, 1, 1, 1, 1, 1, 1], [8.0, 2, 1, 1, 1, 2, 8], [16.0, 8, 4, 2, 1], [1.0, 0, 0, 0, 1]],
)
def test_shake_that_reaches_the_corners_is_unchanged(weights):
    for kernel in torch.tensor(weights).diag(), torch.tensor([weights]):
        assert centre_wrapped_kernel(kernel) is kernel


@pytest.mark.parametrize("zoom", [(0.5, 0.5), (2.0, 0.4), (1.0, 1.3)])
def test_resampling_scales_centroid_and_width(zoom):
    kernel = torch.nn.functional.pad(gaussian_kernel(3.0), (4, 0, 0, 3))
    (centroid, covariance), actual = compute_moments(kernel), compute_moments(resample_kernel(kernel, zoom))
    np.testing.assert_allclose(actual[0], centroid * zoom, atol=0.02)
    np.testing.assert_allclose(np.diag(actual[1]), np.diag(covariance) * np.square(zoom), rtol=0.02)
