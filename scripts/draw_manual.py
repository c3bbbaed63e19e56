"""Draw the figures of the README and the guides, from the files and variables of their examples.

python -m scripts.draw_manual [FIGURE ...]
"""

import argparse
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

import stm
from tests.pages import run_examples

ROOT = Path(__file__).resolve().parents[1]
Namespace = dict[str, Any]  # the variables that a page's examples define


def read_pixels(name: str) -> Tensor:
    return stm.images.read(name).pixels


def draw_panels(
    images: dict[str, Tensor], truth: Tensor | None = None, rows: int = 1, inches: float = 2.4
) -> Figure:
    """Draw images in [0, 1] under their captions, with their PSNR if `truth` is given."""
    columns = len(images) // rows
    figure = Figure((inches * columns, (inches + 0.25) * rows), layout="compressed")
    for axes, (caption, image) in zip(figure.subplots(rows, columns).flat, images.items(), strict=True):
        clamped = image.detach().clamp(0, 1)
        if truth is not None and image is not truth and image.shape == truth.shape:
            caption += f", {stm.metrics.psnr(clamped, truth).item():.1f} dB"
        axes.imshow(clamped[0].permute(1, 2, 0), cmap="gray", vmin=0, vmax=1)
        axes.set_title(caption, fontsize=10)
        axes.axis("off")
    return figure


def draw_before_and_after(_: Namespace) -> Figure:
    return draw_panels(
        {name: read_pixels(name)[..., 20:256, 90:400] for name in ("noisy.png", "clean.png")}, inches=4.4
    )


def draw_photographs(_: Namespace) -> Figure:
    stems = ["noisy", "blurred", "small", "holes", "denoised", "deblurred", "upscaled", "inpainted"]
    return draw_panels(
        {name: read_pixels(f"{name}.png") for name in stems}, read_pixels("original.png"), rows=2
    )


def draw_deblurring(_: Namespace) -> Figure:
    panels = {name: read_pixels(name) for name in ("shaken.png", "deblurred.png", "kernel.png")}
    return draw_panels(panels, inches=2.8)


def draw_stacks(namespace: Namespace) -> Figure:
    photons = {
        name: (65535 * read_pixels(f"{name}.tif") - 100) / 2 for name in ("stack", "denoised", "deblurred")
    }
    photons["truth"] = torch.tensor(namespace["cells"]).float()[None, None]
    return draw_panels({name: volume[:, :, 6] / 50 for name, volume in photons.items()})


def draw_own_scans(namespace: Namespace) -> Figure:
    truth = namespace["wall"][..., 300:460, 180:340]
    return draw_panels(
        {name: read_pixels(f"{name}.png") for name in ("new", "bundled", "own")} | {"truth": truth}, truth
    )


def draw_tables(namespace: Namespace) -> Figure:
    figure, rows = Figure((8, 3.2), layout="constrained"), namespace["rows"]
    for axes, name in zip(figure.subplots(1, 2, sharey=True), ("student", "gaussian"), strict=True):
        axes.scatter(*rows.T, 8, [f"C{k}" for k in namespace[name].predict(rows).tolist()])
        axes.set(title=type(namespace[name]).__name__)
    return figure


def draw_own_loop(namespace: Namespace) -> Figure:
    figure, model = Figure((6, 2.8), layout="constrained"), namespace["model"]
    fitted = stm.fit(type(model)(**model.config()), namespace["x"])
    axes = figure.add_subplot(xlabel="step", ylabel="loss, nats a row")
    axes.plot(namespace["losses"], label="the loop")
    axes.axhline(-fitted.log_likelihood, color="C1", linestyle="--", label="where stm.fit ends")
    axes.legend()
    return figure


def draw_pipelines(namespace: Namespace) -> Figure:
    return draw_panels({name: namespace[name] for name in ("y", "restored", "photo")}, namespace["photo"])


FIGURES: dict[str, tuple[str, Callable[[Namespace], Figure]]] = {
    "before-and-after.jpg": ("README.md", draw_before_and_after),
    "photographs.jpg": ("docs/guides/photographs.md", draw_photographs),
    "deblurring.jpg": ("docs/guides/deblurring.md", draw_deblurring),
    "stacks.jpg": ("docs/guides/stacks.md", draw_stacks),
    "own-scans.jpg": ("docs/guides/own-scans.md", draw_own_scans),
    "tables.png": ("docs/guides/tables.md", draw_tables),
    "own-loop.png": ("docs/guides/own-loop.md", draw_own_loop),
    "pipelines.jpg": ("docs/guides/pipelines.md", draw_pipelines),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", nargs="*", choices=list(FIGURES), help="by default all")
    for name in parser.parse_args().figures or FIGURES:
        page, draw = FIGURES[name]
        torch.manual_seed(0)
        with TemporaryDirectory() as directory, chdir(directory):
            figure = draw(run_examples(ROOT / page))
        options = {"quality": 85, "optimize": True}
        figure.savefig(ROOT / "docs" / "images" / name, dpi=100, bbox_inches="tight", pil_kwargs=options)


if __name__ == "__main__":
    main()
