"""The simulated captures that train the noise networks, beyond those that also train the gates."""

from typing import NamedTuple

import torch
from graphics import draw_smooth_field
from torch import Tensor
from torch.nn.functional import interpolate

from stm.restoration.noise.spectra import from_opponent, to_opponent
from stm.training.simulation import noise_simulators
from stm.training.simulation.image_filters import blur_images
from stm.training.simulation.jpeg import simulate_jpeg


class Sample(NamedTuple):
    noisy: Tensor
    clean: Tensor
    residual: Tensor  # The noise before clipping.
    variance: Tensor  # Of each pixel, up to a factor.
    is_white: Tensor  # (B,)


def build_sample(noisy, clean, is_white, variance=1.0, residual=None):
    residual = noisy - clean if residual is None else residual
    is_white = torch.as_tensor(is_white).flatten().expand(len(noisy))
    return Sample(noisy, clean, residual, torch.as_tensor(variance).expand_as(noisy), is_white)


def wrap_batch_simulator(simulator):
    def simulate(scenes, rng):
        capture = simulator(scenes, rng)
        variance = capture.shot_noise.compute_variance(capture.clean) if capture.shot_noise else 1.0
        return build_sample(capture.noisy, capture.clean, capture.is_white, variance)

    return simulate


def map_over_scenes(simulator):
    """Turn a simulator of one scene into one of a batch."""

    def simulate(scenes, rng):
        samples = [simulator(scene, rng) for scene in scenes.split(1)]
        return Sample._make(map(torch.cat, zip(*samples, strict=True)))

    return simulate


def round_to_8_bits(x):
    return (255 * x.clamp(0, 1)).round() / 255


def apply_wide_field_blur(scene, rng):
    """Return fluorescence under a wide blur and out-of-focus haze, with a peak of about 1."""
    scene = noise_simulators.simulate_fluorescence(scene, rng) if rng.draw_bool(0.7) else scene.relu()
    haze = blur_images(scene, rng.uniform(4, 16))
    light = blur_images(scene, rng.draw_log_uniform(0.6, 4)).lerp(haze, rng.uniform(0, 0.8))
    return light / (light.max() + 1e-6) + rng.draw_log_uniform(0.005, 0.6)


simulate_camera, simulate_jpeg_file, simulate_microscope, simulate_scanner = map(
    wrap_batch_simulator,
    (
        noise_simulators.simulate_camera,
        noise_simulators.simulate_jpeg_file,
        noise_simulators.simulate_microscope,
        noise_simulators.simulate_scanner,
    ),
)


@map_over_scenes
def simulate_clean_file(scene, rng):
    return build_sample(
        round_to_8_bits(scene) + rng.draw_bool(0.5) * 0.002 * rng.draw_normal(scene), scene, False
    )


@map_over_scenes
def simulate_rendering(scene, rng):
    """No noise but that of rounding to 8 or 12 bits."""
    peak = rng.choice((255, 255, 4095))
    residual = 0.2 / peak * rng.draw_normal(scene)
    return build_sample((peak * scene).round() / peak, scene, False, residual=residual)


@map_over_scenes
def simulate_white(scene, rng):
    """White noise. Some scenes are blurred, some have a highlight, and some are clipped and rounded."""
    kind, sigma = rng.random(), rng.uniform(1, 75 ** (1 / 3)) ** 3 / 255
    if kind < 0.15:
        scene = noise_simulators.simulate_lens_blur(scene, rng, rng.draw_log_uniform(0.3, 2.5))
        sigma = rng.draw_log_uniform(0.6, 30) / 255
    elif kind < 0.22:
        field = draw_smooth_field(6, scene.shape[2], rng)
        scene = scene + rng.draw_log_uniform(3, 3000) * (field > field.max() - rng.uniform(0.1, 0.8))
    elif kind > 0.65 and rng.draw_bool(0.5):  # Paper and backgrounds are often exactly at a limit.
        low, high = scene.aminmax()
        scene = (scene - low) / (high - low + 1e-6)
    residual = sigma * rng.draw_normal(scene)
    noisy = round_to_8_bits(scene + residual) if kind > 0.65 else scene + residual
    return build_sample(noisy, scene, True, residual=residual)


