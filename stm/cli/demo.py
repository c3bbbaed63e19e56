"""`stm demo`."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import stm
from stm.cli.options import Device, Quality, resolve_device
from stm.cli.paths import OutputPathRegistry
from stm.cli.terminal import print_result, show_progress

if TYPE_CHECKING:
    from torch import Tensor

_DETAIL_CROP = (..., slice(40, 210), slice(140, 310))  # the face
_CAPTION_HEIGHT, _GAP = 40, 6  # pixels


def demo(
    target: Annotated[Path, Argument(metavar="OUT", help="The picture to write.")] = Path("stm-demo.png"),
    scale: Annotated[int, Option(min=2, max=4, help="How much to reduce and enlarge.")] = 2,
    original: Annotated[Path | None, Option(metavar="FILE", help="Save the photograph here too.")] = None,
    quality: Quality = "default",
    device: Device = None,
) -> None:
    """Reduce the bundled photograph, enlarge it again, and compare."""
    from stm import images, metrics
    from stm.operators import Downsample
    from stm.operators.grid import crop_to_size
    from stm.restoration.progress import report_progress

    photo, operator, compute_device, registry = (
        images.sample(),
        Downsample(scale),
        resolve_device(device),
        OutputPathRegistry([]),
    )
    for path in filter(None, (target, original)):
        images.check_format(registry.reserve_path(path, "the demo's picture"), photo)

    low = (255 * operator.A(photo)).round().clamp(0, 255) / 255  # Quantise to 8 bits.
    with show_progress("upscaling") as update, report_progress(update):
        start_time = time.perf_counter()
        restored = stm.upscale(low.to(compute_device), scale, 0.0, quality=quality).clamp(0, 1).cpu()
        seconds = time.perf_counter() - start_time
    reference, bicubic = crop_to_size(photo, restored.shape[2:]), operator.guess(low).clamp(0, 1)
    bicubic_psnr, restored_psnr = (f"{float(metrics.psnr(x, reference)):.2f} dB" for x in (bicubic, restored))
    panels = {
        f"Input, reduced {scale} times": low.repeat_interleave(scale, 2).repeat_interleave(scale, 3),
        f"Bicubic, {bicubic_psnr}": bicubic,
        f"stm, {restored_psnr}": restored,
        "Original": reference,
    }
    images.write(target, _render_panels(panels))
    if original:
        images.write(original, photo)
    print_result(f"bicubic  {bicubic_psnr}")
    print_result(f"stm      {restored_psnr} in {seconds:.2f} s on {compute_device}")
    print_result(f"wrote {target}" + (f" and {original}" if original else ""))


def _render_panels(panels: dict[str, Tensor]) -> Tensor:
    """Return one column per panel: its caption, the full image, and an enlarged detail."""
    import numpy as np
    import torch
    from PIL import Image, ImageDraw
    from torch.nn.functional import interpolate, pad

    columns = []
    for caption, image in panels.items():
        strip = Image.new("L", (image.shape[3], _CAPTION_HEIGHT), "white")
        ImageDraw.Draw(strip).text(
            (strip.width / 2, _CAPTION_HEIGHT / 2), caption, anchor="mm", font_size=24, fill=0
        )
        text = torch.from_numpy(np.array(strip)).expand(1, 3, -1, -1) / 255
        detail = pad(interpolate(image[_DETAIL_CROP], image.shape[2:]), (0, 0, _GAP, _GAP), value=1)
        columns.append(pad(torch.cat([text, image, detail], 2), (_GAP // 2, _GAP // 2), value=1))
    return torch.cat(columns, 3)
