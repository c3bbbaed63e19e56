"""Convert a result and its reference to common units, whatever their sample types."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stm.images.picture import Picture
from stm.images.scene import fill_by_reflection, find_hidden_pixels, toggle_inversion
from stm.numerics.volumes import flatten_slices


@dataclass(frozen=True)
class Comparison:
    """A result and its reference in float64, both in the units of the reference's file.

    Attributes:
        result: The result, filled by reflection where `visible` is false.
        reference: The reference, filled likewise.
        visible: True where the reference is neither transparent nor no-data, (B, 1 or C, ...).
        data_range: The default data range.
        basis: The name of the selected interpretation, or None if both files have the same encoding.
    """

    result: Tensor
    reference: Tensor
    visible: Tensor
    data_range: float
    basis: str | None


def convert_to_common_units(result: Picture, reference: Picture) -> Comparison:
    """Convert both pictures to the units of `reference`.

    An 8-bit 200 may be stored in 16 bits as 200 or 51,400, and in floats as 200 or 0.78. Files do not
    record which, so for different encodings the interpretation with the lowest MSE is selected.
    """
    x, y = result.pixels.double(), reference.pixels.double()
    hidden_mask = find_hidden_pixels(reference)
    if x.ndim != y.ndim:  # One file labels its pages as frames, the other as slices.
        x, y = flatten_slices(x), flatten_slices(y)
        hidden_mask = None if hidden_mask is None else flatten_slices(hidden_mask)
    if x.shape != y.shape:
        sizes = ["x".join(map(str, z.shape[len(z) == 1 :])) for z in (x, y)]
        raise ValueError(f"its shape is {sizes[0]}, but the reference is {sizes[1]}")
    if hidden_mask is not None:
        x, y = fill_by_reflection(x, ~hidden_mask), fill_by_reflection(y, ~hidden_mask)
    visible = torch.ones_like(y[:, :1], dtype=torch.bool) if hidden_mask is None else ~hidden_mask
    data_range = reference.peak
    if _get_encoding(result) == _get_encoding(reference):
        return Comparison(x * data_range, y * data_range, visible, data_range, None)

    offset, slope = result.header.calibration
    reference_offset, reference_slope = reference.header.calibration
    stored, y = toggle_inversion(result, x) * result.peak, toggle_inversion(reference, y) * data_range
    candidates = {"counts": stored, "fractions of white": toggle_inversion(reference, x) * data_range}
    if (offset, slope) != (reference_offset, reference_slope) and reference_slope:
        candidates["calibrated values"] = (offset + slope * stored - reference_offset) / reference_slope
    basis = min(candidates, key=lambda name: float((candidates[name] - y).square().mean()))
    if basis != "fractions of white" and reference.dtype.kind == "f":
        data_range = result.peak
    return Comparison(candidates[basis], y, visible, data_range, basis)


def _get_encoding(picture: Picture) -> tuple[object, ...]:
    return picture.peak, picture.header.min_is_white, picture.header.calibration
