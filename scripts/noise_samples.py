"""Training samples of the noise networks: simulated captures, their features, and their true noise."""

import math
from typing import NamedTuple

import capture_simulators as simulators
import torch
from graphics import DENSE_GRAPHICS, GRAPHICS, draw_fibres
from scenes import create_scene_groups
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate, max_pool2d

from stm.images import to_grey
from stm.restoration.noise.features import average_bands, compute_batch_features
from stm.restoration.noise.quantisation import measure_jpeg_steps
from stm.restoration.noise.sampling import extract_boxes
from stm.restoration.noise.spectra import SPECTRUM_SIZE, compute_dct_powers, to_opponent
from stm.training.simulation.random_draws import SeededRandom

PATCH_COUNT = 64  # Per sample.
GROUP_SIZE = 8  # Samples that share a simulator and a size, and are processed as one batch.
SIDES = (56, 72, 88, 96, 96, 112, 128, 160, 192)
TEXTURE_SIDE, TEXTURE_BLOCK_SIDE = 96, 8
HIGHLIGHT_PROBABILITY = 0.15
# Resizing or editing hides a JPEG's steps. Without such samples, only the clean photographs would have JPEG
# artefacts and no steps, and the network would read real camera noise as clean.
HIDDEN_JPEG_PROBABILITY = 0.4
MIN_POWER = 1e-4  # Relative to `PatchFeatures.unit`²: the target for a noiseless image.


class TrainingRows(NamedTuple):
    """The network's input and its targets, for B samples of n patches. Powers are relative to `unit`²."""

    bands: Tensor
    descriptors: Tensor
    relative_brightness: Tensor
    log_spectra: Tensor  # (B, C, SPECTRUM_SIZE, SPECTRUM_SIZE) of the noise, averaged over the patches.
    log_patch_variances: Tensor  # (B, n) of the noise, relative to the mean over the patches.
    log_signal_powers: Tensor  # (B, n, C, bands)
    pixel_brightness: Tensor  # (B, n, 2) as `relative_brightness`, but of one clean pixel of each patch.
    log_pixel_variances: Tensor  # (B, n) as `log_patch_variances`, at those pixels.
    log_channel_levels: Tensor  # (B, C)
    labels: Tensor  # (B, 2) for `NoisePrediction.logits`.


# Each simulator's weight for grey and for colour, and its weights of photographs, their reduced copies,
# paintings, graphics and textures.
SIMULATOR_WEIGHTS = {
    simulators.simulate_clean_file: (7, 4, (4, 3, 1, 1, 4)),
    simulators.simulate_rendering: (5, 3, (0, 0, 1, 6, 1)),
    simulators.simulate_white: (24, 19, (3, 2, 1, 7, 4)),
    simulators.simulate_uneven_white: (0, 3, (2, 2, 1, 1, 1)),
    simulators.simulate_interpolated: (34, 7, (3, 3, 2, 3, 0.7)),
    simulators.simulate_shot_noise: (9, 6, (2, 2, 1, 5, 1)),
    simulators.simulate_negative: (6, 3, (2, 2, 1, 3, 0.5)),
    simulators.simulate_gamma_curve: (5, 4, (2, 2, 1, 5, 0.5)),
    simulators.simulate_speckle: (11, 1, (2, 3, 3, 3, 0.5)),
    simulators.simulate_wide_field: (8, 2, (3, 3, 2, 1, 1)),
    simulators.simulate_scanner: (9, 5, (2, 3, 2, 2, 0.5)),
    simulators.simulate_microscope: (16, 6, (2, 3, 3, 1, 1)),
    simulators.simulate_camera: (7, 22, (1, 3, 4, 0.7, 0.5)),
    simulators.simulate_processed_camera: (0, 12, (2, 4, 3, 0.5, 1.5)),
    simulators.simulate_jpeg_file: (8, 8, (2, 3, 1, 4, 2)),
}


