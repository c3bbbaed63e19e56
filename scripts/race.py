"""Plot held-out likelihood against time for every training method and Adam, all from the same start.

python scripts/race.py synthetic
python scripts/race.py patches DATA --seeds 0 1 2
python scripts/race.py patches DATA --quick --methods ispring ispring:minibatch
"""

import argparse
import copy
import json
import math
from pathlib import Path
from unittest.mock import patch

import matplotlib.pyplot as plt
import torch
from protocols import DROPPED_PIXEL_NATS, create_likelihood_patches, read_clock, split_training_files

import stm

EM_MIN_GAIN = 3e-3  # Batch EM stops when an iteration gains fewer held-out nats.
PATCH_TARGET_GAP = 0.2  # Nats below batch EM's final likelihood.
SYNTHETIC_TARGET_GAP = 0.05  # Nats below the generating model's likelihood.
HELD_OUT_ROW_COUNT = 50_000
CHUNK_SIZE = 50_000  # Patches extracted per call, which bounds the memory of their indices.
METHODS = ["em", "mmf", "online", "palm", "ipalm", "spring", "ispring", "ispring:minibatch", "adam"]


def create_patch_problem(data_directory, seed, row_count=2_000_000, component_count=100, size=8):
    """Return a model, training patches, held-out patches of the same photographs, and no true score."""
    patches = create_likelihood_patches(
        split_training_files(data_directory)[0], row_count + HELD_OUT_ROW_COUNT, seed, size=size
    )
    x = torch.cat([patches[i : i + CHUNK_SIZE] for i in range(0, len(patches), CHUNK_SIZE)])
    return (
        stm.StudentTMixture(component_count, size**2 - 1, zero_mean=True),
        x[:row_count],
        x[row_count:],
        None,
    )


def create_synthetic_problem(seed):
    """Return a model, training rows, held-out rows, and the generating model's held-out likelihood.

    n = 200,000, d = 10 and K = 30, with parameters drawn as by Hertrich and Steidl.
    """
    torch.manual_seed(seed)
    roots = torch.randn(30, 10, 10)
    nu = (10 * torch.randn(30)).square().add(1).clamp(max=100)
    true_model = stm.StudentTMixture.from_parameters(
        torch.randn(30).square() + 1, 2 * torch.randn(30, 10), roots.mT @ roots + torch.eye(10), nu
    )
    held_out = true_model.sample(HELD_OUT_ROW_COUNT)
    return (
        stm.StudentTMixture(30, 10),
        true_model.sample(200_000),
        held_out,
        compute_mean_log_prob(true_model, held_out),
    )


@torch.no_grad()
def compute_mean_log_prob(model, x):
    return model.log_prob(x).double().mean().item()


class LearningCurve(list):
    """(seconds, held-out likelihood) at each check, until one of the limits is reached."""

    def __init__(self, held_out, max_seconds=math.inf, target=math.inf, min_gain=-math.inf):
        self.held_out, self.max_seconds = held_out, max_seconds
        self.target, self.min_gain = target, min_gain

    def record_point(self, model, seconds):
        """Append the model's held-out likelihood at `seconds`, and return whether a limit is reached."""
        previous, value = self[-1][1] if self else -math.inf, compute_mean_log_prob(model, self.held_out)
        self.append((seconds, value))
        return seconds >= self.max_seconds or value >= self.target or value - previous < self.min_gain


def run_adam(model, x, curve):
    """Run Adam on the raw parameters, with learning rates proportional to their mean magnitudes."""
    groups = [{"params": [p], "lr": 0.02 * p.detach().abs().mean().item()} for p in model.parameters()]
    optimizer, batch_size, elapsed_seconds = (
        torch.optim.Adam(groups),
        max(4096, 2 * model.n_components * model.dim),
        0.0,
    )
    while not (elapsed_seconds and curve.record_point(model, elapsed_seconds)):
        start_time = read_clock()
        for _ in range(10):
            optimizer.zero_grad()
            model(x[torch.randint(len(x), (batch_size,))]).mean().neg().backward()
            optimizer.step()
        elapsed_seconds += read_clock() - start_time