@map_over_scenes
def simulate_uneven_white(scene, rng):
    levels = torch.tensor([rng.draw_log_uniform(0.55, 1.8) for _ in range(scene.shape[1])])[:, None, None]
    return build_sample(
        scene + levels * (noise_simulators.simulate_white_noise(scene, rng).noisy - scene), scene, True
    )


def draw_low_pass_filter(side, rng):
    """Return a filter whose pass band is between a diamond and a square, with a gentle or a steep edge."""
    stretch = rng.draw_log_uniform(0.5, 2) if rng.draw_bool(0.25) else 1
    rows, columns = torch.fft.fftfreq(side).abs()[:, None] * stretch, torch.fft.rfftfreq(side) / stretch
    norm, cutoff = rng.choice((1, 1.4, 2, 2, 4)), rng.draw_log_uniform(0.1, 0.5)
    radius = (rows**norm + columns**norm) ** (1 / norm) / cutoff
    power = 1 / (1 + radius ** rng.draw_log_uniform(2, 10))
    if rng.draw_bool(0.25):  # Sharpening.
        power = power * (1 + rng.uniform(0, 4) * radius.clamp(max=1.5).square())
    response = (power + rng.draw_log_uniform(3e-4, 0.2)).sqrt()
    return lambda x: torch.fft.irfft2(torch.fft.rfft2(x) * (response / response[0, 0]), x.shape[2:])


def draw_demosaicing(side, rng):
    """Return an interpolation from the red or green sites of a Bayer mosaic, or a mixture of the colours."""

    def interpolate_red(x):
        return interpolate(x[..., ::2, ::2], scale_factor=2, mode=mode, align_corners=is_aligned)

    def interpolate_green(x):
        up, down, left, right = (x.roll(shift, axis) for axis in (2, 3) for shift in (1, -1))
        weight = (((up - down).abs() - (left - right).abs()).sign() * directionality + 1) / 2
        return x.where(is_green, (up + down).lerp(left + right, weight) / 2)

    is_green = (torch.arange(side)[:, None] + torch.arange(side)) % 2 == 0
    if rng.draw_bool(0.4):  # A linear filter of any width.
        low_pass = draw_low_pass_filter(side, rng)
        return lambda x: low_pass(x * is_green)
    mode, is_aligned = rng.choice(("bilinear", "bicubic")), rng.draw_bool(0.5)
    directionality, green_weight = rng.choice((0, 0, 0.5, 1)), rng.choice((0, 1, rng.random()))
    width = rng.draw_bool(0.4) * rng.uniform(0.3, 0.7)
    return lambda x: blur_images(
        interpolate_red(x.roll(1, 2)).lerp(interpolate_green(x), green_weight), width
    )


