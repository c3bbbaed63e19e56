"""Sample values and their metadata are preserved, or reported as dropped."""

import struct
from dataclasses import replace

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, PngImagePlugin

from stm import images

RAMP = np.arange(256)
FIRE_LOOKUP_TABLE = np.stack([2 * RAMP, 2 * RAMP - 128, 4 * RAMP - 765]).clip(0, 255).astype(np.uint8)


def convert_file(source, target, zoom=1):
    picture = images.read(source)
    picture = picture.with_pixels(picture.pixels.repeat_interleave(zoom, 2).repeat_interleave(zoom, 3))
    images.write(target, picture)
    return images.losses(target, picture)


@pytest.mark.parametrize("bits", [4, 10, 12, 14])
def test_packed_samples_keep_values_and_bit_depth(tiff_path, make_samples, rewrite_tiff, bits):
    samples = make_samples("uint16" if bits > 8 else "uint8", 5, 6, 7) & 2**bits - 1
    tifffile.imwrite(tiff_path, samples, bitspersample=bits)
    plain, ome = rewrite_tiff(tiff_path), rewrite_tiff(tiff_path, name="copy.ome.tif")
    assert (plain.pages[0].bitspersample, plain.losses) == (bits, [])
    assert ome.losses == [f"white at {2**bits - 1} (the counts stay)"]
    np.testing.assert_array_equal([plain.asarray(), ome.asarray()], [samples] * 2)


@pytest.mark.parametrize(("peak", "name"), [(4095, "a.png"), (4095, "a.tif"), (1000, "a.tif")])
def test_pgm_values_are_not_rescaled(tmp_path, peak, name):
    (tmp_path / "a.pgm").write_text(f"P2 2 1 {peak} 478 {peak}")
    convert_file(tmp_path / "a.pgm", tmp_path / name)
    assert np.asarray(Image.open(tmp_path / name)).tolist() == [[478, peak]]


def test_changed_dtype_uses_full_range(tiff_path):
    for picture in images.Picture(torch.ones(1, 1, 1, 1)), images.Picture(torch.ones(1, 1, 1, 1), 255):
        images.write(tiff_path, replace(picture, dtype=np.dtype("uint16")))
        assert tifffile.imread(tiff_path).item() == 65535


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16", "float32"])
def test_min_is_white_keeps_its_counts(tiff_path, make_samples, rewrite_tiff, dtype):
    samples = make_samples(dtype, 6, 7) * (np.float32(1e-9) if dtype == "float32" else 1)
    tifffile.imwrite(tiff_path, samples, photometric="miniswhite")
    picture = images.read(tiff_path)
    np.testing.assert_allclose(images.Scene(picture).pixels[0, 0] * picture.peak, samples, atol=0.01)
    file = rewrite_tiff(tiff_path)
    assert file.pages[0].photometric == tifffile.PHOTOMETRIC.MINISWHITE
    np.testing.assert_array_equal(file.asarray(), samples)


@pytest.mark.parametrize(("dtype", "imagej"), [("uint8", True), ("uint8", False), ("uint16", True)])
def test_lookup_table_and_indices_are_preserved(tiff_path, make_samples, rewrite_tiff, dtype, imagej):
    samples, table = make_samples(dtype, 2, 5, 6, 7), FIRE_LOOKUP_TABLE.astype(np.uint16) * 256
    tifffile.imwrite(tiff_path, samples, imagej=imagej, colormap=table, metadata={"axes": "TZYX"})
    assert images.read(tiff_path).pixels.shape == (2, 1, 5, 6, 7)
    file = rewrite_tiff(tiff_path)
    np.testing.assert_array_equal(file.pages[0].colormap, table)
    np.testing.assert_array_equal(file.asarray(), samples)


