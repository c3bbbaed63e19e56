"""PNG, JPEG, WebP and BMP through Pillow. PNG with a bit depth other than 8 uses libpng."""

import io
import struct
import threading
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from stm.images import deep_jpeg, exif, units
from stm.images.colour import (
    convert_cmyk_to_rgb,
    convert_table_to_uint8,
    convert_table_to_uint16,
    is_lookup_table,
)
from stm.images.metadata import Metadata
from stm.images.picture import Picture, check_sample_count
from stm.images.samples import (
    apply_orientation,
    build_picture,
    is_transposed,
    iter_image_blocks,
    split_channels,
)

PILLOW_FORMATS = ("PNG", "JPEG", "WEBP", "BMP")
JPEG_FORMATS = ("JPEG", "MPO")  # Pillow reports a JPEG with embedded extra images as MPO.
JPEG_QUALITY = 95  # About 40 dB on photographs.
PNG_DEPTH_OFFSET = 24  # Byte offset of the bit depth in IHDR.
PNG_HEADER_END = 33  # Bytes of the signature and IHDR.
PNG_SIGNATURE_BYTES, PNG_CHECKSUM_BYTES = 8, 4
PNG_COLOUR_CHUNKS = (b"gAMA", b"cHRM", b"sRGB", b"cICP", b"mDCV", b"cLLI")
MAX_PNG_DENSITY, MAX_JPEG_DENSITY = 2**31 - 1, 2**16 - 1  # Ranges of the pHYs and JFIF fields.
DROPPED_INFO_KEYS = {"xmp": "XMP", "comment": "the comment", "photoshop": "IPTC", "mp": "further images"}
_PIXEL_LIMIT_LOCK = threading.Lock()


def read_image(path: Path) -> Picture:
    """Read a file in one of `PILLOW_FORMATS`."""
    samples, metadata = _load_samples(path)  # Frees Pillow's buffer before the conversion to float.
    return build_picture(samples[None], has_alpha=samples.shape[-1] in (2, 4), **metadata)


def _open_image(source: Path | io.BytesIO) -> Any:
    """Parse the header without Pillow's pixel limit, which is below `MAX_PIXELS`."""
    from PIL import Image, UnidentifiedImageError

    with _PIXEL_LIMIT_LOCK:  # Pillow's limit is a global, with no per-call override.
        pillow_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            return Image.open(source, formats=PILLOW_FORMATS)
        except UnidentifiedImageError as error:
            raise ValueError(
                "it is not a PNG, TIFF, JPEG, WebP, BMP, PGM, PPM or .npy file, or its header is damaged"
            ) from error
        finally:
            Image.MAX_IMAGE_PIXELS = pillow_limit


def _load_samples(path: Path) -> tuple[np.ndarray, dict[str, Any]]:
    jpeg_data = _read_jpeg_data(path)
    jpeg_depth = deep_jpeg.get_bit_depth(jpeg_data)
    with _open_image(deep_jpeg.mask_bit_depth(jpeg_data) if jpeg_depth > 8 else path) as image:
        check_sample_count(*image.size, 3 if image.mode == "P" else len(image.getbands()))
        if getattr(image, "is_animated", False) and image.format not in JPEG_FORMATS:
            raise ValueError("it is an animation")
        if image.format == "PNG":
            with _open_image(path) as copy:
                copy.verify()  # Pillow's decoder skips the checksums of the pixel data.
        profile, lookup_table = image.info.get("icc_profile"), _get_lookup_table(image)
        if lookup_table is not None:
            samples = np.asarray(image)
        elif jpeg_depth > 8:
            if image.mode == "CMYK":
                raise ValueError(f"CMYK JPEG with {jpeg_depth} bits per sample is not supported")
            samples = deep_jpeg.decode_samples(jpeg_data)
        else:
            samples = _decode_png(path, image) if image.format == "PNG" else _decode_image(image)
        if image.mode == "CMYK":
            samples = convert_cmyk_to_rgb(samples, profile)
        orientation = image.getexif().get(exif.ORIENTATION, 1)
        exif_tags, has_other_exif = exif.read_pillow_tags(image.getexif())
        dropped_exif = "EXIF other than the date and copyright" if exif_tags else "EXIF"
        header = Metadata(
            source_layout=None if lookup_table is None else (samples.dtype, 1, {}),
            dropped=(*[dropped_exif] * has_other_exif, *_list_dropped_metadata(image)),
            is_jpeg=bool(jpeg_data),
            lookup_table=lookup_table,
            png_colour=_read_png_colour_chunks(path) if image.format == "PNG" else {},
            exif=exif_tags,
        )
        metadata = {"icc_profile": profile, "header": header, **_get_pixel_size(image, orientation)}
    metadata["peak"] = 2**jpeg_depth - 1 if jpeg_depth > 8 else None
    return apply_orientation(np.atleast_3d(samples), orientation), metadata


