"""Rebuild the models in stm/assets from the 400 training and test photographs of BSDS500.

    python scripts/train_bundled.py DATA [NAME ...]
    python scripts/train_bundled.py DATA grey --continue-for SECONDS --device cuda --compile

An interrupted run resumes from the files in --work. With --continue-for, the bundled gate is instead trained
further for that long, preparation included, and --out always holds its latest state.
"""

import argparse
import copy
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from protocols import split_training_files
from scenes import create_gate_scenes
from timed_tuning import create_algorithm, train_until, warm_up

import stm


def create_prior(components, dim, channels):
    return stm.PatchPrior(stm.StudentTMixture(components, dim, zero_mean=True), channels, data_range=1.0)


class Recipe(NamedTuple):
    create_model: Callable
    fit_steps: int  # of online EM
    tune_steps: int


RECIPES = {
    "grey": Recipe(
        lambda: create_prior(components=200, dim=63, channels=1), fit_steps=800, tune_steps=28_000
    ),
    "colour": Recipe(
        lambda: create_prior(components=128, dim=105, channels=3), fit_steps=700, tune_steps=19_000
    ),
    "bicubic-x2": Recipe(lambda: stm.JointModel(2), fit_steps=200, tune_steps=2000),
    "bicubic-x3": Recipe(lambda: stm.JointModel(3), fit_steps=200, tune_steps=600),
    "bicubic-x4": Recipe(lambda: stm.JointModel(4), fit_steps=200, tune_steps=1000),
}
TUNE_BATCH_SIZE = 8
GATE_NAMES = "grey", "colour"
REPORT_SECONDS, FINAL_SAVE_SECONDS = 40, 2


@torch.no_grad()
def round_to_half(module):
    """Round the parameters to float16 values, which model files store in two bytes each."""
    for parameter in module.parameters():
        parameter.copy_(parameter.half())


def print_progress(model, record):
    if record.iteration % 100 == 0:
        print(
            f"{record.iteration}: {record.psnr or record.log_likelihood:.2f}, {record.seconds:.0f} s",
            flush=True,
        )


def save_rounded(model, path):
    rounded = copy.deepcopy(model)
    round_to_half(rounded)
    stm.save(rounded, path)


def continue_gate(name, deadline, arguments):
    """Train the bundled gate `name` until `time.monotonic()` reaches `deadline`."""
    prior, path = stm.load(name, arguments.device), arguments.out / f"{name}.safetensors"
    save_rounded(prior, path)
    training_files, _ = split_training_files(arguments.data)

    def save_and_report(step_count, training_psnr):
        save_rounded(prior, path)
        print(
            f"{name}: step {step_count}, {training_psnr:.3f} dB, {deadline - time.monotonic():.0f} s left",
            flush=True,
        )

    torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.benchmark = "tf32", True
    if arguments.compile_cache:
        torch.compiler.load_cache_artifacts(arguments.compile_cache.read_bytes())
    scenes = create_gate_scenes(training_files, prior.channels)
    algorithm = create_algorithm(
        prior,
        scenes,
        arguments.batch_size,
        arguments.lr,
        arguments.inversion_fraction,
        arguments.compile,
        arguments.seed,
    )
    warm_up(algorithm)
    print(f"{name}: warmed up, {deadline - time.monotonic():.0f} s left", flush=True)
    train_until(algorithm, deadline - FINAL_SAVE_SECONDS, save_and_report, REPORT_SECONDS)
    save_rounded(prior, path)
    print(f"{name}: {algorithm.completed_steps} steps of {arguments.batch_size} crops", flush=True)


def rebuild_model(name, arguments):
    """Fit and tune the model `name` by its recipe, and save it in `arguments.out`."""
    recipe, (images, _) = RECIPES[name], split_training_files(arguments.data)
    # The photographs count as noiseless. A joint model takes no `sigma`.
    options = {"sigma": 0 if name in GATE_NAMES else None, "callbacks": [print_progress]}
    fitted_path = arguments.work / f"{name}.fitted.safetensors"
    if not fitted_path.exists():
        model = recipe.create_model().to(arguments.device)
        stm.fit(model, images, "online", max_iter=recipe.fit_steps, tol=0, **options)
        stm.save(model, fitted_path)
    model = stm.load(fitted_path, arguments.device)
    round_to_half(model)
    if name in GATE_NAMES:  # a gate normalises each image by its own contrast
        images, model.data_range, model.contrast = create_gate_scenes(images, model.channels), None, 1.0
    checkpoint = arguments.work / f"{name}.checkpoint"
    stm.tune(
        model,
        images,
        max_iter=recipe.tune_steps,
        batch_size=TUNE_BATCH_SIZE,
        inherit=False,
        checkpoint=checkpoint,
        **options,
    )
    save_rounded(model, arguments.out / f"{name}.safetensors")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", default=list(RECIPES))
    parser.add_argument("--work", type=Path, default=Path("runs/bundled"))
    parser.add_argument("--out", type=Path, default=Path(stm.__file__).parent / "assets")
    parser.add_argument("--device", default="cpu")
    timed = parser.add_argument_group("continuing a bundled gate")
    timed.add_argument("--continue-for", type=float, metavar="SECONDS")
    timed.add_argument("--batch-size", type=int, default=128)
    timed.add_argument("--lr", type=float, default=0.03)
    timed.add_argument("--inversion-fraction", type=float, default=0.1875)
    timed.add_argument("--compile", action="store_true", help="fuse the gate's operators with torch.compile")
    timed.add_argument("--compile-cache", type=Path, help="a file from torch.compiler.save_cache_artifacts")
    timed.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    if arguments.continue_for is not None:
        if len(arguments.names) != 1 or arguments.names[0] not in GATE_NAMES:
            parser.error(f"--continue-for takes one name of {GATE_NAMES}, got {arguments.names}")
        continue_gate(arguments.names[0], time.monotonic() + arguments.continue_for, arguments)
        return
    arguments.work.mkdir(parents=True, exist_ok=True)
    for name in arguments.names:
        rebuild_model(name, arguments)


if __name__ == "__main__":
    main()