def crop_densest_texture(x):
    """Return the square of `x` whose smoothest block has the most fine detail."""
    energies = avg_pool2d(x.diff(dim=2).diff(dim=3).square().mean(1, True), TEXTURE_BLOCK_SIDE)
    minima = -max_pool2d(-energies, TEXTURE_SIDE // TEXTURE_BLOCK_SIDE, 1)[0, 0]
    top, left = (TEXTURE_BLOCK_SIDE * int(i) for i in torch.unravel_index(minima.argmax(), minima.shape))
    return x[..., top : top + TEXTURE_SIDE, left : left + TEXTURE_SIDE]


def create_scenes(files, channels):
    """Return the groups of scenes that `SIMULATOR_WEIGHTS` lists. No side is below `max(SIDES)`."""

    def draw_all(functions, repeats):
        scenes = (draw(SeededRandom(seed)) for seed, draw in enumerate(functions * repeats))
        return [to_grey(x) if channels == 1 else x.expand(1, 3, -1, -1) for x in scenes]

    def extend_by_mirroring(x):
        for axis in (2, 3):
            while x.shape[axis] < max(SIDES):
                x = torch.cat([x, x.flip(axis)], axis)
        return x

    photos, copies, paintings = create_scene_groups(files, channels, 0.6)
    # Reduction without sharpness loss gives photographs texture at every frequency.
    reduced = [interpolate(x, scale_factor=1 / (2 + i % 2), mode="area") for i, x in enumerate(photos)]
    graphics = draw_all(GRAPHICS + DENSE_GRAPHICS, math.ceil(len(files) / 8))
    textures = reduced + draw_all([draw_fibres], len(files) // 4)
    textures += map(crop_densest_texture, photos + reduced)
    return [
        list(map(extend_by_mirroring, group)) for group in (photos, copies, paintings, graphics, textures)
    ]


def draw_sample(groups, channels, rng):
    """Return a `Sample` of `GROUP_SIZE` images, and their JPEG steps."""
    weights = [row[channels > 1] for row in SIMULATOR_WEIGHTS.values()]
    [simulator], side = rng.choices(list(SIMULATOR_WEIGHTS), weights), rng.choice(SIDES)
    scenes = []
    for group in rng.choices(groups, SIMULATOR_WEIGHTS[simulator][2], k=GROUP_SIZE):
        scene = rng.choice(group)
        top, left = (rng.randint(0, length - side) for length in scene.shape[2:])
        scenes.append(scene[..., top : top + side, left : left + side].rot90(rng.randrange(4), (2, 3)))
    sample = simulator(torch.cat(scenes), rng)
    may_be_jpeg = simulator in simulators.JPEG_SIMULATORS
    has_steps = may_be_jpeg and not rng.draw_bool(HIDDEN_JPEG_PROBABILITY)
    jpeg_steps = measure_jpeg_steps(sample.noisy) if has_steps else torch.zeros(GROUP_SIZE)
    if not may_be_jpeg and rng.draw_bool(HIGHLIGHT_PROBABILITY):
        sample = simulators.clip_highlights(sample, rng)
    if rng.draw_bool(0.4):  # One image gets a constant border.
        image, width = sample.noisy[0], rng.randint(4, side // 4)
        image[:, :width] = image[:, :, :width] = image[0, 0, 0].item()
    return sample, jpeg_steps


def draw_training_rows(groups, channels, rng):
    """Return the `TrainingRows` of a new sample. Those of an image with too few varying patches are NaN."""
    sample, jpeg_steps = draw_sample(groups, channels, rng)
    corners = torch.randint(
        sample.noisy.shape[2] - SPECTRUM_SIZE + 1, (PATCH_COUNT, 2), generator=rng.generator
    )
    noisy, clean, residual, variance = (extract_boxes(x, corners, (SPECTRUM_SIZE,) * 2) for x in sample[:4])
    # Constant patches are replaced by repeats of the others.
    is_varying = (noisy.amin((3, 4)) < noisy.amax((3, 4))).any(2)
    counts = is_varying.sum(1, keepdim=True)
    if not is_varying.all():
        indices = (
            (~is_varying).argsort(stable=True).gather(1, torch.arange(PATCH_COUNT) % counts.clamp(min=1))
        )
        noisy, clean, residual, variance = (
            x[torch.arange(GROUP_SIZE)[:, None], indices] for x in (noisy, clean, residual, variance)
        )
    features = compute_batch_features(noisy, jpeg_steps, torch.ones_like(is_varying))
    unit = features.unit.where(counts[:, 0] > PATCH_COUNT // 4, math.nan).view(-1, 1, 1, 1, 1)

    def compute_powers(patches):
        return compute_dct_powers(to_opponent(patches.flatten(0, 1))).view_as(patches)

    levels = variance.mean((2, 3, 4)).clamp(min=1e-12)
    mean_level = levels.mean(1, keepdim=True)
    levels = levels / mean_level
    residual = residual / (levels.sqrt()[..., None, None, None] * unit)
    deviations = residual.square().mean((1, 3, 4)).sqrt() + MIN_POWER
    deviations = deviations / deviations.log().mean(1, keepdim=True).exp()
    spectra = compute_powers(residual / deviations[:, None, :, None, None]).mean(1)
    spectra = spectra.mean((1, 2, 3), keepdim=True).where(sample.is_white.view(-1, 1, 1, 1), spectra)
    pixels, pixel_variances = (x[..., 0, 0].mean(2) for x in (clean, variance))
    rows = TrainingRows(
        *features[:3],
        log_spectra=(spectra + MIN_POWER).log(),
        log_patch_variances=levels.log(),
        log_signal_powers=(average_bands(compute_powers(clean / unit)) + MIN_POWER).log(),
        pixel_brightness=(pixels[..., None] - features.brightness_limits[:, None])
        / features.brightness_spans[:, None],
        log_pixel_variances=(pixel_variances / mean_level + MIN_POWER).log(),
        log_channel_levels=deviations.log(),
        labels=torch.stack([sample.is_white, levels.log().std(1) > 0.05], 1),
    )
    return TrainingRows._make(column.half() for column in rows)
