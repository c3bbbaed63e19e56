"""`stm.denoise(frames, temporal=True)` against the truth and against frame-by-frame denoising."""

import pytest
import torch

import stm
from stm.operators import Mask
from stm.restoration import time_lapse
from stm.restoration.noise.simulation import simulate_noisy_images
from stm.restoration.noise.spectra import build_grain_spectrum
from stm.restoration.progress import report_progress
from stm.restoration.restorer import Restorer
from tests.helpers import add_noise, load_photo

SIDE, FRAME_COUNT, SIGMA = 32, 6, 0.1


def make_still_frames(frame_count=FRAME_COUNT, side=SIDE, colour=False):
    return load_photo(side, colour).repeat(frame_count, 1, 1, 1)


def compute_psnr_gain(y, truth, sigma=SIGMA):
    """Return the PSNR of temporal denoising minus that of frame-by-frame denoising."""
    errors = [(stm.denoise(y, sigma, temporal=flag) - truth).square().mean() for flag in (False, True)]
    return 10 * (errors[0] / errors[1]).log10().item()


@pytest.mark.parametrize(
    "noise",
    [
        stm.Noise(SIGMA),
        stm.Noise(gain=0.5),
        stm.Noise(gain=-0.03, offset=1.1),
        stm.Noise(SIGMA, spectrum=build_grain_spectrum(0.8)),
        stm.Noise(SIGMA, clipping=(0, 0.95)),
        stm.Noise(SIGMA, profile=torch.tensor([[0.5, 1.5]])),
    ],
    ids=["white", "low-counts", "negative", "correlated", "clipped", "profile"],
)
def test_still_frames_improve_each_other(noise):
    truth = make_still_frames().clamp(max=0.95)
    assert compute_psnr_gain(simulate_noisy_images(truth, noise), truth, noise) > 2


def test_bleaching_frames_improve_each_other_with_estimated_noise():
    truth = make_still_frames() * 0.9 ** torch.arange(FRAME_COUNT).view(-1, 1, 1, 1)
    assert compute_psnr_gain(add_noise(truth, SIGMA), truth, None) > 2


def test_volumes_improve_each_other():
    truth = torch.stack([load_photo(24, left=left) for left in (170, 250)], 2).repeat(FRAME_COUNT, 1, 1, 1, 1)
    assert compute_psnr_gain(add_noise(truth, SIGMA), truth) > 2


@pytest.mark.parametrize("shift", [1, 40])
def test_moving_frames_are_no_worse_than_frame_by_frame(shift):
    truth = torch.cat([load_photo(SIDE, left=170 + shift * time) for time in range(FRAME_COUNT)])
    assert compute_psnr_gain(add_noise(truth, SIGMA), truth) > -0.05


def test_frames_with_dense_impulses_are_no_worse_than_frame_by_frame():
    truth, noise = make_still_frames(3), stm.Noise(SIGMA / 2, outliers=0.2, clipping=(0, 1))
    assert compute_psnr_gain(simulate_noisy_images(truth, noise), truth, noise) > 0


def test_duplicate_frames_equal_frame_by_frame():
    y = add_noise(load_photo(SIDE), SIGMA).repeat(3, 1, 1, 1)
    torch.testing.assert_close(stm.denoise(y, SIGMA, temporal=True), stm.denoise(y, SIGMA))


def test_fixed_pattern_is_still_removed():
    truth = make_still_frames()
    y = add_noise(truth, 0.6 * SIGMA) + 0.8 * SIGMA * torch.randn(SIDE, SIDE)
    assert compute_psnr_gain(y, truth) > 0


def test_one_frame_event_stays_in_its_frame():
    truth = torch.full((FRAME_COUNT, 1, SIDE, SIDE), 0.2)
    truth[2, :, 18:22, 18:22] += 5 * SIGMA
    x = stm.denoise(add_noise(truth, SIGMA), SIGMA, temporal=True)
    amplitudes = x[:, 0, 18:22, 18:22].mean((1, 2)) - 0.2
    assert amplitudes[2] > 4 * SIGMA
    assert amplitudes[[0, 1, 3, 4, 5]].abs().max() < 0.3 * SIGMA


def test_frames_outside_the_window_have_no_effect(monkeypatch):
    monkeypatch.setattr(time_lapse, "WINDOW_LENGTH", 3)
    y = add_noise(make_still_frames(5, 16), SIGMA)
    full, truncated = (stm.denoise(frames, SIGMA, temporal=True) for frames in (y, y[:4]))
    assert torch.equal(full[:3], truncated[:3])
    assert not torch.equal(full[3], truncated[3])


def test_progress_increases_to_one():
    fractions = []
    with report_progress(fractions.append):
        stm.denoise(add_noise(make_still_frames(3, 16), SIGMA), SIGMA, temporal=True)
    assert torch.tensor(fractions).diff().min() > -1e-6
    assert fractions[-1] == pytest.approx(1)


def test_noiseless_frame_is_unchanged():
    y = add_noise(make_still_frames(3, 16), SIGMA)
    assert torch.equal(stm.denoise(y, torch.tensor([SIGMA, 0, SIGMA]), temporal=True)[1], y[1])


def test_invalid_arguments_raise():
    y, restorer = make_still_frames(2, 16), Restorer.from_method()
    with pytest.raises(TypeError, match="temporal must be True or False, got 3"):
        stm.denoise(y, temporal=3)
    with pytest.raises(ValueError, match="needs the operator Identity"):
        time_lapse.denoise_time_lapse(restorer, restorer.measure(y, Mask(torch.eye(16)), SIGMA))


def test_still_background_improves_beside_a_moving_object():
    truth = make_still_frames(4, 64)
    for time, frame in enumerate(truth):
        frame[:, 4:12, 12 * time : 12 * time + 8] += 1
    assert compute_psnr_gain(add_noise(truth, SIGMA), truth) > 1
