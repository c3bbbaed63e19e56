"""Decode TIFF series to a picture: axis order, photometric interpretation and metadata."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
import torch
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from stm.images import exif
from stm.images.colour import (
    convert_cmyk_to_rgb,
    convert_table_to_uint8,
    convert_table_to_uint16,
    is_lookup_table,
)
from stm.images.metadata import Metadata
from stm.images.picture import Picture, check_sample_count, get_dtype_peak
from stm.images.samples import apply_orientation, build_picture, invert_samples, is_transposed
from stm.images.tiff import geotiff, imagej, integrity, ome

ALPHA_TYPES = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
UNLABELLED_AXES = "QI"
# Tags that describe the storage layout or are parsed here. All others are reported as dropped.
HANDLED_TAGS = """
    NewSubfileType SubfileType ImageWidth ImageLength ImageDepth BitsPerSample SamplesPerPixel SampleFormat
    ExtraSamples PlanarConfiguration PhotometricInterpretation ColorMap InterColorProfile Orientation
    Compression Predictor FillOrder Thresholding T4Options T6Options JPEGTables YCbCrCoefficients
    YCbCrSubSampling YCbCrPositioning ReferenceBlackWhite StripOffsets StripByteCounts RowsPerStrip TileWidth
    TileLength TileDepth TileOffsets TileByteCounts SubIFDs PageNumber MinSampleValue MaxSampleValue
    SMinSampleValue SMaxSampleValue XResolution YResolution ResolutionUnit Software ImageDescription
    IJMetadata IJMetadataByteCounts
