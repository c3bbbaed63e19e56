"""Broadcast a mask file to a picture's shape, and detect inverted masks."""

import math
from typing import Literal

from torch import Tensor
from torch.nn.functional import avg_pool2d, max_pool2d, max_pool3d

from stm.files import AnyPath
from stm.images.picture import Picture
from stm.images.reading import read_mask
from stm.numerics.volumes import flatten_slices

MAX_PAINTED_FRACTION = 1 / 3  # The largest plausible area fraction of hand-painted holes.
MIN_CONSTANT_FRACTION = 0.9  # The fraction of equal pixels above which a region counts as erased.
CONSTANT_FRACTION_MARGIN = 0.4  # Excess fraction of equal pixels that identifies soft-edged strokes.
SAMPLES_PER_CELL = 4  # Expected count under random sampling, so that few cells are empty.
MAX_STROKE_FRACTION = 0.5  # Many thin strokes can cover more area than painted blobs.
MIN_STROKE_CORRELATION = 0.12  # Half of that for lines 1 pixel wide, where 2 of 8 neighbours are marked.
MIN_CELL_SIDE = 16  # Pixels.


def mask_for(picture: Picture, path: AnyPath, holes: Literal["black", "white"] | None = None) -> Tensor:
    """Read a mask as booleans (B, 1, ...) that are true where `picture` is observed.

    Args:
        picture: The images to be inpainted.
        path: A .npy file or an image, with one plane or volume for all images or one for each.
        holes: The colour of missing pixels. If None it is black, and a mask that is evidently inverted
            raises a ValueError.
    """
    mask, shape = read_mask(path), (len(picture.pixels), 1, *picture.pixels.shape[2:])
    planes, size = flatten_slices(mask), tuple(mask.shape[2:])
    depth = shape[2] if picture.is_volume else 1
    if len(planes) not in (1, depth, shape[0] * depth) or any(
        m not in (1, n) for m, n in zip(size[-2:], shape[-2:], strict=True)
    ):
        mask_size, image_size = ((*x[:1] * (x[0] > 1), *x[2:]) for x in (mask.shape, shape))
        raise ValueError(f"the mask {path} of size {mask_size} does not fit the image's {image_size}")
    leading_shape = (-1, 1, min(depth, len(planes))) if picture.is_volume else (-1, 1)
    observed = (planes ^ (holes == "white")).reshape(*leading_shape, *size[-2:]).expand(shape)
    if holes is None and (evidence := _find_inversion_evidence(picture.pixels, observed)):
        raise ValueError(
            f"the mask {path} seems inverted: white means observed, but {evidence}. "
            "Pass --holes white if white marks the holes, or else --holes black"
        )
    return observed


def _find_inversion_evidence(pixels: Tensor, observed: Tensor) -> str | None:
    white_fraction = int(observed.count_nonzero()) / observed.numel()
    if white_fraction in (0, 1):
        return None
    values = pixels.sum(1, keepdim=True).nan_to_num(math.inf)
    observed_constancy, missing_constancy = (
        _compute_constant_fraction(values[observed]),
        _compute_constant_fraction(values[~observed]),
    )
    if (
        observed_constancy == 1 > missing_constancy
        or white_fraction < MAX_PAINTED_FRACTION
        and observed_constancy > missing_constancy + CONSTANT_FRACTION_MARGIN
    ):
        return "the image is blank there and not elsewhere"
    if missing_constancy < MIN_CONSTANT_FRACTION and _is_painted(observed, white_fraction):
        return (
            f"only patches or strokes are white, {white_fraction:.1%} of an image that is intact around them"
        )
    return None


def _compute_constant_fraction(values: Tensor) -> float:
    """Return the fraction of `values` that equal their median."""
    return int((values == values.median()).sum()) / len(values)


def _is_painted(marked: Tensor, white_fraction: float) -> bool:
    """Return whether `marked` forms blobs or strokes, rather than sparse samples across the image."""
    if white_fraction >= MAX_STROKE_FRACTION:
        return False
    pool = max_pool2d if marked.ndim == 4 else max_pool3d
    interior = pool((~marked).float(), 3, 1, 1) == 0
    side = max(MIN_CELL_SIDE, math.ceil((SAMPLES_PER_CELL / white_fraction) ** (1 / (marked.ndim - 2))))
    occupied_cells = pool(marked.float(), [min(side, n) for n in marked.shape[2:]], ceil_mode=True)
    if interior.sum() > marked.sum() / 2 or occupied_cells.mean() < 0.5:
        return white_fraction < MAX_PAINTED_FRACTION
    return _compute_stroke_correlation(flatten_slices(marked)) > MIN_STROKE_CORRELATION


def _compute_stroke_correlation(marked: Tensor) -> float:
    """Return the correlation of `marked` (B, 1, H, W) with its 8 neighbours, which is 0 for random samples.

    Complete rows and columns are a sampling pattern, and are excluded.
    """
    strokes = (marked & ~marked.all(-1, keepdim=True) & ~marked.all(-2, keepdim=True)).float()
    if strokes.sum() <= marked.sum() / 2:
        return 0.0
    neighbour_fractions = (avg_pool2d(strokes, 3, 1, 1, divisor_override=1) - strokes) / 8
    density = strokes.mean()
    return float((neighbour_fractions[strokes > 0].mean() - density) / (1 - density))