@pytest.mark.parametrize("suffix", [".png", ".bmp", ".tif"])
def test_ramp_is_lookup_table_and_quantised_palette_is_rgb(tmp_path, make_samples, suffix):
    source, target = tmp_path / f"a{suffix}", tmp_path / f"b{suffix}"
    image = Image.fromarray(make_samples("uint8", 6, 7))
    image.putpalette(FIRE_LOOKUP_TABLE.T.tobytes())
    image.save(source)
    assert (
        convert_file(source, target) == []
        and convert_file(source, tmp_path / "b.pgm")[0] == "the lookup table"
    )
    with Image.open(target) as copy:
        assert (copy.tobytes(), copy.getpalette()) == (image.tobytes(), image.getpalette())
    photo = Image.fromarray((255 * images.sample()[0, :, ::8, ::8]).byte().permute(1, 2, 0).numpy())
    for colours in 16, 256:
        photo.quantize(colours).save(source)
        assert images.read(source).is_rgb


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_png_keeps_gamma_and_primaries(tmp_path, make_samples, dtype):
    chunks, primaries = PngImagePlugin.PngInfo(), (31270, 32900, 64000, 33000, 21000, 71000, 15000, 6000)
    chunks.add(b"gAMA", struct.pack(">I", 55556))
    chunks.add(b"cHRM", struct.pack(">8I", *primaries))
    Image.fromarray(make_samples(dtype, 6, 7)).save(tmp_path / "a.png", pnginfo=chunks)
    assert convert_file(tmp_path / "a.png", tmp_path / "b.png") == []
    with Image.open(tmp_path / "b.png") as copy:
        assert (copy.info["gamma"], copy.info["chromaticity"]) == (0.55556, tuple(n / 1e5 for n in primaries))
    assert convert_file(tmp_path / "a.png", tmp_path / "b.tif") == ["PNG gamma and primaries"]


@pytest.mark.parametrize("source", ["a.png", "a.jpg", "a.bmp", "a.tif"])
@pytest.mark.parametrize("target", ["b.png", "b.jpg", "b.bmp", "b.tif"])
def test_dpi_scales_with_image_size(tmp_path, source, target):
    Image.new("L", (7, 6)).save(tmp_path / source, dpi=(300, 150))
    assert convert_file(tmp_path / source, tmp_path / target, zoom=2) == []
    with Image.open(tmp_path / target) as copy:
        assert tuple(map(float, copy.info["dpi"])) == pytest.approx((600, 300), abs=0.05)


def test_unrepresentable_pixel_size_is_reported(tmp_path, tiff_path):
    tifffile.imwrite(
        tiff_path, np.zeros((6, 7), "uint8"), imagej=True, resolution=(10, 10), metadata={"unit": "um"}
    )
    assert convert_file(tiff_path, tmp_path / "b.jpg") == ["the pixel size"]
    assert "dpi" not in Image.open(tmp_path / "b.jpg").info
    assert convert_file(tiff_path, tmp_path / "b.png") == []
    assert Image.open(tmp_path / "b.png").info["dpi"] == pytest.approx((254000, 254000))


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
def test_exif_is_reported_and_never_copied(tmp_path, suffix):
    exif = Image.Exif()
    exif.get_ifd(0x8825)[27] = b"secret location"
    Image.new("RGB", (7, 6)).save(tmp_path / f"a{suffix}", exif=exif.tobytes())
    assert b"secret" in (tmp_path / f"a{suffix}").read_bytes()
    assert convert_file(tmp_path / f"a{suffix}", tmp_path / f"b{suffix}") == ["EXIF"]
    assert b"secret" not in (tmp_path / f"b{suffix}").read_bytes()
    assert images.read(tmp_path / f"b{suffix}").voxel_size is None


def test_unhandled_tiff_tags_are_reported(tiff_path, rewrite_tiff):
    options = {"description": "notes", "metadata": None, "extratags": [(315, "s", 0, "Doe")]}
    tifffile.imwrite(tiff_path, np.zeros((6, 7), "uint8"), **options)
    assert rewrite_tiff(tiff_path).losses == ["the description", "TIFF tags (Artist)"]