"""


def read_tiff(path: Path) -> Picture:
    """Read slices as a volume, and frames and positions as a batch."""
    with tifffile.TiffFile(path) as file:
        integrity.check_ifd_chain(file)
        expected_count = integrity.count_expected_samples(file)
        series_list = _select_series(file)
        samples, axes = _decode_series(series_list)
        if samples.size < expected_count:  # tifffile returns only the pages that are present.
            raise ValueError("it is truncated")
        page = series_list[0].keyframe
        samples, batch_axes = _reorder_axes(samples, axes)
        header, spacing_fields = _read_metadata(file, series_list, "Z" in axes)
        orientation = page.tags.valueof("Orientation", 1)
        # tifffile stores three slices or channels as RGB samples, but labels the axes correctly.
        is_mislabelled = page.samplesperpixel > 1 and "S" not in axes
        has_alpha = not is_mislabelled and bool(page.extrasamples) and page.extrasamples[-1] in ALPHA_TYPES
        source_layout = samples.dtype, samples.shape[-1] - has_alpha, batch_axes
        samples, peak, colour_fields = _apply_photometric(samples, page, has_alpha, is_mislabelled)
        header = replace(header, source_layout=source_layout, axes=axes.removeprefix("I"), **colour_fields)
        profile, validity_mask = page.iccprofile, _read_validity_mask(file, orientation)
    if sizes := spacing_fields.get("voxel_size"):
        sizes = (sizes[0], sizes[2], sizes[1]) if is_transposed(orientation) else sizes
        spacing_fields["voxel_size"] = sizes[2 - samples.ndim :]
    picture = build_picture(
        apply_orientation(samples, orientation),
        has_alpha=has_alpha,
        peak=peak,
        icc_profile=profile,
        batch_axes=batch_axes,
        separate_channels=samples.shape[-1] - has_alpha > 1 and not header.starts_with_rgb,
        header=header,
        **spacing_fields,
    )
    if validity_mask is None or has_alpha:
        return picture
    return replace(
        picture, alpha=torch.from_numpy(validity_mask).expand_as(picture.pixels[:, :1]).to(picture.pixels)
    )


def _select_series(file: Any) -> list[Any]:
    """Return the series stored in `file`, without thumbnails, masks and series in companion files."""
    if file.is_ome and "BinaryOnly" not in file.ome_metadata:
        file.is_mmstack = False  # Micro-Manager's own index would join all positions in one series.
    series_list = [series for series in file.series if _is_full_image(series.keyframe)] or file.series
    return [
        part for part in series_list if any(page is not None and page.parent is file for page in part)
    ] or series_list


def _is_full_image(page: Any) -> bool:
    return not (page.is_reduced or page.is_mask)


def _read_validity_mask(file: Any, orientation: int) -> np.ndarray | None:
    """Return the (H, W) page in which GDAL marks the valid pixels, if there is one."""
    masks = [series for series in file.series if series.keyframe.is_mask and not series.keyframe.is_reduced]
    if not masks:
        return None
    if masks[0].shape != (file.pages.first.imagelength, file.pages.first.imagewidth):
        raise ValueError("its transparency mask differs in size from its image")
    return apply_orientation(masks[0].asarray()[..., None], orientation)[..., 0] != 0


def _decode_series(series_list: list[Any]) -> tuple[np.ndarray, str]:
    """Return all samples and their axis codes. A leading "I" indexes separate images."""
    first, page, total = series_list[0], series_list[0].keyframe, sum(part.size for part in series_list)
    if len({(part.keyframe.shape, part.dtype, part.keyframe.photometric) for part in series_list}) > 1:
        raise ValueError("its pages differ in size or type")
    if len({(part.axes, part.shape) for part in series_list}) > 1:
        raise ValueError("its images differ in their numbers of slices, channels or frames")
    check_sample_count(total, 3 if page.photometric == PHOTOMETRIC.PALETTE else 1)
    sizes = _get_axis_sizes(first)
    if len(series_list) > 1:
        # A stack that was written page by page comes as one series for each page.
        is_stack = first.kind != "ome" and set(sizes) <= set("YXS")
        sizes = {"Z" if is_stack else "I": len(series_list), **sizes}
    samples = np.empty((len(series_list), *first.shape), first.dtype)
    for part, destination in zip(series_list, samples, strict=True):
        integrity.check_pages(part)
        part.asarray(out=destination)
    return samples.reshape(*sizes.values()), "".join(sizes)


def _get_axis_sizes(series: Any) -> dict[str, int]:
    """Return the axes longer than one, in the file's order. "Z" is depth, and "S" a pixel's own samples."""
    axis_sizes = zip(series.axes.upper(), series.shape, strict=True)
    axis_codes, shape = zip(*[(axis, n) for axis, n in axis_sizes if n > 1 or axis in "YX"], strict=True)
    axes = "".join(axis_codes)
    if len(set(axes)) < len(axes) or not set("YX") <= set(axes):
        raise ValueError(
            f"its axes {axes} of size {shape} do not specify which is depth, time or channel: "
            "save it with them, as in tifffile's metadata={'axes': 'TZYX'}"
        )
    if series.kind != "ome":  # OME labels the depth axis explicitly.
        for axis_code in UNLABELLED_AXES:
            axes = axes.replace(axis_code, "Q" if "Z" in axes else "Z")
    if (
        series.keyframe.samplesperpixel > 1
        and "S" not in axes
        and (axes[-1] == "C" or series.kind == "imagej")
    ):
        axes = axes.replace("C", "S")
    return dict(zip(axes, shape, strict=True))


def _reorder_axes(samples: np.ndarray, axes: str) -> tuple[np.ndarray, dict[str, int]]:
    """Return (B, [D,] H, W, C), and the axes that make up B."""
    sizes = dict(zip(axes, samples.shape, strict=True))
    spatial, channel = [axis for axis in "ZYX" if axis in axes], "S" if "S" in axes else "C"
    batch = sorted((axis for axis in axes if axis not in (*spatial, channel)), key=lambda axis: axis == "T")
    order = [axes.index(axis) for axis in (*batch, *spatial, channel) if axis in axes]
    shape = math.prod(sizes[axis] for axis in batch), *(sizes[axis] for axis in spatial), -1
    return samples.transpose(order).reshape(shape), {axis: sizes[axis] for axis in batch}


def _apply_photometric(
    samples: np.ndarray, page: Any, has_alpha: bool, is_mislabelled: bool
) -> tuple[np.ndarray, int, dict[str, Any]]:
    """Return counts or RGB followed by any straight alpha, their peak, and the `Metadata` fields."""
    is_bilevel = samples.dtype == bool
    if is_bilevel:
        samples = samples * np.uint8(255)
    peak = get_dtype_peak(samples.dtype)
    if samples.dtype.kind == "u" and not is_bilevel:
        peak = 2**page.bitspersample - 1
    colour, alpha = np.split(samples, [samples.shape[-1] - has_alpha], axis=-1)
    if has_alpha and page.extrasamples[-1] == EXTRASAMPLE.ASSOCALPHA:
        straight = np.divide(colour, alpha / peak, out=np.zeros(colour.shape), where=alpha > 0)
        colour[...] = straight if peak == 1 else straight.round().clip(max=peak)

    # ImageJ also stores lookup tables for 16-bit and float images, without PHOTOMETRIC.PALETTE.
    lookup_table = None if page.colormap is None else convert_table_to_uint16(page.colormap)
    match PHOTOMETRIC.MINISBLACK if is_mislabelled else page.photometric:
        case PHOTOMETRIC.MINISBLACK:
            return samples, peak, {"lookup_table": lookup_table}
        case PHOTOMETRIC.MINISWHITE:
            colour[...] = invert_samples(colour, samples.dtype, peak)
            return samples, peak, {"lookup_table": lookup_table, "min_is_white": not is_bilevel}
        case PHOTOMETRIC.PALETTE if lookup_table is not None and not is_bilevel and not has_alpha:
            if is_lookup_table(lookup_table) or samples.shape[-1] > 1:
                return samples, peak, {"lookup_table": lookup_table}
            samples, peak = convert_table_to_uint8(lookup_table)[samples[..., 0]], 255
        case PHOTOMETRIC.RGB:
            pass
        case PHOTOMETRIC.YCBCR if page.compression == tifffile.COMPRESSION.JPEG:
            pass  # The JPEG decoder returns RGB.
        case PHOTOMETRIC.SEPARATED if colour.shape[-1] == 4:
            samples = np.concatenate([convert_cmyk_to_rgb(colour, page.iccprofile), alpha], axis=-1)
        case _:
            name = getattr(page.photometric, "name", page.photometric)
            raise ValueError(f"its colour space {name} is not supported")
    return samples, peak, {"starts_with_rgb": True}


def _read_metadata(file: Any, series_list: list[Any], is_volume: bool) -> tuple[Metadata, dict[str, Any]]:
    """Return the parsed descriptions and tags, and the `Picture` fields for spacing and timing."""
    page, entries = series_list[0].keyframe, file.imagej_metadata or (file.shaped_metadata or [{}])[0]
    header = Metadata(exif=exif.read_tiff_tags(page), **geotiff.read_tags(page))
    spacing_fields = imagej.read_spacing(entries, page)
    if series_list[0].kind == "ome":
        xml, dropped = ome.read_xml(file, len(series_list))
        dropped += ["ImageJ's settings"] * file.is_imagej  # Micro-Manager writes both.
        header = replace(header, dialect="ome", ome=xml)
        spacing_fields |= ome.read_spacing(xml or file.ome_metadata)
    elif file.imagej_metadata:
        settings, dropped = imagej.read_settings(entries, is_volume)
        header = replace(header, dialect="imagej", imagej=settings)
    else:
        is_parsed = (
            entries
            and set(entries) <= imagej.DERIVED_KEYS
            and not isinstance(entries.get("spacing"), list | dict)
        )
        dropped = ["the description"] if page.description and not is_parsed else []
    handled_tags = {*HANDLED_TAGS.split(), *geotiff.TAG_TYPES, geotiff.NO_DATA_TAG, *header.exif}
    if unhandled_tags := [tag.name for tag in page.tags if tag.name not in handled_tags]:
        dropped.append(f"TIFF tags ({', '.join(unhandled_tags)})")
    if series_list[0].is_pyramidal or any(series.keyframe.is_reduced for series in file.series[1:]):
        dropped.append("the reduced copies")
    return replace(header, dropped=tuple(dropped)), spacing_fields