def _read_jpeg_data(path: Path) -> bytes:
    """Return the content of `path` if it is a JPEG file, and else no bytes."""
    with path.open("rb") as file:
        is_jpeg = file.read(len(deep_jpeg.SIGNATURE)) == deep_jpeg.SIGNATURE
    return path.read_bytes() if is_jpeg else b""


def _get_lookup_table(image: Any) -> np.ndarray | None:
    if image.mode != "P" or image.has_transparency_data:
        return None
    lookup_table = convert_table_to_uint16(np.reshape(image.getpalette(), (-1, 3)).T)
    return lookup_table if is_lookup_table(lookup_table) else None


def _decode_image(image: Any) -> np.ndarray:
    mode = {"1": "L", "P": "RGB"}.get(image.mode, image.mode)
    if image.has_transparency_data and mode in ("L", "RGB"):
        mode += "A"
    return np.asarray(image if mode == image.mode else image.convert(mode))


def _decode_png(path: Path, image: Any) -> np.ndarray:
    with path.open("rb") as file:
        depth = file.read(PNG_HEADER_END)[PNG_DEPTH_OFFSET]
    if depth == 8:
        return _decode_image(image)
    import imagecodecs

    return imagecodecs.png_decode(path.read_bytes())


def _get_pixel_size(image: Any, orientation: int) -> dict[str, Any]:
    x_dpi, y_dpi = map(float, image.info.get("dpi", (0, 0)))
    # Pillow defaults to 72 dpi for a JPEG whose EXIF has no resolution.
    has_resolution = image.info.get("jfif_unit") in (1, 2) or exif.RESOLUTION in image.getexif()
    if not (x_dpi > 0 and y_dpi > 0) or image.format in JPEG_FORMATS and not has_resolution:
        return {}
    sizes = 1 / y_dpi, 1 / x_dpi
    return {"voxel_size": sizes[::-1] if is_transposed(orientation) else sizes, "unit": "inch"}


def _read_png_colour_chunks(path: Path) -> dict[bytes, bytes]:
    """Return the colour space chunks of a verified PNG. Pillow does not expose the HDR ones."""
    chunks, name = {}, b""
    with path.open("rb") as file:
        file.seek(PNG_SIGNATURE_BYTES)
        while name != b"IDAT":
            length, name = struct.unpack(">I4s", file.read(struct.calcsize(">I4s")))
            end = file.tell() + length + PNG_CHECKSUM_BYTES
            if name in PNG_COLOUR_CHUNKS:
                chunks[name] = file.read(length)
            file.seek(end)
    return chunks


def _list_dropped_metadata(image: Any) -> tuple[str, ...]:
    """List the metadata that is not copied, which may identify a location or a person."""
    presence = {name: key in image.info for key, name in DROPPED_INFO_KEYS.items()}
    presence["PNG text"] = bool(getattr(image, "text", None))
    presence["the pixels' aspect ratio"] = len(set(image.info.get("aspect", ()))) > 1
    return tuple(name for name, is_present in presence.items() if is_present)


def _compute_density(picture: Picture, unit: str, max_density: int) -> tuple[int, int] | None:
    """Return integer pixels per `unit` along (x, y), or None if above `max_density` or off by over 1%."""
    sizes = [units.convert_length(size, picture.unit, unit) for size in reversed(picture.voxel_size or ())]
    densities = [1 / size for size in sizes if size]
    if len(densities) != 2 or any(n > max_density or abs(round(n) - n) > n / 100 for n in densities):
        return None
    return round(densities[0]), round(densities[1])


