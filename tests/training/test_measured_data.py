"""Training on measured data: unregistered pairs of high and low resolution, and noisy images."""

import numpy as np
import pytest
import torch
from scipy import ndimage

import stm
from stm.priors.pairs import PairCalibration
from stm.restoration.noise import Noise
from stm.training.noisy_images import NoisyImage
from stm.training.simulation.random_draws import SeededRandom
from tests.helpers import add_noise, compute_psnr, fit_small_prior, load_photo


def simulate_low_resolution(high, sample_offset=(0.5, 0.5), gain=0.5, offset=0.2):
    """Return `high` at half the resolution, with pixel j at position 2j + sample_offset."""
    blurred = ndimage.shift(
        ndimage.gaussian_filter(high[0, 0].numpy(), 1.7), -np.array(sample_offset), mode="reflect"
    )
    return add_noise((torch.tensor(blurred[::2, ::2])[None, None] - offset) / gain, 0.01)


@pytest.mark.parametrize(("sample_offset", "gain"), [((0.5, 0.5), 0.5), ((-6.3, 4.8), 3.0), ((0, 9), -1.0)])
def test_calibration_recovers_shift_blur_and_intensity_scale(sample_offset, gain):
    high = load_photo(160)
    calibration = PairCalibration.from_pair(high, simulate_low_resolution(high, sample_offset, gain), 2)
    assert calibration.sample_offset == pytest.approx(sample_offset, abs=0.05)
    assert calibration.blur == pytest.approx(1.7, abs=0.08)
    assert (calibration.gain, calibration.offset, calibration.sigma) == pytest.approx(
        (gain, 0.2, 0.01), rel=0.1
    )


def test_paired_model_applies_intensity_scale_but_not_training_shift(tmp_path):
    high, x, joint = load_photo(240, top=250, left=50), load_photo(64), stm.JointModel(2, 4, paired=True)
    stm.fit(joint, [(high, simulate_low_resolution(high, sample_offset=(5.8, -3.5)))], max_iter=10)
    stm.save(joint, tmp_path / "joint")
    y = simulate_low_resolution(x)
    upscaled = stm.upscale(y, 2, prior=stm.load(tmp_path / "joint"))
    assert compute_psnr(upscaled, x) > compute_psnr(0.5 * stm.operators.Downsample(2).guess(y) + 0.2, x) + 1.5


@pytest.mark.parametrize(
    "mismatched", [load_photo(160, top=330), load_photo(160).flip(3), load_photo(160).mT]
)
def test_mismatched_pair_raises_value_error(mismatched):
    with pytest.raises(ValueError, match="not show the same scene"):
        stm.fit(stm.JointModel(2, 2, paired=True), [(load_photo(160), simulate_low_resolution(mismatched))])


def test_estimating_training_noise_improves_prior():
    training_image, x, psnrs = add_noise(load_photo(200, top=250, left=50), 0.08), load_photo(64), []
    y = add_noise(x, 0.08)
    for sigma in (0, None):
        prior = stm.PatchPrior(stm.StudentTMixture(4, 15, zero_mean=True))
        stm.fit(prior, training_image, "online", sigma=sigma, max_iter=10, tol=0, batch_size=2000)
        psnrs.append(compute_psnr(stm.denoise(y, 0.08, prior=prior), x))
    assert psnrs[1] > psnrs[0] + 2


def test_default_prior_denoises_like_bundled_prior_after_fit():
    prior, y = stm.PatchPrior(), add_noise(load_photo(48), 0.08)
    stm.fit(prior, y, "online", max_iter=1, batch_size=2000)
    assert not torch.equal(prior.model.logits, stm.bundled("grey").model.logits)
    torch.testing.assert_close(stm.denoise(y, prior=prior), stm.denoise(y), atol=1e-3, rtol=0)


@pytest.mark.parametrize("sigma", [0.08, 0.0])
def test_gate_trains_on_recorrupted_crops_only_if_images_are_noisy(monkeypatch, sigma):
    crop_counts, draw_crops = [], NoisyImage.draw_recorrupted_crops

    def record_count(image, side, count, *arguments):
        crop_counts.append(count)
        return draw_crops(image, side, count, *arguments)

    monkeypatch.setattr(NoisyImage, "draw_recorrupted_crops", record_count)
    stm.tune(fit_small_prior(), add_noise(load_photo(48), sigma), max_iter=1, batch_size=12, sigma=sigma)
    assert sum(crop_counts) >= 3 if sigma else not crop_counts


def test_recorrupted_crop_and_target_have_independent_noise():
    x = torch.full((1, 1, 300, 300), 0.5)
    sample = NoisyImage(add_noise(x, 0.1), x, Noise(0.1)).draw_recorrupted_crops(
        300, 1, SeededRandom(1), x.dtype
    )
    errors = torch.cat([sample.noisy - x, sample.target - x]).flatten(1)
    assert torch.corrcoef(errors)[0, 1].abs() < 0.015 and errors[1].std() > 0.05
    assert errors[0].std().item() == pytest.approx(sample.shot_noise.sigma.item(), rel=0.02)
