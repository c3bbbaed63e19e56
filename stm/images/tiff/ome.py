"""OME-XML. The source XML is edited, not rebuilt, to preserve instrument and channel metadata."""

import math
import uuid
from collections.abc import Iterable
from typing import Any
from xml.dom import minidom

import tifffile

from stm.images import units
from stm.images.picture import Picture

DTYPES = ("int8", "int16", "int32", "uint8", "uint16", "uint32", "float32", "float64")
FLOAT_TYPE_NAMES = {"float32": "float", "float64": "double"}
DEFAULT_LENGTH_UNIT = "µm"  # OME's default


def read_xml(file: Any, image_count: int) -> tuple[str | None, list[str]]:
    """Return the XML of the `image_count` images stored in `file`, and the names of removed elements."""
    root = _parse_xml(file.ome_metadata)
    images = _find_elements(root, "Image")
    external_images = [
        image for image in images if not _is_stored_in(image, root.getAttribute("UUID"), file.filename)
    ]
    if len(images) - len(external_images) != image_count:
        return None, ["the OME metadata"]
    # These can identify the operators, or the patient of an imported scan.
    personal = {
        "OME's experimenters": _find_elements(root, "Experimenter")
        + _find_elements(root, "ExperimenterGroup"),
        "OME's copy of the original header": [
            annotation
            for annotation in _find_elements(root, "XMLAnnotation")
            if _find_elements(annotation, "OriginalMetadata")
        ],
    }
    _remove_with_references(root, external_images + sum(personal.values(), []))
    _remove_elements(_find_elements(root, "TiffData"))
    return root.toxml(), [name for name, elements in personal.items() if elements]


def read_spacing(xml: str) -> dict[str, Any]:
    """Return the `Picture` fields for the spacing and timing of the first image."""
    pixels = _find_elements(_parse_xml(xml), "Pixels")[0]
    fields = {
        "frame_interval": float(pixels.getAttribute("TimeIncrement") or 0) or None,
        "time_unit": pixels.getAttribute("TimeIncrementUnit") or "s",
    }
    unit = pixels.getAttribute("PhysicalSizeXUnit") or DEFAULT_LENGTH_UNIT
    sizes = [_get_spacing(pixels, axis, unit) for axis in "ZYX"]
    return (
        fields | {"voxel_size": tuple(size or 1.0 for size in sizes), "unit": unit} if any(sizes) else fields
    )


def list_dropped_metadata(picture: Picture) -> list[str]:
    """List the metadata that `build_description` omits."""
    dropped = {
        "the pixel size": picture.voxel_size and not _get_length_unit(picture),
        "the frame interval": picture.frame_interval
        and units.get_symbol(picture.time_unit) not in units.TIME_UNITS,
        "OME's regions of interest": picture.header.ome
        and _find_invalidated_elements(_parse_xml(picture.header.ome), picture),
    }
    return [name for name, is_dropped in dropped.items() if is_dropped]


def build_description(picture: Picture, image_count: int, sizes: dict[str, int]) -> bytes:
    """Return the XML for `image_count` consecutive images with axes `sizes` in a little-endian file."""
    plane_count = math.prod(n for axis, n in sizes.items() if axis not in "YXS")
    root = _parse_xml(picture.header.ome or _create_xml(picture, image_count, plane_count, sizes))
    root.setAttribute("UUID", uuid.uuid4().urn)
    _remove_with_references(root, _find_invalidated_elements(root, picture))
    _remove_elements(_find_elements(root, "TiffData"))
    images = _find_elements(root, "Pixels")
    for index, pixels in enumerate(images):
        planes_per_slice = (
            int(pixels.getAttribute("SizeT")) * int(pixels.getAttribute("SizeC")) // sizes.get("S", 1)
        )
        _set_attributes(
            pixels,
            SizeX=sizes["X"],
            SizeY=sizes["Y"],
            SizeZ=plane_count // planes_per_slice,
            BigEndian="false",
        )
        sample_type = FLOAT_TYPE_NAMES.get(picture.dtype.name, picture.dtype.name)
        if pixels.getAttribute("Type") != sample_type:
            _set_attributes(pixels, Type=sample_type, SignificantBits=8 * picture.dtype.itemsize)
        _renumber_slices(pixels, picture.header.axis_transforms[0][0])
        data = root.ownerDocument.createElement(pixels.tagName.replace("Pixels", "TiffData"))
        _set_attributes(data, IFD=index * plane_count, PlaneCount=plane_count)
        pixels.insertBefore(data, next(iter(_find_elements(pixels, "Plane")), None))
    _set_spacing(images, picture)
    return b'<?xml version="1.0" encoding="UTF-8"?>' + root.toxml().encode()


