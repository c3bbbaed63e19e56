"""Rebuild the networks behind `stm.estimate_noise`, from simulated captures of BSDS500's training images.

python scripts/train_noise_network.py DATA [--channels 1 3] [--start DIRECTORY]
"""

import argparse
from pathlib import Path

import torch
from noise_samples import GROUP_SIZE, PATCH_COUNT, TrainingRows, create_scenes, draw_training_rows
from protocols import split_training_files
from torch.nn.functional import binary_cross_entropy_with_logits, smooth_l1_loss

import stm
from stm.restoration.noise.features import PatchFeatures, average_bands, get_band_windows, get_contrast
from stm.restoration.noise.network import FORMAT, NoiseNetwork, compute_relative_variances
from stm.restoration.noise.spectra import SPECTRUM_SIZE
from stm.storage import archive
from stm.training.simulation.random_draws import SeededRandom
from stm.training.tuning.optimizers import ScheduledMuonAdam

BATCH_SIZE, VALIDATION_COUNT, REPORT_INTERVAL = 96, 1000, 2000
BATCH_PATCH_COUNT = 48  # a random subset of each sample's patches, which reduces overfitting
FIRST_PASS_INTERVAL = 4  # steps; only the last pass gets gradients, so the first is trained alone this often
WEIGHT_DECAY = 0.02
MAX_ADAM_MATRIX_SIDE = 8  # a matrix with a side this short is a head, which Muon does not suit
POWER_FLOOR = 0.02  # relative to the mean of a spectrum; errors in weaker frequencies are ignored
PIXEL_VARIANCE_FLOOR = 0.05  # relative to the mean variance; a line through the variances may reach zero
ERROR_FLOOR = 1e-3  # relative to `PatchFeatures.unit`²; about 45 dB in print and in dense texture
# Errors below this fraction of the contrast, about one grey level, are ignored. Otherwise a picture that may
# be clean gets no noise at all, since an invisible error on a clean picture would outweigh any other.
INVISIBLE_SIGMA, MAX_INVISIBLE_POWER = 1 / 35, 0.05
IRREDUCIBLE_NOISE_FRACTION = 0.05  # of the noise power, which a denoiser leaves even in a flat region
LOSS_WEIGHTS = {"regret": 4, "harm": 3, "spectrum": 1, "pixel": 1, "channel": 2, "classification": 0.2}


def use_bfloat16():
    return torch.autocast("cpu", enabled=torch.cpu.get_capabilities().get("avx512_bf16", False))


def compute_wiener_error(signal, noise, assumed_noise, floor):
    """Return the squared error (B,) of a Wiener filter for band powers (B, n, C, bands).

    Noise that is not assumed counts as signal, and noise that is assumed in excess masks the signal.
    """
    excess = assumed_noise - noise
    assumed_signal = signal.square() / (signal + excess.relu()) + (-excess).relu()
    gain = assumed_signal / (assumed_signal + assumed_noise)
    errors = (1 - gain).square() * signal + (gain.square() + IRREDUCIBLE_NOISE_FRACTION) * noise
    return errors.mean((1, 2)) @ get_band_windows().mean(1) + floor


def compute_losses(network, rows, pass_count=2):
    """Return the terms of `LOSS_WEIGHTS`.

    The regret is the log ratio of the denoising errors with the predicted and with the true noise. It makes
    an uncertain prediction low in texture, where an excess erases detail, and high in smooth images. The
    harm is the positive part of that log ratio against no denoising.
    """
    rows = TrainingRows._make(column.float() for column in rows)
    with use_bfloat16():
        prediction = network(PatchFeatures(*rows[:3], None, None, None), pass_count=pass_count)
    # The variances are normalised to the mean of their targets.
    variances = compute_relative_variances(prediction.slope, rows.relative_brightness)
    mean_variance = variances.mean(1, keepdim=True) / rows.log_patch_variances.exp().mean(1, keepdim=True)
    log_spectra = prediction.log_spectra + mean_variance.log()[..., None, None]
    invisible_power = (
        (INVISIBLE_SIGMA * get_contrast(rows.descriptors)).square().clamp(max=MAX_INVISIBLE_POWER)
    )
    invisible_power = invisible_power.view(-1, 1, 1, 1)
    floor = (POWER_FLOOR * rows.log_spectra.exp().mean((1, 2, 3), keepdim=True) + invisible_power).log()
    error = log_spectra.logaddexp(floor) - rows.log_spectra.logaddexp(floor)
    frequencies = torch.arange(SPECTRUM_SIZE).float()
    weights = 1 / (torch.hypot(frequencies[:, None], frequencies) + 2)
    weights = weights / weights.mean()

    distances = rows.pixel_brightness[..., 0].where(
        prediction.slope[:, None] >= 0, rows.pixel_brightness[..., 1]
    )
    pixel_variances = (1 + prediction.slope.abs()[:, None] * distances).relu() / mean_variance
    pixel_ratios = (pixel_variances + PIXEL_VARIANCE_FLOOR) / (
        rows.log_pixel_variances.exp() + PIXEL_VARIANCE_FLOOR
    )
    pixel_error = pixel_ratios.log() + (error * weights).mean((1, 2, 3))[:, None]

    signal = rows.log_signal_powers.exp()
    noise = rows.log_patch_variances.exp()[..., None, None] * average_bands(rows.log_spectra.exp())[:, None]
    assumed_noise = variances[..., None, None] * average_bands(prediction.log_spectra.exp())[:, None]
    errors, min_errors, input_errors = (
        compute_wiener_error(signal, noise, assumed, ERROR_FLOOR + invisible_power.flatten())
        for assumed in (assumed_noise, noise, 0 * noise)
    )
    return {
        "regret": (errors / min_errors).log().mean(),
        "harm": (errors / input_errors).log().relu().mean(),
        "spectrum": (smooth_l1_loss(error, 0 * error, reduction="none", beta=0.2) * weights).mean(),
        "pixel": smooth_l1_loss(pixel_error, 0 * pixel_error, beta=0.05),
        "channel": smooth_l1_loss(prediction.log_channel_levels, rows.log_channel_levels, beta=0.05),
        "classification": binary_cross_entropy_with_logits(prediction.logits, rows.labels),
    }