def compute_pixels_per_metre(picture: Picture) -> tuple[int, int] | None:
    return _compute_density(picture, "m", MAX_PNG_DENSITY)


def compute_pixels_per_inch(picture: Picture) -> tuple[int, int] | None:
    return _compute_density(picture, "in", MAX_JPEG_DENSITY)


def write_jpeg(path: Path, picture: Picture) -> None:
    options: dict[str, Any] = {
        "quality": JPEG_QUALITY,
        "subsampling": 0,
        "dpi": compute_pixels_per_inch(picture) or (0, 0),
        "icc_profile": picture.icc_profile,
        "exif": exif.encode_exif(picture.header.exif),
    }
    if picture.dtype == np.uint8:
        path.write_bytes(_encode_with_pillow(picture, format="JPEG", **options))
        return
    placeholder = Picture(picture.pixels[..., :1, :1], 255, np.dtype(np.uint8))
    metadata_source = bytes(_encode_with_pillow(placeholder, format="JPEG", **options))
    path.write_bytes(deep_jpeg.encode_samples(_convert_to_samples(picture), JPEG_QUALITY, metadata_source))


def write_bmp(path: Path, picture: Picture) -> None:
    dpi = [n * units.METRES_PER_UNIT["in"] for n in compute_pixels_per_metre(picture) or (0, 0)]
    path.write_bytes(_encode_with_pillow(picture, picture.header.lookup_table, format="BMP", dpi=dpi))


def write_webp(path: Path, picture: Picture) -> None:
    """Write lossless WebP. It has no greyscale mode, so grey is expanded to RGB."""
    colour = replace(picture, pixels=picture.pixels.expand(-1, 3, -1, -1))
    options: dict[str, Any] = {
        "icc_profile": colour.icc_profile,
        "exif": exif.encode_exif(picture.header.exif),
    }
    path.write_bytes(_encode_with_pillow(colour, format="WEBP", lossless=True, exact=True, **options))


def write_png(path: Path, picture: Picture) -> None:
    """Write an 8-bit or 16-bit PNG, with the metadata chunks inserted after IHDR."""
    if picture.dtype == np.uint8:
        data = _encode_with_pillow(picture, picture.header.lookup_table, format="PNG")
    else:  # Pillow has no 16-bit colour.
        import imagecodecs

        data = memoryview(imagecodecs.png_encode(_convert_to_samples(picture)))
    chunks = dict(picture.header.png_colour)
    if picture.header.exif:
        chunks[b"eXIf"] = exif.encode_exif(picture.header.exif).removeprefix(b"Exif\0\0")
    if picture.icc_profile:
        chunks[b"iCCP"] = b"ICC profile\0\0" + zlib.compress(picture.icc_profile)
        chunks.pop(b"sRGB", None)  # PNG allows only one of the two.
    if densities := compute_pixels_per_metre(picture):
        chunks[b"pHYs"] = struct.pack(">IIB", *densities, 1)
    with path.open("wb") as file:
        file.write(data[:PNG_HEADER_END])
        for name, body in chunks.items():
            file.write(struct.pack(f">I4s{len(body)}sI", len(body), name, body, zlib.crc32(name + body)))
        file.write(data[PNG_HEADER_END:])


def _encode_with_pillow(
    picture: Picture, lookup_table: np.ndarray | None = None, **options: Any
) -> memoryview:
    """Encode 8-bit samples in memory, because Pillow ignores a full disk when it writes to a file."""
    from PIL import Image

    mode = ("L", "LA", "RGB", "RGBA")[len(split_channels(picture)) - 1]
    image, buffer = Image.new(mode, (picture.pixels.shape[3], picture.pixels.shape[2])), io.BytesIO()
    for top, block in iter_image_blocks(picture, 255):
        image.paste(Image.fromarray(block[..., 0] if mode == "L" else block), (0, top))
    if lookup_table is not None:
        image.putpalette(convert_table_to_uint8(lookup_table).tobytes())
    image.save(buffer, **options)
    return memoryview(buffer.getvalue())


def _convert_to_samples(picture: Picture) -> np.ndarray:
    samples = np.empty((*picture.pixels.shape[2:], len(split_channels(picture))), picture.dtype)
    for top, block in iter_image_blocks(picture, picture.white):
        samples[top : top + len(block)] = block
    return samples
