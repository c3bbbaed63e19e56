"""File metadata that is preserved from reading to writing."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np

# (zoom, shift): pixel coordinate x in the source file maps to zoom·x + shift.
AxisTransform = tuple[float, float]
IDENTITY_TRANSFORM: AxisTransform = (1.0, 0.0)
DISPLAY_TABLE_SIZE = 256  # A lookup table of this size spans the display range of any sample type.
IMAGEJ_DTYPE_CODES = "BHhf"  # NumPy's codes for the sample types that ImageJ stores.


@dataclass(frozen=True, eq=False)
class Metadata:
    """Metadata as read from the source file. Writers transform it by `axis_transforms`, or omit it."""

    source_layout: tuple[Any, ...] | None = None  # The (dtype, channels, batch_axes) that it applies to.
    axis_transforms: tuple[AxisTransform, ...] = (IDENTITY_TRANSFORM,) * 3  # along D, H and W
    dropped: tuple[str, ...] = ()  # Names of source metadata that is never written.
    dialect: Literal["plain", "imagej", "ome"] = "plain"
    axes: str = ""  # TIFF axis order, in tifffile's axis codes.
    array_axes: str = ""  # The axis order of a .npy source.
    is_jpeg: bool = False  # The source is a JPEG file.
    min_is_white: bool = False
    starts_with_rgb: bool = False  # The first three channels are RGB; more may follow.
    lookup_table: np.ndarray | None = None  # Display lookup table of 16-bit colours, shape (3, n).
    no_data: float | None = None  # The sample value that marks a missing pixel.
    png_colour: Mapping[bytes, bytes] = field(default_factory=dict)  # Colour space chunks, by type.
    exif: Mapping[str, bytes] = field(default_factory=dict)  # Dates and copyright, by tag name.
    imagej: Mapping[str, Any] = field(default_factory=dict)
    ome: str | None = None
    geotiff: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_resized(self) -> bool:
        return any(transform != IDENTITY_TRANSFORM for transform in self.axis_transforms)

    @property
    def calibration(self) -> tuple[float, float]:
        """The offset and slope of ImageJ's linear calibration from counts to values."""
        is_linear = self.imagej.get("cf") == 0
        return (self.imagej.get("c0", 0), self.imagej.get("c1", 1)) if is_linear else (0, 1)

    def apply_zoom(self, zooms: list[float], centred: bool) -> Self:
        """Return a copy for resampling by `zooms`, aligned on the edges if `centred`, else on pixel 0."""
        steps = zip(self.axis_transforms, [1.0, *zooms][-3:], strict=True)
        axis_transforms = [
            (factor * zoom, factor * shift + (0 if centred else (1 - factor) / 2))
            for (zoom, shift), factor in steps
        ]
        return replace(self, axis_transforms=tuple(axis_transforms))

    def drop_layout_fields(self) -> Self:
        """Return a copy without the fields that depend on the dtype, channels or batch axes."""
        stripped = replace(self, source_layout=None, axes="", min_is_white=False, starts_with_rgb=False)
        stripped = replace(stripped, lookup_table=None, no_data=None, imagej={}, ome=None)
        return self._record_dropped_fields(stripped)

    def adapt_to_dtype(self, dtype: np.dtype, is_rgb: bool) -> Self:
        """Return a copy for the same sample values stored as `dtype`."""
        adapted = replace(self, source_layout=self.source_layout and (dtype, *self.source_layout[1:]))
        if self.lookup_table is not None and self.lookup_table.shape[1] != DISPLAY_TABLE_SIZE:
            adapted = replace(adapted, lookup_table=None)
        if self.dialect == "imagej" and dtype.char not in ("B" if is_rgb else IMAGEJ_DTYPE_CODES):
            adapted = replace(adapted, dialect="plain", imagej={})
        return self._record_dropped_fields(adapted)

    def _record_dropped_fields(self, reduced: Self) -> Self:
        """Return `reduced`, with the fields that only `self` has added to `dropped`."""
        kept = reduced.describe_fields()
        names = [name for field_name, name in self.describe_fields().items() if field_name not in kept]
        return replace(reduced, dropped=(*self.dropped, *names))

    def describe_fields(self) -> dict[str, str]:
        """Map each non-empty field to its user-facing description."""
        names = {
            "min_is_white": self.min_is_white and "min-is-white storage (so the counts are inverted)",
            "lookup_table": self.lookup_table is not None and "the lookup table",
            "no_data": self.no_data is not None and "the no-data value",
            "png_colour": self._describe_png_colour(),
            "exif": self.exif and "EXIF's date and copyright",
            "imagej": self.imagej and f"ImageJ's {'calibration' if 'cf' in self.imagej else 'settings'}",
            "ome": self.ome and "the OME metadata",
            "geotiff": self.geotiff and "the GeoTIFF tags",
        }
        return {field_name: name for field_name, name in names.items() if isinstance(name, str) and name}

    def _describe_png_colour(self) -> str | None:
        if b"cICP" in self.png_colour:
            return "the cICP colour space (HDR transfer function and primaries)"
        # sRGB is the default, so dropping its chunk loses nothing.
        return "PNG gamma and primaries" if self.png_colour and b"sRGB" not in self.png_colour else None
