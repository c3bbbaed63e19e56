import pytest
import torch
from scipy import linalg, signal
from torch.nn.functional import pad

import stm
from stm.images.jpeg import apply_jpeg_compression
from stm.operators import Blur, build_disc_kernel, build_motion_kernel, gaussian_kernel, resample_kernel
from stm.restoration.progress import report_progress
from stm.restoration.solvers.blind.crops import select_crops
from stm.restoration.solvers.blind.defocus import estimate_disc_radius
from stm.restoration.solvers.blind.evidence import EvidenceFit, compute_mean_evidence, compute_phase_gain
from stm.restoration.solvers.blind.pyramid import Level
from stm.restoration.solvers.blind.streaks import extract_streaks
from stm.restoration.solvers.blind.verification import find_shake
from tests.helpers import add_noise, compute_psnr, load_photo

# An L, which differs from its mirror images and its rotations.
SHAKE = pad(torch.ones(7, 1), (3, 5, 0, 2)) + pad(torch.ones(1, 5), (4, 0, 6, 2))


def blur_photo(kernel, size=96):
    return add_noise(Blur(kernel).A(load_photo(size + 32, top=70, left=160)), 0.004)[..., 16:-16, 16:-16]


def simulate_night_photo(kernel):
    """Blurred in linear light, then clipped, encoded and compressed."""
    light = 0.1 * load_photo(128, top=70, left=160) ** 2.2
    for row, column, power in (30, 35, 120), (85, 90, 25), (95, 30, 8):
        light[..., row, column] += power
    encoded = Blur(kernel).A(light).clamp(0, 1) ** (1 / 2.2)
    return apply_jpeg_compression(add_noise(encoded, 0.01).clamp(0, 1), 90)


def select_cpu_crops(y):
    return select_crops(y[0], y.device)


def correlate_kernels(first, second):
    """The peak of the normalised correlation, after a smoothing that tolerates a fractional shift."""
    first, second = (signal.convolve(kernel, gaussian_kernel(0.7)) for kernel in (first, second))
    return signal.correlate(first, second).max() / linalg.norm(first) / linalg.norm(second)


def test_estimate_matches_asymmetric_shake_in_any_units_and_despite_nan():
    y = 4000 * blur_photo(SHAKE, 128) + 100
    y[..., 5, 7] = torch.nan
    kernel = stm.estimate_kernel(y)
    assert kernel.min() >= 0 and kernel.sum().item() == pytest.approx(1)
    assert correlate_kernels(kernel, SHAKE) > 0.9 > correlate_kernels(kernel, SHAKE.flip(0, 1))


def test_estimate_matches_shake_of_a_jpeg_with_clipped_lights():
    kernel = resample_kernel(SHAKE, 2)
    assert correlate_kernels(stm.estimate_kernel(simulate_night_photo(kernel)), kernel) > 0.9


def test_brightest_streak_is_the_kernel():
    kernel = resample_kernel(SHAKE, 2)
    streaks = extract_streaks(simulate_night_photo(kernel), 31)
    assert correlate_kernels(streaks[0], kernel) > 0.9


def test_evidence_and_phase_gain_favour_the_true_kernel_over_its_rotation():
    level, fit = Level.from_crops(select_cpu_crops(blur_photo(SHAKE)), 1, 9), EvidenceFit(8, 0.05)
    kernel, point = SHAKE / SHAKE.sum(), torch.ones(1, 1)
    true, rotated, unblurred = (
        compute_mean_evidence(level, k, fit) for k in (kernel, kernel.flip(0, 1), point)
    )
    assert true > max(rotated, unblurred) + 0.02
    assert compute_phase_gain(level, kernel, fit) > 0.01 > compute_phase_gain(level, kernel.flip(0, 1), fit)


def test_trajectory_is_accepted_for_its_jpeg_and_rejected_for_the_sharp_photograph():
    kernel = pad(SHAKE, [8] * 4) / SHAKE.sum()
    assert find_shake(select_cpu_crops(apply_jpeg_compression(blur_photo(SHAKE), 90)), kernel) is not None
    assert find_shake(select_cpu_crops(load_photo(96, top=86, left=176)), kernel) is None