def modulate_noise(noise, rng):
    """Vary the level by Bayer site, by pixel and across the frame, since real noise is not quite Gaussian."""
    side = noise.shape[2]
    site_gains = rng.draw_bool(0.5) * rng.uniform(0, 0.2) * rng.draw_normal(torch.empty(2, 2))
    log_gains = (
        site_gains.repeat(side // 2, side // 2)
        + rng.draw_bool(0.4) * rng.uniform(0, 0.25) * rng.draw_normal(noise)
        + rng.draw_bool(0.3) * rng.uniform(0, 0.12) * draw_smooth_field(rng.randint(2, 12), side, rng)
    )
    return noise * log_gains.exp()


@map_over_scenes
def simulate_interpolated(scene, rng):
    """Noise that demosaicing, resampling or a slow amplifier has correlated, at any signal-to-noise ratio."""
    kind = rng.random()
    if kind < 0.35:
        scene = apply_wide_field_blur(scene, rng)
    elif kind < 0.6:
        scene = noise_simulators.simulate_lens_blur(scene, rng)
    correlate = (draw_demosaicing if rng.draw_bool(0.5) else draw_low_pass_filter)(scene.shape[2], rng)
    variance = torch.ones_like(scene)
    if rng.draw_bool(0.65):
        variance = scene.relu() + rng.draw_log_uniform(0.01, 2) * (scene.mean().abs() + 0.01)
    noise = rng.draw_normal(scene)
    if rng.draw_bool(0.4):  # Uneven pixel sensitivities and few photons give heavier tails.
        noise = noise * (rng.uniform(0, 0.3) * rng.draw_normal(noise)).exp() + rng.uniform(0, 0.15) * noise**2
    noise = modulate_noise(correlate(noise - noise.mean()), rng)
    variance = variance * (rng.draw_log_uniform(0.03, 2) * (scene.std() + 0.01)) ** 2 / variance.mean()
    residual = variance.sqrt() * noise / noise.std()
    noisy, step = scene + residual, rng.draw_log_uniform(0.1, 1.2) * variance.mean().sqrt()
    if rng.draw_bool(0.5):
        noisy = (noisy / step).round() * step
    return build_sample(noisy.relu() if rng.draw_bool(0.3) else noisy, scene, False, variance, noisy - scene)


@map_over_scenes
def simulate_shot_noise(scene, rng):
    """Photon counts of a sharp scene, from 0.5 to 10,000 at white, with or without read noise."""
    rate = rng.draw_log_uniform(0.5, 10_000) * (scene.relu() + rng.draw_log_uniform(0.002, 0.2))
    sigma = rng.draw_bool(0.6) * rng.draw_log_uniform(0.1, 3)
    return build_sample(rng.draw_poisson(rate) + sigma * rng.draw_normal(rate), rate, True, rate + sigma**2)


@map_over_scenes
def simulate_wide_field(scene, rng):
    """White shot and read noise on a wide-field image."""
    light, gain = apply_wide_field_blur(scene, rng), rng.draw_log_uniform(2e-5, 0.1)
    variance = gain * light + (gain * rng.draw_log_uniform(0.3, 10)) ** 2
    noisy = light + variance.sqrt() * modulate_noise(rng.draw_normal(light), rng)
    step = rng.draw_log_uniform(1, 4) / 255
    if rng.draw_bool(0.5) and step**2 < 12 * variance.mean():
        noisy, variance = (noisy / step).round() * step, variance + step**2 / 12
    return build_sample(noisy, light, True, variance)


def simulate_processed_camera(scenes, rng):
    """A camera whose adaptive noise reduction leaves little noise in flat regions, and all of it at edges.

    The noise is half the difference of two exposures with opposite noise, so the processing of the scene
    does not count as noise.
    """
    draw = rng.create_sampler(scenes)
    scenes = noise_simulators.simulate_lens_blur(scenes, rng, min_width=0.2).clamp(0, 1)
    scenes = scenes ** draw.log_uniform(0.8, 2) * draw.uniform(0.5, 1)
    sigma = draw.log_uniform(2.5, 20) / 255
    deviation = (sigma * ((scenes + 0.15) / 0.5) ** draw.uniform(-0.6, 0.3)).expand(-1, 3, -1, -1)
    noise = noise_simulators.simulate_demosaiced_noise(deviation, rng)
    width, threshold = draw.uniform(0.8, 2), draw.log_uniform(2, 60) * sigma**2
    chroma_width, retained = draw.log_uniform(0.7, 4), draw.log_uniform(0.03, 0.4)
    sharpening, quality = draw.uniform(0, 1.2), draw.uniform(88, 100).round()
    is_subsampled = draw.bernoulli(0.7), draw.bernoulli(0.2)

    def process(exposure):
        luma, chroma = to_opponent(exposure.expand(-1, 3, -1, -1)).tensor_split([1], 1)
        detail = luma - blur_images(luma, width)
        energy = blur_images(detail.square(), width)
        weight = energy / (energy + threshold)
        luma = luma - (1 - weight) * (1 - retained) * detail
        luma = luma + sharpening * (luma - blur_images(luma, 1.0))
        chroma = blur_images(chroma, chroma_width).lerp(chroma, weight.square())
        x = from_opponent(torch.cat([luma, chroma], 1))
        x = x if scenes.shape[1] == 3 else x.mean(1, True)
        return simulate_jpeg(x, quality, is_subsampled[0], is_subsampled[0] & is_subsampled[1])

    first, second = process(scenes + noise), process(scenes - noise)
    return build_sample(first, (first + second) / 2, False)


def simulate_negative(scenes, rng):
    sample = rng.choice((simulate_shot_noise, simulate_shot_noise, simulate_microscope))(scenes, rng)
    return sample._replace(noisy=-sample.noisy, clean=-sample.clean)


@map_over_scenes
def simulate_gamma_curve(scene, rng):
    """Shot and read noise in linear light, which is then encoded with a power law."""
    gamma, gain = rng.uniform(1.6, 2.6), rng.draw_log_uniform(1e-4, 2e-2)
    sigma = rng.draw_bool(0.5) * rng.draw_log_uniform(0.002, 0.06)
    light = scene.relu() ** gamma + (sigma > 0) * rng.draw_log_uniform(0.003, 0.1)
    recorded = gain * rng.draw_poisson(light / gain) + sigma * rng.draw_normal(light)
    deviation = (gain * light + sigma**2).sqrt()
    noisy, clean, upper, lower = (
        x.relu() ** (1 / gamma) for x in (recorded, light, light + deviation, light - deviation)
    )
    return build_sample(
        round_to_8_bits(noisy) if rng.draw_bool(0.5) else noisy, clean, True, (upper - lower).square()
    )


@map_over_scenes
def simulate_speckle(scene, rng):
    """The amplitude or intensity of 1 to 20 looks of coherent imaging, as in radar and ultrasound."""
    look_count, is_white = round(rng.draw_log_uniform(1, 20)), rng.draw_bool(0.35)
    fields = rng.draw_normal(scene.expand(2 * look_count, -1, -1, -1))
    if not is_white:
        fields = draw_low_pass_filter(scene.shape[2], rng)(fields)
        scene = noise_simulators.simulate_lens_blur(scene, rng) if rng.draw_bool(0.6) else scene
    if rng.draw_bool(0.4):  # Regions of uniform reflectivity, such as fields, with a few bright ones.
        regions = draw_smooth_field(rng.randint(3, 8), scene.shape[2], rng).round()
        scene = (0.3 * (rng.uniform(0.3, 1.1) * regions).exp()).lerp(scene, rng.uniform(0, 0.5))
    speckle = fields.square().mean(0, keepdim=True) ** rng.choice((0.5, 0.5, 1))
    clean = scene.relu() + rng.draw_log_uniform(0.01, 0.3)
    noisy = clean * speckle / speckle.mean()
    sample = build_sample(noisy, clean, is_white, clean.square())
    return clip_highlights(sample, rng) if rng.draw_bool(0.6) else sample


def clip_highlights(sample, rng):
    """Saturate up to a fifth of each scene. Beyond the limit, the noise's target is that at the limit."""
    quantile = 1 - rng.draw_log_uniform(0.003, 0.2)
    limits = sample.clean.flatten(1)[:, ::7].quantile(quantile, 1).view(-1, 1, 1, 1)
    max_variances = sample.variance.where(sample.clean <= limits, 0).amax((1, 2, 3), True)
    variance = sample.variance.minimum(max_variances)
    return Sample(
        sample.noisy.minimum(limits + 2 * rng.random() * sample.residual.std((1, 2, 3), keepdim=True)),
        sample.clean.minimum(limits),
        sample.residual * (variance / sample.variance).nan_to_num(1).sqrt(),
        variance,
        sample.is_white,
    )


JPEG_SIMULATORS = simulate_camera, simulate_processed_camera, simulate_jpeg_file