def run_method(initial_model, name, x, seed, curve):
    model, (method, _, estimator) = copy.deepcopy(initial_model), name.partition(":")
    if method == "adam":
        run_adam(model, x, curve)
        return curve
    options = {"estimator": estimator or "auto", "seed": seed, "max_iter": 10_000, "tol": 0}
    with patch("time.perf_counter", read_clock):  # The clock of `record.seconds`.
        stm.fit(
            model, x, method, callbacks=[lambda m, record: curve.record_point(m, record.seconds)], **options
        )
    return curve


def plot_curves(curves, target, offset, path):
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for method, curve in curves.items():
        axes.semilogx([t for t, _ in curve], [value + offset for _, value in curve], label=method)
    axes.axhline(target + offset, color="grey", linestyle=":", label="target")
    final_values = [curve[-1][1] + offset for curve in curves.values()]
    margin = max(0.1, (max(final_values) - min(final_values)) / 5)
    axes.set(
        xlabel="seconds",
        ylabel="held-out nats",
        ylim=(min(final_values) - margin, max(final_values) + margin / 3),
    )
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", choices=["patches", "synthetic"])
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--methods", nargs="+", default=METHODS, help="batch EM always runs")
    parser.add_argument("--seconds", type=float, help="the time limit of each method but batch EM")
    parser.add_argument("--sprint", action="store_true", help="stop each method at the target")
    parser.add_argument("--quick", action="store_true", help="--sprint on 200,000 patches with K = 20")
    parser.add_argument("--keep", action="store_true", help="keep the other methods' curves in --out")
    parser.add_argument("--out", type=Path, default=Path("runs"))
    arguments = parser.parse_args()
    arguments.out.mkdir(exist_ok=True)
    uses_patches = arguments.problem == "patches"
    quick_sizes = (200_000, 20) if arguments.quick else ()
    for seed in arguments.seeds:
        initial_model, x, held_out, true_score = (
            create_patch_problem(arguments.data, seed, *quick_sizes)
            if uses_patches
            else create_synthetic_problem(seed)
        )
        stm.initialise(initial_model, x, seed=seed)
        seconds = arguments.seconds or (120 if uses_patches else 12)
        stem = arguments.out / f"race-{arguments.problem}-{len(x)}-{seed}"
        curves = json.loads(stem.with_suffix(".json").read_text()) if arguments.keep else {}
        target = None if true_score is None else true_score - SYNTHETIC_TARGET_GAP
        for method in dict.fromkeys(arguments.methods if "em" in curves else ["em", *arguments.methods]):
            if uses_patches and method == "em":  # The baseline, which defines the target.
                limits = {"min_gain": EM_MIN_GAIN}
            else:
                target = target or curves["em"][-1][1] - PATCH_TARGET_GAP
                sprint = arguments.sprint or arguments.quick
                limits = {"max_seconds": seconds, "target": target if sprint else math.inf}
            curves[method] = run_method(initial_model, method, x, seed, LearningCurve(held_out, **limits))
        target = target or curves["em"][-1][1] - PATCH_TARGET_GAP
        offset = DROPPED_PIXEL_NATS * uses_patches
        print(f"seed {seed}: target {target + offset:.3f} nats")
        for method, curve in curves.items():
            time_to_target = next((f"{t:.2f} s" for t, value in curve if value >= target), "not reached")
            print(
                f"| {method} | {time_to_target} | {curve[-1][1] + offset:.3f} after {curve[-1][0]:.0f} s |",
                flush=True,
            )
        stem.with_suffix(".json").write_text(json.dumps(curves))
        plot_curves(curves, target, offset, stem.with_suffix(".png"))


if __name__ == "__main__":
    main()