def test_channels_with_a_palette_are_all_kept(tiff_path, make_samples, rewrite_tiff):
    samples = make_samples("uint8", 2, 6, 7)
    tifffile.imwrite(
        tiff_path, samples, imagej=True, colormap=make_samples("uint16", 3, 256), metadata={"axes": "CYX"}
    )
    np.testing.assert_array_equal(rewrite_tiff(tiff_path).asarray(), samples)


def test_custom_description_is_reported(tiff_path, rewrite_tiff):
    tifffile.imwrite(tiff_path, np.zeros((5, 6, 7), "uint8"), metadata={"spacing": [3, 1, 1]})
    assert rewrite_tiff(tiff_path).losses == ["the description"]


def test_gdal_mask_is_read_as_alpha(tiff_path, make_samples, assert_round_trip):
    samples, valid = make_samples("uint8", 6, 7, 3), make_samples("uint8", 6, 7) > 99
    tifffile.imwrite(tiff_path, samples, metadata=None)
    tifffile.imwrite(tiff_path, valid, metadata=None, append=True, subfiletype=4)
    assert_round_trip(tiff_path, np.dstack([samples, np.uint8(255) * valid]))


def compute_world_coordinates(page, column, row):
    """Return the world coordinates of a pixel's centre, by the formulas of the GeoTIFF standard."""
    tags = page.geotiff_tags
    i, j = np.array([column, row]) + (0.5 if tags["GTRasterTypeGeoKey"] == 1 else 0)
    if "ModelTransformation" in tags:
        return (np.array(tags["ModelTransformation"]) @ [i, j, 0, 1])[:2]
    (i0, j0, _, x, y, _), (x_scale, y_scale, _) = tags["ModelTiepoint"], tags["ModelPixelScale"]
    return x + (i - i0) * x_scale, y - (j - j0) * y_scale


@pytest.mark.parametrize("raster_type", [1, 2])
@pytest.mark.parametrize("centred", [True, False])
@pytest.mark.parametrize(
    "georeferencing_tags",
    [
        [(33550, "d", 3, (30, 20, 0)), (33922, "d", 6, (1, 2, 0, 5e5, 4e6, 0))],
        [(34264, "d", 16, (30, 4, 0, 5e5, 3, -20, 0, 4e6, *[0] * 7, 1))],
    ],
)
def test_resampling_preserves_geotiff_world_coordinates(
    tiff_path, make_samples, rewrite_tiff, raster_type, centred, georeferencing_tags
):
    keys = (1, 1, 0, 3, 1025, 0, 1, raster_type, 1026, 34737, 4, 0, 3072, 0, 1, 32633)
    items = '<Item name="STATISTICS_MEAN" sample="0">9</Item><Item name="SCALE" sample="0">2</Item>'
    tags = [*georeferencing_tags, (34735, "H", 16, keys), (34737, "s", 0, "UTM|")]
    tags.append((42112, "s", 0, f"<GDALMetadata>{items}</GDALMetadata>"))
    options = {"photometric": "minisblack", "planarconfig": "separate", "metadata": None}
    tifffile.imwrite(tiff_path, make_samples("uint16", 5, 6, 7), extratags=tags, **options)
    file = rewrite_tiff(tiff_path, zoom=3, centred=centred)
    [page] = file.pages
    with tifffile.TiffFile(tiff_path) as original:
        for column, row in (0, 0), (6, 1), (2, 5):
            actual = compute_world_coordinates(page, 3 * column + centred, 3 * row + centred)
            np.testing.assert_allclose(
                actual, compute_world_coordinates(original.pages[0], column, row), rtol=0, atol=1e-6
            )
    assert (page.shape, page.tags[34735].value, page.tags[34737].value) == ((5, 18, 21), keys, "UTM|")
    assert "SCALE" in page.tags[42112].value and "STATISTICS" not in page.tags[42112].value
    assert file.losses == []