@pytest.mark.parametrize("structure", ["tails", "cross"])
def test_structure_of_a_sharp_scene_is_not_taken_for_shake(structure):
    """Each scene is a convolution with its structure, which therefore has a high evidence."""
    generator = torch.Generator().manual_seed(0)
    if structure == "tails":
        kernel = pad(torch.tensor([[16.0, *[1] * 20]]), (20, 0, 20, 20))
    else:
        kernel = pad(torch.ones(41, 2), (12, 27)) + pad(torch.ones(2, 41), (0, 0, 12, 27))
    points = (torch.rand(1, 1, 128, 128, generator=generator) < 0.003).float()
    scene = Blur(kernel).A(points)
    assert find_shake(select_cpu_crops(add_noise(scene / scene.max(), 0.002)), kernel / kernel.sum()) is None


@pytest.mark.filterwarnings("ignore:y.1. is not deblurred")
def test_deblur_sharpens_the_defocused_image_of_a_batch_and_returns_the_sharp_one():
    sharp = load_photo(80, top=86, left=176)
    y = torch.cat([blur_photo(build_disc_kernel(3), 80), add_noise(sharp, 0.01)])
    fractions = []
    with report_progress(fractions.append):
        x = stm.deblur(y)
    assert fractions == pytest.approx(sorted(fractions)) and fractions[-1] == pytest.approx(1)
    assert compute_psnr(x[:1], sharp) > compute_psnr(y[:1], sharp) + 3
    assert torch.equal(x[1], y[1])


def test_partly_defocused_image_is_unchanged():
    y = blur_photo(build_disc_kernel(4), 128)
    y[..., :32, :48] = load_photo(128, top=86, left=176)[..., :32, :48]
    with pytest.warns(RuntimeWarning, match="no single kernel"):
        assert torch.equal(stm.deblur(y), y)


def test_image_of_one_straight_edge_is_unchanged_with_a_warning():
    y = pad(torch.ones(1, 1, 64, 32), (32, 0))
    with pytest.warns(RuntimeWarning, match="no single kernel"):
        assert torch.equal(stm.deblur(y), y)


def test_small_image_is_unchanged_with_a_warning():
    with pytest.warns(RuntimeWarning, match="at least 48 pixels"):
        assert torch.equal(stm.deblur(load_photo(20)), load_photo(20))


def test_volume_without_kernel_raises():
    with pytest.raises(ValueError, match="pass the volume's PSF"):
        stm.deblur(torch.rand(1, 1, 4, 64, 64))


@pytest.mark.parametrize("radius", [2.5, 6.0])
def test_disc_radius_is_read_from_the_spectrum(radius):
    y = blur_photo(build_disc_kernel(radius), 200)
    for image, max_frequency in (y, 0.5), (apply_jpeg_compression(y, 90), 0.3):
        assert estimate_disc_radius(image, 25, max_frequency) == pytest.approx(radius, rel=0.06)


def test_crops_of_a_large_image_contain_its_edges():
    image = torch.zeros(1, 1152, 1152)
    image[:, 768:, 384:768] = load_photo(384, top=0, left=0)[0]
    crops = select_crops(image, torch.device("cpu"))
    assert crops.pixels.shape == (2, 1, 384, 384) and crops.pixels[0].std() > 0.1


def test_crops_exclude_pixels_that_are_clipped_in_one_channel():
    y = 0.5 * load_photo(64, colour=True)
    y[0, 0, 10:14, 10:14], y[0, :, 40:44, 40:44] = 1.0, 0.9
    is_reliable = select_cpu_crops(y).is_reliable[0, 0]
    assert not is_reliable[10:14, 10:14].any() and is_reliable[20:].all()


def test_named_wrapped_and_listed_kernels_equal_the_centred_array():
    y, kernels = load_photo(16), [gaussian_kernel(1.0), build_motion_kernel(5, 30)]
    expected = torch.cat([stm.deblur(y, k, sigma) for k, sigma in zip(kernels, (0.01, 0.02), strict=True)])
    assert torch.equal(stm.deblur(y, "motion:5,30", 0.02), expected[1:])
    assert torch.equal(stm.deblur(y, torch.fft.ifftshift(kernels[0]), 0.01), expected[:1])
    torch.testing.assert_close(
        stm.deblur(y.repeat(2, 1, 1, 1), kernels, torch.tensor([0.01, 0.02])), expected
    )