def _create_xml(picture: Picture, image_count: int, plane_count: int, sizes: dict[str, int]) -> str:
    samples, is_interleaved = sizes.get("S", 1), list(sizes)[-1] == "S"
    separate, interleaved = (1, samples) if is_interleaved else (samples, 1)
    stored = plane_count, separate, 1, sizes["Y"], sizes["X"], interleaved
    xml = tifffile.OmeXml(UUID=uuid.uuid4().urn)  # Its default would hold this computer's network address.
    for _ in range(image_count):
        xml.addimage(picture.dtype, list(sizes.values()), stored, axes="".join(sizes))
    return xml.tostring()


def _set_spacing(images: list[Any], picture: Picture) -> None:
    """Set the first image's spacing and timing from `picture`, and scale the others proportionally."""
    if picture.voxel_size and (unit := _get_length_unit(picture)):
        was_calibrated = any(_get_spacing(images[0], axis, unit) for axis in "ZYX")
        is_print_size = unit == "in" and not was_calibrated  # A dpi value has no depth spacing.
        for axis, size in zip("XY" if is_print_size else "XYZ", reversed(picture.voxel_size), strict=False):
            old_spacings = [_get_spacing(pixels, axis, unit) if was_calibrated else size for pixels in images]
            for pixels, spacing in zip(images, old_spacings, strict=True):
                if spacing and old_spacings[0]:  # An unspecified spacing stays unspecified.
                    name = f"PhysicalSize{axis}"
                    _set_attributes(pixels, **{name: size * (spacing / old_spacings[0]), f"{name}Unit": unit})
    time_unit = units.get_symbol(picture.time_unit)
    if picture.frame_interval and time_unit in units.TIME_UNITS:
        first = images[0].getAttribute("TimeIncrement")
        for pixels in [pixels for pixels in images if pixels.getAttribute("TimeIncrement") == first]:
            _set_attributes(pixels, TimeIncrement=picture.frame_interval, TimeIncrementUnit=time_unit)


def _get_length_unit(picture: Picture) -> str | None:
    unit = units.get_symbol(picture.unit)
    is_valid = unit in (*units.METRES_PER_UNIT, "pixel") or f'Unit="{unit}"' in (picture.header.ome or "")
    return unit if is_valid else None


def _get_spacing(pixels: Any, axis: str, unit: str) -> float | None:
    size = float(pixels.getAttribute(f"PhysicalSize{axis}") or 0)
    return units.convert_length(
        size, pixels.getAttribute(f"PhysicalSize{axis}Unit") or DEFAULT_LENGTH_UNIT, unit
    )


def _renumber_slices(pixels: Any, zoom: float) -> None:
    """Scale each Plane's TheZ by `zoom`, and remove those that do not map to a slice index."""
    for plane in _find_elements(pixels, "Plane"):
        z = zoom * int(plane.getAttribute("TheZ") or 0)
        if math.isclose(z, round(z)) and round(z) < int(pixels.getAttribute("SizeZ")):
            _set_attributes(plane, TheZ=round(z))
        else:
            _remove_elements([plane])


def _find_invalidated_elements(root: Any, picture: Picture) -> list[Any]:
    return _find_elements(root, "ROI") if picture.header.is_resized else []


def _is_stored_in(image: Any, file_id: str, filename: str) -> bool:
    def is_local(link: Any) -> bool:
        target = link.firstChild.data if link.firstChild else None
        return target == file_id or link.getAttribute("FileName").lower() == filename.lower()

    return any(all(map(is_local, _find_elements(data, "UUID"))) for data in _find_elements(image, "TiffData"))


def _remove_with_references(root: Any, elements: list[Any]) -> None:
    """Remove `elements` and the references to them, which have the same ID."""
    if element_ids := {element.getAttribute("ID") for element in elements} - {""}:
        _remove_elements(
            element for element in _find_elements(root, "*") if element.getAttribute("ID") in element_ids
        )


def _remove_elements(elements: Iterable[Any]) -> None:
    for element in elements:
        element.parentNode.removeChild(element)


def _parse_xml(xml: str) -> Any:
    return minidom.parseString(xml).documentElement  # Unlike ElementTree, it keeps namespaces as they are.


def _find_elements(element: Any, name: str) -> list[Any]:
    return list(element.getElementsByTagNameNS("*", name))


def _set_attributes(element: Any, **attributes: Any) -> None:
    for name, value in attributes.items():
        element.setAttribute(name, str(value))
