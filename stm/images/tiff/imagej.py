"""ImageJ's description and binary metadata. tifffile's JSON description uses the same keys."""

import math
import re
from collections.abc import Mapping
from typing import Any

import tifffile
from tifffile import RESUNIT

from stm.images import units
from stm.images.picture import Picture

AXIS_ORDER = "TZCYXS"
RESOLUTION_UNITS = {"inch": RESUNIT.INCH, "cm": RESUNIT.CENTIMETER}
# Keys that are recomputed from the picture on writing.
DERIVED_KEYS = {"ImageJ", "SCIFIO", "images", "channels", "slices", "frames", "order", "shape", "axes"}
DERIVED_KEYS |= {"truncated", "unit", "finterval", "tunit", "spacing"}
DEFAULTS = {"hyperstack": True, "mode": "grayscale", "loop": False}
BINARY_KEYS = ("Labels", "Ranges", "LUTs", "Plot", "ROI", "Overlays", "Properties")
OVERLAY_KEYS = ("ROI", "Overlays", "Plot")


def read_spacing(entries: Mapping[str, Any], page: Any) -> dict[str, Any]:
    """Return the `Picture` fields for spacing and timing, from `entries` and the resolution tags."""
    numbers = {key: value for key, value in entries.items() if isinstance(value, int | float)}
    timing_fields = {
        "frame_interval": numbers.get("finterval") or None,
        "time_unit": _unescape_text(entries.get("tunit", "s")),
    }
    x_resolution, y_resolution = (page.tags.valueof(tag, (1, 1)) for tag in ("XResolution", "YResolution"))
    if 0 in (*x_resolution, *y_resolution):
        return timing_fields
    depth, height, width = (
        abs(numbers.get("spacing", 1.0)) or 1,
        y_resolution[1] / y_resolution[0],
        x_resolution[1] / x_resolution[0],
    )
    if (depth, height, width) == (1, 1, 1) and "unit" not in entries:
        return timing_fields
    tag_unit = {code: name for name, code in RESOLUTION_UNITS.items()}.get(page.resolutionunit)
    unit = _unescape_text(entries["unit"]) if entries.get("unit") else tag_unit
    if (tag_unit, unit) == ("cm", "um"):  # as Micro-Manager writes it and ImageJ reads it
        height, width = 1e4 * height, 1e4 * width
    depth, height = (
        units.convert_length(size, _unescape_text(entries.get(key, unit)), unit) or size
        for size, key in ((depth, "zunit"), (height, "yunit"))
    )
    return {**timing_fields, "voxel_size": (depth, height, width), "unit": unit}


def read_settings(entries: Mapping[str, Any], is_volume: bool) -> tuple[dict[str, Any], list[str]]:
    """Return the entries that `read_spacing` does not cover, and the names of the dropped ones."""
    kept = {key: value for key, value in entries.items() if key not in DERIVED_KEYS}
    kept = {key: value for key, value in kept.items() if key not in DEFAULTS or value != DEFAULTS[key]}
    if not is_volume and "spacing" in entries:  # the thickness of its one slice
        kept["spacing"] = entries["spacing"]
    for key in ("yunit", "zunit") if is_volume else ("yunit",):
        if key in kept and units.convert_length(
            1, _unescape_text(kept[key]), _unescape_text(entries.get("unit"))
        ):
            del kept[key]
    # These texts hold the header of an imported file, such as a patient's name or a camera's position.
    dropped = ["ImageJ's Info text"] if kept.pop("Info", None) else []
    if labels := kept.pop("Labels", None):
        labels = [labels] if isinstance(labels, str) else labels
        in_order = entries.get("order", "czt") in ("czt", "default")
        if in_order:
            kept["Labels"] = [label.partition("\n")[0] for label in labels]
        if not in_order or kept["Labels"] != labels:
            dropped.append("the text under ImageJ's slice labels" if in_order else "ImageJ's slice labels")
    return kept, dropped


def build_spacing_entries(picture: Picture) -> dict[str, Any]:
    """Return the description entries for the spacing and timing of `picture`."""
    entries: dict[str, Any] = {}
    if picture.voxel_size and picture.is_volume:
        entries["spacing"] = picture.voxel_size[0]
    if picture.voxel_size and picture.unit:
        entries["unit"] = picture.unit
    if picture.frame_interval:
        entries["finterval"] = picture.frame_interval
        if picture.time_unit != "s":
            entries["tunit"] = picture.time_unit
    return entries


def list_invalidated_metadata(picture: Picture) -> list[str]:
    """List the keys that resampling has invalidated."""
    depth_changed = picture.header.axis_transforms[0][0] != 1
    stale = [*OVERLAY_KEYS * picture.header.is_resized, *["Labels"] * depth_changed]
    return [key for key in stale if key in picture.header.imagej]


def build_description(picture: Picture, sizes: dict[str, int]) -> tuple[str, list[Any]]:
    """Return the description and the extra tags for a little-endian file with these axes."""
    entries = {
        key: value
        for key, value in picture.header.imagej.items()
        if key not in list_invalidated_metadata(picture)
    }
    for axis, (zoom, shift) in zip("zyx", picture.header.axis_transforms, strict=True):
        if f"{axis}origin" in entries:  # in pixels
            entries[f"{axis}origin"] = zoom * entries[f"{axis}origin"] + shift
    if len(entries.get("Labels", ())) != math.prod(n for axis, n in sizes.items() if axis in "TZC"):
        entries.pop("Labels", None)
    binary = {key: entries.pop(key) for key in BINARY_KEYS if key in entries}
    entries = {key: value for key, value in entries.items() if isinstance(value, str | int | float)}
    text = tifffile.imagej_description(
        list(sizes.values()), "".join(sizes), **entries | build_spacing_entries(picture)
    )
    escaped = re.sub(r"[^\0-\x7f]", lambda match: rf"\u{ord(match[0]):04X}", text)
    return escaped, list(tifffile.imagej_metadata_tag(binary, "<"))


def _unescape_text(value: Any) -> str:
    """Decode Java's Unicode escapes."""
    return re.sub(r"\\u([0-9A-Fa-f]{4})", lambda match: chr(int(match[1], 16)), str(value))
