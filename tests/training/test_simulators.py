"""The batched simulators of noise, JPEG coding and degradations that gates are trained on."""

import pytest
import torch
from scipy.ndimage import gaussian_filter
from torch.nn.functional import interpolate

from stm.images.jpeg import apply_jpeg_compression
from stm.operators import Downsample
from stm.training.simulation import degradations, noise_simulators
from stm.training.simulation.image_filters import blur_images, zoom_images
from stm.training.simulation.jpeg import simulate_jpeg
from stm.training.simulation.random_draws import SeededRandom
from stm.training.tuning.gate_samples import create_denoising_samples, create_hqs_samples
from stm.training.tuning.objectives import ERROR_FLOOR_FRACTION
from tests.helpers import add_noise, load_photo

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SIMULATORS = [
    noise_simulators.simulate_white_noise,
    noise_simulators.simulate_scanner,
    noise_simulators.simulate_microscope,
    noise_simulators.simulate_low_counts,
    noise_simulators.simulate_camera,
    noise_simulators.simulate_jpeg_file,
]


def create_parameter(*values):
    return torch.tensor(values, device=DEVICE).view(-1, 1, 1, 1)


def create_scenes(count, side=48, colour=False):
    return load_photo(side, colour).to(DEVICE).repeat(count, 1, 1, 1)


@pytest.mark.parametrize("colour", [False, True])
def test_simulated_jpeg_matches_pillow(colour):
    x = add_noise(load_photo(64, colour), 0.05)[..., :52].clamp(0, 1)
    qualities, subsamplings = (30.0, 60.0, 75.0, 90.0), ("4:4:4", "4:2:2", "4:2:0", "4:2:0")
    expected = torch.cat(
        [apply_jpeg_compression(x, int(q), s) for q, s in zip(qualities, subsamplings, strict=True)]
    )
    halved_axes = create_parameter(False, True, True, True), create_parameter(False, False, True, True)
    actual = simulate_jpeg(
        x.to(DEVICE).expand(4, -1, -1, -1), create_parameter(*qualities), *halved_axes
    ).cpu()
    # libjpeg's integer DCT rounds a few coefficients to the other side of a quantisation threshold.
    mismatch, coding_error = ((t - expected).square().mean((1, 2, 3)) for t in (actual, x))
    assert (mismatch < 0.1 * coding_error).all()


def test_blur_uses_each_images_widths():
    x = torch.rand(2, 3, 30, 40)
    actual = blur_images(x.to(DEVICE), create_parameter(0.7, 2.0), create_parameter(1.5, 0.0)).cpu()
    for image, result, widths in zip(x, actual, ((0, 1.5, 0.7), (0, 0, 2.0)), strict=True):
        total, weight = (gaussian_filter(t, widths, mode="constant", truncate=8) for t in (image, image**0))
        torch.testing.assert_close(result, torch.from_numpy(total / weight))


def test_zoom_matches_bicubic_interpolation_away_from_the_border():
    x = torch.rand(3, 1, 20, 24)
    actual = zoom_images(x.to(DEVICE), create_parameter(1.0, 2.0, 3.0)).cpu()
    for index in range(3):
        expected = interpolate(x[index, None], scale_factor=index + 1, mode="bicubic")
        torch.testing.assert_close(actual[index, :, 5:, 5:], expected[0, :, 5:20, 5:24])


@pytest.mark.parametrize("colour", [False, True])
@pytest.mark.parametrize("simulate", SIMULATORS)
def test_sample_parameters_vary_per_image_and_predict_noise_variance(simulate, colour):
    rng = SeededRandom(0, DEVICE)
    samples = create_denoising_samples(simulate(create_scenes(24, colour=colour), rng), rng)
    assert all(tensor.isfinite().all() for tensor in samples)
    assert samples.error_floor.max() > 5 * samples.error_floor.min()
    # `error_floor` is proportional to the noise variance, which the stabiliser's parameters must predict.
    predicted = noise_simulators.ShotNoise(
        *(t[..., None, None] for t in (samples.sigma, samples.gain, samples.offset))
    ).compute_variance(samples.clean)
    ratios = (samples.error_floor / ERROR_FLOOR_FRACTION) / predicted.mean((1, 2, 3))
    assert 0.75 < ratios.median() < 1.33


@pytest.mark.parametrize(
    "simulate", [noise_simulators.simulate_microscope, noise_simulators.simulate_low_counts]
)
def test_shot_noise_parameters_describe_each_image(simulate):
    sample = simulate(create_scenes(40), SeededRandom(1, DEVICE))
    variances = (sample.noisy - sample.clean).square().mean((1, 2, 3))
    ratios = variances / sample.shot_noise.compute_variance(sample.clean).mean((1, 2, 3))
    assert ratios.log().abs().quantile(0.75) < 0.15  # clipping at zero reduces a few


@pytest.mark.parametrize("draw", list(degradations.DEGRADATION_WEIGHTS))
@pytest.mark.parametrize("seed", range(3))
def test_propagated_error_matches_the_operators_data_step(draw, seed):
    x, rho = create_scenes(3, 96).double(), create_parameter(0.01, 0.1, 1.0).double()
    operator, _, mask, transfer, gram_spectrum = draw(x, SeededRandom(seed, DEVICE))
    error = torch.zeros_like(x)
    error[..., 40:56, 40:56].normal_()
    expected = operator.solve(operator.A(x), x + error, rho) - x
    actual = degradations.propagate_error(error, mask, transfer, 1 / (gram_spectrum + rho))
    # Only downsampling has borders that are not periodic.
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=1e-3 if isinstance(operator, Downsample) else 1e-9
    )
    assert (actual - error).abs().amax((1, 2, 3)).min() > 0.01


def test_hqs_samples_pair_each_iterate_with_its_crop_and_level():
    clean, rng, inputs = torch.rand(3, 1, 1, 1, device=DEVICE) + create_scenes(3), SeededRandom(0, DEVICE), []

    def record_input(x, level):
        inputs.append((x, level))
        return clean / level.view(-1, 1, 1, 1)

    samples = create_hqs_samples(clean, degradations.draw_blur(clean, rng), record_input, 30, rng)
    assert len(inputs) == 9
    for x, levels in inputs:
        for crop_index, level in enumerate(levels):
            [index] = (samples.level == level).nonzero()[0]
            # Each step is denoised in another orientation.
            assert torch.equal(*(t.flatten().sort().values for t in (samples.noisy[index], x[crop_index])))
            assert torch.equal(samples.clean[index], clean[crop_index])


def test_loss_inverts_the_stabiliser_without_bias_at_low_counts():
    rng, scenes = SeededRandom(0, DEVICE), torch.full((8, 1, 200, 200), 0.5, device=DEVICE)
    samples = create_denoising_samples(noise_simulators.simulate_low_counts(scenes, rng), rng)
    errors, _ = samples.compute_errors(samples.noisy.mean((2, 3), keepdim=True).expand_as(scenes))
    assert (errors.sqrt() < 0.05 * samples.clean.mean((1, 2, 3))).all()
