import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from stm import images


def build_png(width, height, depth, colour_type, rows, interlace=0, **chunks):
    """Assemble a PNG from the specification, with no imaging library."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, interlace)
    pixels = zlib.compress(b"".join(b"\0" + row for row in rows))
    data = b"\x89PNG\r\n\x1a\n"
    for name, body in {"IHDR": header, **chunks, "IDAT": pixels, "IEND": b""}.items():
        tagged = name.encode() + body
        data += struct.pack(">I", len(body)) + tagged + struct.pack(">I", zlib.crc32(tagged))
    return data


def encode_rows(samples):
    return [row.astype(samples.dtype.newbyteorder(">")).tobytes() for row in samples]


@pytest.mark.parametrize("depth", [8, 16])
@pytest.mark.parametrize(("channels", "colour_type"), [(1, 0), (2, 4), (3, 2), (4, 6)])
def test_png_keeps_depth_alpha_and_compatible_profile(
    tmp_path, make_samples, assert_round_trip, srgb_profile, depth, channels, colour_type
):
    samples, path = make_samples(f"uint{depth}", 5, 7, channels), tmp_path / "a.png"
    path.write_bytes(
        build_png(7, 5, depth, colour_type, encode_rows(samples), iCCP=b"a\0\0" + zlib.compress(srgb_profile))
    )
    picture = assert_round_trip(path, samples)
    assert (picture.channels, picture.peak) == (1 if channels < 3 else 3, 2**depth - 1)
    assert picture.icc_profile == (srgb_profile if channels >= 3 else None)


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "chunks", "expected"),
    [
        (1, 0, b"\x40", {}, [[0], [255]]),
        (4, 0, b"\x12", {"tRNS": b"\0\2"}, [[17, 255], [34, 0]]),
        (8, 0, b"\1\2", {"tRNS": b"\0\2"}, [[1, 255], [2, 0]]),
        (16, 0, b"\0\1\0\2", {"tRNS": b"\0\2"}, [[1, 65535], [2, 0]]),
        (8, 2, b"\1\2\3\4\5\6", {"tRNS": b"\0\1\0\2\0\3"}, [[1, 2, 3, 0], [4, 5, 6, 255]]),
        (2, 3, b"\x40", {"PLTE": b"\1\2\3\4\5\6"}, [[4, 5, 6], [1, 2, 3]]),
        (8, 3, b"\1\0", {"PLTE": b"\1\2\3\4\5\6", "tRNS": b"\7"}, [[4, 5, 6, 255], [1, 2, 3, 7]]),
    ],
)
def test_palettes_and_transparent_colours(
    tmp_path, assert_round_trip, depth, colour_type, row, chunks, expected
):
    (tmp_path / "a.png").write_bytes(build_png(2, 1, depth, colour_type, [row], **chunks))
    assert_round_trip(tmp_path / "a.png", np.array([expected], f"uint{max(depth, 8)}"))


def test_interlaced_16_bit_png_reads_silently(tmp_path, assert_round_trip, caplog):
    (tmp_path / "a.png").write_bytes(build_png(2, 2, 16, 0, [b"\0\1", b"\0\2", b"\0\3\0\4"], interlace=1))
    assert_round_trip(tmp_path / "a.png", np.array([[1, 2], [3, 4]], np.uint16))
    assert not caplog.records


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".webp", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_once(tmp_path, make_samples, assert_round_trip, suffix, orientation):
    image = Image.fromarray(make_samples("uint8", 1, 2, 3).repeat(16, 0).repeat(16, 1))
    image.paste((9, 9, 9), (0, 0, 8, 8))
    image.getexif()[274] = orientation
    path = tmp_path / f"a{suffix}"
    image.save(path, exif=image.getexif(), lossless=True, subsampling=0)
    assert_round_trip(path, np.asarray(ImageOps.exif_transpose(image)), tolerance=4 * (suffix == ".jpg"))


@pytest.mark.parametrize("suffix", [".jpg", ".tif"])
def test_cmyk_becomes_rgb(tmp_path, assert_round_trip, suffix):
    Image.new("CMYK", (8, 8), (255, 0, 105, 51)).save(tmp_path / f"a{suffix}")
    assert_round_trip(tmp_path / f"a{suffix}", np.full((8, 8, 3), (0, 204, 120), np.uint8), tolerance=2)


@pytest.mark.parametrize("suffix", [".jpg", ".tif"])
def test_cmyk_profile_is_applied_and_dropped(tmp_path, assert_round_trip, suffix):
    # A profile that maps full CMYK coverage to black, and other corners to L* = 50 (sRGB 119).
    identity = struct.pack(">9i", *(65536 * np.eye(3, dtype=int).ravel()))
    ramp = bytes(range(256))
    table = b"mft1\0\0\0\0\4\3\2\0" + identity + 4 * ramp + b"\x80" * 45 + b"\0\x80\x80" + 3 * ramp
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 0x02100000, b"prtrCMYKLab ", b"acsp")
    profile = header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    Image.new("CMYK", (8, 8), (255, 0, 105, 51)).save(tmp_path / f"a{suffix}", icc_profile=profile)
    assert (
        assert_round_trip(tmp_path / f"a{suffix}", np.full((8, 8, 3), 119, np.uint8), 2).icc_profile is None
    )


@pytest.mark.parametrize("suffix", [".jpg", ".webp", ".tif"])
def test_rgb_profile_is_preserved(tmp_path, assert_round_trip, srgb_profile, suffix):
    Image.new("RGB", (8, 8)).save(tmp_path / f"a{suffix}", icc_profile=srgb_profile)
    assert (
        assert_round_trip(tmp_path / f"a{suffix}", np.zeros((8, 8, 3), np.uint8)).icc_profile == srgb_profile
    )


@pytest.mark.parametrize(("name", "channels"), [("a.bmp", 3), ("a.webp", 4), ("a.ppm", 3)])
def test_bmp_webp_and_ppm_round_trip(tmp_path, make_samples, assert_round_trip, name, channels):
    samples = make_samples("uint8", 16, 24, channels)
    Image.fromarray(samples).save(tmp_path / name, lossless=True, exact=True)
    assert_round_trip(tmp_path / name, samples)


@pytest.mark.parametrize(("peak", "dtype"), [(255, "uint8"), (4095, "uint16"), (65535, "uint16")])
@pytest.mark.parametrize(("magic_number", "channels"), [(2, 1), (3, 3), (5, 1), (6, 3)])
def test_netpbm_preserves_sample_values(
    tmp_path, make_samples, assert_round_trip, peak, dtype, magic_number, channels
):
    samples = make_samples(dtype, 5, 7, channels) & peak
    body = (
        b"".join(encode_rows(samples)) if magic_number > 3 else " ".join(map(str, samples.ravel())).encode()
    )
    (tmp_path / "a.pnm").write_bytes(f"P{magic_number}\n# 1 2 3\n7 5\n{peak}\n".encode() + body)
    assert assert_round_trip(tmp_path / "a.pnm", samples).peak == peak


def test_oversized_image_is_rejected_before_decoding(tmp_path):
    for data in (
        build_png(40000, 40000, 8, 0, []),
        build_png(20000, 20000, 16, 2, []),
        b"P5 40000 40000 255\n",
    ):
        (tmp_path / "a.png").write_bytes(data)
        with pytest.raises(ValueError, match="a.png.*exceed the limit"):
            images.read(tmp_path / "a.png")


def test_animation_is_rejected(tmp_path):
    Image.new("L", (4, 4)).save(tmp_path / "a.png", save_all=True, append_images=[Image.new("L", (4, 4), 9)])
    with pytest.raises(ValueError, match="animation"):
        images.read(tmp_path / "a.png")


def test_8_bit_png_imports_one_decoder():
    code = "import sys, stm.images; stm.images.sample(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "PIL.PngImagePlugin" in modules
    assert not {"tifffile", "imagecodecs", "PIL.JpegImagePlugin"} & set(modules)


def test_pillow_pixel_limit_is_bypassed_and_restored(tmp_path, monkeypatch):
    Image.new("L", (8, 8)).save(tmp_path / "a.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert images.read(tmp_path / "a.png").pixels.shape == (1, 1, 8, 8)
    assert Image.MAX_IMAGE_PIXELS == 10


def test_multi_picture_jpeg_reads_first_image(tmp_path):
    first, second = Image.new("L", (8, 8), 255), Image.new("L", (8, 8))
    first.save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[second])
    picture = images.read(tmp_path / "a.jpg")
    assert picture.pixels.min() == 1 and "further images" in images.losses("b.jpg", picture)


def test_unsupported_pillow_format_is_rejected(tmp_path):
    Image.new("L", (8, 8)).save(tmp_path / "a.png", "GIF")
    with pytest.raises(ValueError, match="not a PNG"):
        images.read(tmp_path / "a.png")
