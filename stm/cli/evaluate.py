"""`stm evaluate`."""

import json
import math
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from stm.cli.options import Recursive
from stm.cli.paths import FileMatcher, find_input_files, get_relative_path, process_files
from stm.cli.terminal import format_shape, print_result, print_table, print_warning, show_progress

Scores = tuple[float, float]  # PSNR and SSIM
_MAX_PLAUSIBLE_VALUE = 4  # Noisy floats with a nominal range of [0, 1] stay below this.


def evaluate(
    result: Annotated[Path, Argument(metavar="RESULT", help="An image, or a directory of them.")],
    reference: Annotated[
        Path, Argument(metavar="REFERENCE", help="The true image, or a directory that is matched by name.")
    ],
    luma: Annotated[bool, Option("--luma", help="Compare BT.601 luma, from 16 to 235.")] = False,
    shave: Annotated[int, Option(min=0, help="Pixels to cut from each border.")] = 0,
    data_range: Annotated[
        float | None,
        Option(help="Black to white in the reference's units. By default its type's maximum; 1 for floats."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
    recursive: Recursive = False,
) -> None:
    """Measure PSNR and SSIM against the true images."""
    if data_range is not None and not 0 < data_range < math.inf:
        raise ValueError(f"--data-range must be positive and finite, got {data_range}")
    files, skip_warning = find_input_files(result, recursive, [reference])
    references = FileMatcher(reference, result if recursive else None)
    scores: dict[str, Scores] = {}

    def evaluate_file(file: Path) -> None:
        name = str(get_relative_path(file, result))
        with show_progress(name):
            scores[name] = _compute_scores(file, references.find_match(file), luma, shave, data_range)

    if skip_warning:
        print_warning(skip_warning)
    try:
        process_files(files, evaluate_file)
    finally:
        if scores:
            psnr, ssim = (sum(column) / len(scores) for column in zip(*scores.values(), strict=True))
            (_print_json if as_json else _print_score_table)(scores, (psnr, ssim))


def _compute_scores(file: Path, reference: Path, luma: bool, shave: int, data_range: float | None) -> Scores:
    import torch

    from stm import images, metrics
    from stm.images.comparison import convert_to_common_units

    pair = convert_to_common_units(images.read(file), images.read(reference))
    if pair.basis:
        print_warning(f"{file} and {reference} are stored differently: comparing their {pair.basis}")
    peak = data_range or pair.data_range
    x, y, visible = pair.result / peak, pair.reference / peak, pair.visible
    if 2 * shave >= min(x.shape[2:]):
        raise ValueError(f"--shave {shave} leaves nothing of {format_shape(x.shape[2:])} pixels")
    if data_range is None and y.abs().max() > _MAX_PLAUSIBLE_VALUE:
        print_warning(f"{reference} reaches {y.abs().max():.4g}, but 1 is taken for white: see --data-range")
    if luma:
        x, y, visible = metrics.luma(x), metrics.luma(y), visible.all(1, keepdim=True)
    x, y, visible = (torch.nn.functional.pad(z, [-shave, -shave] * (z.ndim - 2)) for z in (x, y, visible))
    if not torch.isfinite(x - y).all():
        raise ValueError(f"it or {reference} contains NaN or infinite pixels")
    if not visible.any():
        raise ValueError(f"no pixel of {reference} is visible")
    ssim = float(metrics.ssim(x, y).mean()) if min(x.shape[2:]) >= metrics.SSIM_WINDOW else math.nan
    # Pool the MSE over frames: one identical frame would make a mean of PSNRs infinite.
    x, y = (z.masked_select(visible).view(1, 1, 1, -1) for z in (x, y))
    return float(metrics.psnr(x, y)), ssim


def _print_score_table(scores: dict[str, Scores], mean: Scores) -> None:
    rows = [*scores.items(), ("mean", mean)] if len(scores) > 1 else scores.items()
    cells = [(name, f"{psnr:.2f}", "-" if math.isnan(ssim) else f"{ssim:.4f}") for name, (psnr, ssim) in rows]
    print_table([("image", "PSNR", "SSIM"), *cells])


def _print_json(scores: dict[str, Scores], mean: Scores) -> None:
    def format_entry(values: Scores) -> dict[str, float | None]:
        # JSON has no infinity, which is the PSNR of equal images.
        return {key: x if math.isfinite(x) else None for key, x in zip(("psnr", "ssim"), values, strict=True)}

    entries = [{"name": name, **format_entry(values)} for name, values in scores.items()]
    print_result(json.dumps({"images": entries, "mean": format_entry(mean)}, allow_nan=False))
