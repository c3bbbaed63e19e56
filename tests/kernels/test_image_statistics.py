"""The reductions over images, on both back ends, against NumPy, SciPy and images of a known kind."""

import math

import numpy as np
import pytest
import torch
from scipy import ndimage

from stm.kernels import image_statistics
from tests.helpers import add_noise, load_photo
from tests.kernels.reference import DEVICE


@pytest.fixture(params=["torch", "triton"], autouse=True)
def select_backend(request):
    if request.param == "triton":
        request.getfixturevalue("fused")


def compute_flags(images):
    return image_statistics.compute_image_flags(torch.cat(images).to(DEVICE)).int().tolist()


def test_flags_classify_colour_images():
    colour = add_noise(load_photo(99, colour=True), 0.01)[..., :97]
    stains = torch.cat([add_noise(load_photo(99, top=top), 0.01) for top in (0, 150, 300)], 1)[..., :97]
    constant_channel, almost_grey = colour.clone(), colour[:, :1].repeat(1, 3, 1, 1)
    constant_channel[:, 1], almost_grey[0, 2, -1, -1] = 0.5, 0.5
    images = colour, stains, colour[:, :1].expand_as(colour), constant_channel, almost_grey
    expected = [[0, 1, 1], [0, 1, 0], [1, 0, 1], [0, 0, 0], [0, 0, 1]]
    assert compute_flags(images) == [[1, 0, *row] for row in expected]
    assert compute_flags([stains[..., :95]]) == [[1, 0, 0, 1, 1]]


@pytest.mark.parametrize("channels", [2, 3])
def test_flags_detect_non_finite_and_no_data_values(channels):
    images = torch.rand(5, channels, 21, 53)
    images[1:, -1, -1, -1] = torch.tensor([-9999, math.nan, math.inf, -math.inf])
    flags = compute_flags([images])
    assert [row[0] for row in flags] == [1, 1, 0, 0, 0] and [row[1] for row in flags[:2]] == [0, 1]
    assert flags[0][2:] == [0, channels == 3, channels == 3]


def test_flags_detect_fill_values_near_or_within_the_range():
    images = 6e4 * torch.rand(4, 1, 21, 53)
    images[:2] -= 3e4
    images[1:, :, :2] = torch.tensor([-9999, -32768, 0]).view(3, 1, 1, 1)
    assert [row[1] for row in compute_flags([images])] == [0, 1, 1, 0]


@pytest.mark.parametrize("shape", [(1, 2, 7), (3, 50, 41), (2, 2, 130, 160)])
def test_contrast_matches_sorted_block_means(shape):
    x = torch.randn(2, *shape) - 1
    x[1] = x[1].round().clamp(-2, -1)  # ties in both tails
    block_height, planes = min(3, shape[-2]), x.numpy().reshape(2, -1, *shape[-2:])
    blocks = np.lib.stride_tricks.sliding_window_view(planes, (block_height, 3), (2, 3))
    means = np.sort(blocks[:, :, ::block_height, ::3].mean((4, 5), np.float64).reshape(2, -1))
    tail = max(int(0.002 * means.shape[1]), int(means.shape[1] >= 50))
    spans = (means[:, -1 - tail] - means[:, tail]) / 0.85
    expected = np.where(spans > 0, spans, np.ptp(planes, (1, 2, 3)))
    actual = image_statistics.measure_contrast(x.to(DEVICE)).cpu()
    np.testing.assert_allclose(actual, np.where(expected > 0, expected, 1), rtol=1e-5)


def test_contrast_of_flat_images_falls_back_to_range_noise_or_one():
    x = torch.zeros(3, 1, 30, 30, device=DEVICE)
    x[0, 0, -1, -1] = 5
    sigma = torch.tensor([0.1, 0.25, 0], device=DEVICE)
    assert image_statistics.measure_contrast(x, sigma).tolist() == [5, 0.5, 1]


@pytest.mark.parametrize("rows", [range(37), range(5, 11)])
def test_neighbour_range_matches_rank_filters(rows):
    planes, ring = torch.randn(2, 2, 37, 31), np.arange(9).reshape(1, 1, 3, 3) != 4
    actual = image_statistics.compute_neighbour_range(planes.to(DEVICE), rows)
    for values, rank in zip(actual, (1, 6), strict=True):
        expected = ndimage.rank_filter(planes.numpy(), rank, footprint=ring, mode="mirror")
        np.testing.assert_array_equal(values.cpu(), expected[:, :, rows])