def concatenate_finite_rows(groups):
    columns = [torch.cat(column) for column in zip(*groups, strict=True)]
    is_finite = torch.stack([column.flatten(1).isfinite().all(1) for column in columns]).all(0)
    return [column[is_finite] for column in columns]


def load_samples(arguments, channels):
    """Return the columns of the training rows, which are cached in the work directory."""
    path = arguments.work / f"samples-{channels}-{arguments.captures}.pt"
    if not path.exists():
        scenes = create_scenes(split_training_files(arguments.data)[0][: arguments.photos], channels)
        seeds = range(arguments.captures // GROUP_SIZE)
        groups = [draw_training_rows(scenes, channels, SeededRandom(seed)) for seed in seeds]
        torch.save(concatenate_finite_rows(groups), path)
    return torch.load(path)


def format_losses(network, columns, start):
    with torch.no_grad():
        losses = compute_losses(network, [column[start : start + VALIDATION_COUNT] for column in columns])
    return ", ".join(f"{name} {loss:.3f}" for name, loss in losses.items())


def train_network(network, columns, step_count, lr):
    matrices = [p for p in network.parameters() if p.ndim == 2 and min(p.shape) > MAX_ADAM_MATRIX_SIDE]
    others = [(p, 1.0) for p in network.parameters() if all(p is not q for q in matrices)]
    optimizer = ScheduledMuonAdam(matrices, others, lr, step_count, WEIGHT_DECAY)
    for step in range(step_count):
        indices = torch.randint(VALIDATION_COUNT, len(columns[0]), (BATCH_SIZE,))
        patches = torch.randperm(PATCH_COUNT)[:BATCH_PATCH_COUNT]
        rows = (column.index_select(0, indices) for column in columns)
        rows = [t[:, patches] if t.shape[1] == PATCH_COUNT else t for t in rows]
        losses = compute_losses(network, rows, pass_count=2 if step % FIRST_PASS_INTERVAL else 1)
        total_loss = sum(LOSS_WEIGHTS[name] * loss for name, loss in losses.items())
        gradients = torch.autograd.grad(total_loss, optimizer.parameters, materialize_grads=True)
        with use_bfloat16():
            optimizer.step(step, torch.cat([gradient.flatten() for gradient in gradients]))
        if step % REPORT_INTERVAL == 0 or step == step_count - 1:
            validation, training = (format_losses(network, columns, i) for i in (0, VALIDATION_COUNT))
            print(f"step {step}: validation {validation}; training {training}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--channels", type=int, nargs="+", default=[1, 3])
    parser.add_argument("--photos", type=int, help="use only this many photographs")
    parser.add_argument("--captures", type=int, default=256_000)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--lr", type=float, default=1.5e-3)
    parser.add_argument("--start", type=Path, help="continue from the networks in this directory")
    parser.add_argument("--work", type=Path, default=Path("runs/bundled"))
    parser.add_argument("--out", type=Path, default=Path(stm.__file__).parent / "assets")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    torch.set_flush_denormal(True)  # Sharp softmax weights are subnormal, which is slow on a CPU.
    for channels in arguments.channels:
        columns, name = load_samples(arguments, channels), f"noise-{channels}.safetensors"
        torch.manual_seed(0)
        network = NoiseNetwork(channels)
        if arguments.start:
            network.load_state_dict(archive.read(arguments.start / name, FORMAT))
        train_network(network, columns, arguments.steps, arguments.lr)
        state = {key: tensor.half() for key, tensor in network.state_dict().items()}
        archive.write(arguments.out / name, FORMAT, state)


if __name__ == "__main__":
    main()
