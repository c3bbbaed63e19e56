"""GeoTIFF and GDAL tags: georeferencing, calibration and the no-data value."""

import re
from typing import Any

import numpy as np
import tifffile

from stm.images.metadata import Metadata

NO_DATA_TAG, RPC_TAG = "GDAL_NODATA", "RPCCoefficientTag"
TAG_TYPES = {
    "ModelPixelScaleTag": "d",
    "ModelTiepointTag": "d",
    "ModelTransformationTag": "d",
    "GeoKeyDirectoryTag": "H",
    "GeoDoubleParamsTag": "d",
    "GeoAsciiParamsTag": "s",
    "GDAL_METADATA": "s",
    RPC_TAG: "d",
}
PIXEL_IS_POINT = [1025, 0, 1, 2]  # GTRasterTypeGeoKey's entry in the key directory


def read_tags(page: Any) -> dict[str, Any]:
    """Return the `Metadata` fields for the GeoTIFF and GDAL tags of `page`."""
    tags = {name: page.tags[name].value for name in TAG_TYPES if name in page.tags}
    if "GDAL_METADATA" in tags:  # Statistics describe the old pixels.
        tags["GDAL_METADATA"] = re.sub(r'<Item name="STATISTICS_[^<]*</Item>\s*', "", tags["GDAL_METADATA"])
    no_data = page.tags.valueof(NO_DATA_TAG)
    return {"geotiff": tags, "no_data": float(no_data.replace(",", ".")) if no_data else None}


def build_extra_tags(header: Metadata) -> list[Any]:
    """Return tifffile's `extratags`, with the georeferencing adjusted for any resampling."""
    tags = dict(header.geotiff) | (_transform_georeferencing(header) if header.is_resized else {})
    if header.no_data is not None:
        tags[NO_DATA_TAG] = f"{header.no_data:.17g}"
    codes = tifffile.TIFF.TAGS
    return [
        (codes[name], "s", 0, value.encode(), True)
        if isinstance(value, str)
        else (codes[name], TAG_TYPES[name], np.size(value), np.ravel(value).tolist(), True)
        for name, value in tags.items()
    ]


def _transform_georeferencing(header: Metadata) -> dict[str, np.ndarray]:
    tags = {name: np.array(value, float) for name, value in header.geotiff.items() if TAG_TYPES[name] == "d"}
    zoom, shift = np.array(header.axis_transforms[:0:-1]).T  # along x and y
    centre_shift = shift + (zoom - 1) / 2  # for coordinates that start at the first pixel's centre
    keys = list(header.geotiff.get("GeoKeyDirectoryTag", ()))
    if any(keys[i : i + 4] == PIXEL_IS_POINT for i in range(4, len(keys), 4)):
        shift = centre_shift
    if "ModelPixelScaleTag" in tags:
        tags["ModelPixelScaleTag"][:2] /= zoom
    if "ModelTiepointTag" in tags:
        points = tags["ModelTiepointTag"].reshape(-1, 6)
        points[:, :2] = zoom * points[:, :2] + shift
    if "ModelTransformationTag" in tags:
        matrix = tags["ModelTransformationTag"].reshape(4, 4)
        matrix[:, :2] /= zoom
        matrix[:, 3] -= matrix[:, :2] @ shift
    if RPC_TAG in tags:
        offsets, scales = [3, 2], [8, 7]  # Indices of the RPC sample and line terms.
        tags[RPC_TAG][offsets] = zoom * tags[RPC_TAG][offsets] + centre_shift
        tags[RPC_TAG][scales] *= zoom
    return tags
