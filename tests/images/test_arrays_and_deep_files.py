""".npy images, 12-bit JPEG, HDR colour chunks and the preserved EXIF tags."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, PngImagePlugin

from stm import images

DATE, COPYRIGHT = "2024:05:06 07:08:09", "© Example Press"


def convert_file(source, target):
    picture = images.read(source)
    images.write(target, picture)
    return images.losses(target, picture)


@pytest.mark.parametrize(
    ("shape", "dtype", "expected_shape"),
    [
        ((6, 7), ">f8", (1, 1, 6, 7)),
        ((6, 7, 3), "uint8", (1, 3, 6, 7)),
        ((6, 7, 1), "int64", (1, 1, 6, 7)),
        ((3, 6, 7), "float32", (1, 3, 6, 7)),
        ((5, 6, 7), "uint16", (1, 1, 5, 6, 7)),
        ((1, 1, 6, 7), "float16", (1, 1, 6, 7)),
        ((2, 6, 7, 3), "int16", (2, 3, 6, 7)),
        ((2, 5, 6, 7), "uint8", (2, 1, 5, 6, 7)),
        ((2, 3, 5, 6, 7), "uint8", (2, 3, 5, 6, 7)),
    ],
)
def test_npy_round_trip_keeps_shape_and_values(tmp_path, shape, dtype, expected_shape):
    array = np.random.default_rng(0).integers(0, 200, shape).astype(dtype)
    np.save(tmp_path / "a.npy", np.asfortranarray(array))
    assert images.read(tmp_path / "a.npy").pixels.shape == expected_shape
    assert convert_file(tmp_path / "a.npy", tmp_path / "b.npy") == []
    actual = np.load(tmp_path / "b.npy")
    assert actual.dtype.name == array.dtype.name and np.array_equal(actual, array)


@pytest.mark.parametrize(("axes", "shape"), [("TZCYX", (2, 3, 2, 6, 7)), ("YXS", (6, 7, 3))])
def test_npy_has_axis_order_of_tiff(tmp_path, make_samples, axes, shape):
    samples = make_samples("uint8", *shape)
    tifffile.imwrite(tmp_path / "a.tif", samples, imagej=True, metadata={"axes": axes})
    convert_file(tmp_path / "a.tif", tmp_path / "b.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "b.npy"), samples, strict=True)


@pytest.mark.parametrize(
    ("array", "message"),
    [(np.array([[{}]]), "array of numbers"), (np.ones(5), "2 to 5 axes"), (np.ones((5, 5), "c8"), "real")],
)
def test_npy_without_image_is_rejected(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(ValueError, match=f"a.npy: .*{message}"):
        images.read(tmp_path / "a.npy")


@pytest.mark.parametrize("channel_shape", [(), (3,)])
def test_12_bit_jpeg_is_read_and_written(tmp_path, channel_shape):
    samples = np.linspace(0, 4095, 24 * 32).reshape(24, 32).astype("uint16")
    samples = np.ascontiguousarray(
        np.dstack([samples, samples // 2, samples[::-1]]) if channel_shape else samples
    )
    data = imagecodecs.jpeg8_encode(samples, 100, subsampling="444", bitspersample=12)
    exif = Image.Exif()
    exif[306] = DATE
    segment = b"\xff\xe1" + (len(exif.tobytes()) + 2).to_bytes(2) + exif.tobytes()
    (tmp_path / "a.jpg").write_bytes(data[:2] + segment + data[2:])
    assert images.read(tmp_path / "a.jpg").peak == 4095
    assert convert_file(tmp_path / "a.jpg", tmp_path / "b.jpg") == []
    written = (tmp_path / "b.jpg").read_bytes()
    np.testing.assert_allclose(imagecodecs.jpeg8_decode(written), samples, atol=6)
    assert DATE.encode() in written
    (tmp_path / "a.jpg").write_bytes(data[:-20])
    with pytest.raises(ValueError, match="truncated"):
        images.read(tmp_path / "a.jpg")


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_cicp_is_kept_in_png_and_reported_elsewhere(tmp_path, make_samples, dtype):
    chunks, bt2100_pq = PngImagePlugin.PngInfo(), bytes([9, 16, 0, 1])
    chunks.add(b"cICP", bt2100_pq)
    chunks.add(b"sRGB", b"\0")
    Image.fromarray(make_samples(dtype, 6, 7)).save(tmp_path / "a.png", pnginfo=chunks)
    assert convert_file(tmp_path / "a.png", tmp_path / "b.png") == []
    assert b"cICP" + bt2100_pq in (tmp_path / "b.png").read_bytes()
    [loss] = convert_file(tmp_path / "a.png", tmp_path / "b.tif")
    assert "cICP" in loss


def test_grey_profile_is_reported_for_webp(tmp_path):
    Image.new("L", (7, 6)).save(tmp_path / "a.png", icc_profile=bytes(16) + b"GRAY" + bytes(108))
    assert convert_file(tmp_path / "a.png", tmp_path / "b.webp") == ["the colour profile"]


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
def test_only_exif_date_and_copyright_are_kept(tmp_path, suffix):
    exif = Image.Exif()
    exif.update({274: 6, 306: DATE, 315: "secret artist", 33432: COPYRIGHT.encode()})
    exif[0x8769] = {36867: DATE, 42033: "secret serial number"}
    exif[0x8825] = {27: b"secret location"}
    Image.new("RGB", (7, 6)).save(tmp_path / "a.jpg", exif=exif.tobytes())
    target = tmp_path / f"b{suffix}"
    assert convert_file(tmp_path / "a.jpg", target) == ["EXIF other than the date and copyright"]
    assert b"secret" not in target.read_bytes()
    assert convert_file(target, tmp_path / "c.jpg") == []
    actual = Image.open(tmp_path / "c.jpg").getexif()
    assert (actual[306], actual.get_ifd(0x8769)[36867]) == (DATE, DATE)
    assert actual[33432].encode("latin-1").decode() == COPYRIGHT and 274 not in actual
    assert "EXIF's date and copyright" in convert_file(target, tmp_path / "c.bmp")
