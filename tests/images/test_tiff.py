import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from stm import images


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "i1", "i2", "i4", "f2", "f4", "f8"])
@pytest.mark.parametrize("options", [{"byteorder": ">"}, {"compression": "lzw"}, {"compression": "zlib"}])
@pytest.mark.parametrize("shape", [(5, 7), (5, 7, 3)])
def test_every_dtype_round_trips_exactly(tiff_path, make_samples, assert_round_trip, dtype, options, shape):
    samples = make_samples(dtype, *shape)
    tifffile.imwrite(tiff_path, samples, photometric="rgb" if len(shape) == 3 else None, **options)
    picture = assert_round_trip(tiff_path, samples)
    assert picture.pixels.dtype == (torch.float64 if dtype in ("u4", "i4", "f8") else torch.float32)
    assert picture.voxel_size is None


def test_64_bit_white_does_not_wrap(tiff_path):
    images.write(tiff_path, images.Picture(torch.ones(1, 1, 2, 2), 2**63 - 1, np.dtype("int64")))
    assert tifffile.imread(tiff_path).min() > 2**62


def test_planar_colour(tiff_path, make_samples, assert_round_trip):
    samples = make_samples("uint16", 3, 5, 7)
    tifffile.imwrite(tiff_path, samples, photometric="rgb", planarconfig="separate")
    assert_round_trip(tiff_path, samples.transpose(1, 2, 0))


def test_jpeg_compression(tiff_path, assert_round_trip):
    samples = np.full((16, 16, 3), (200, 20, 90), np.uint8)
    tifffile.imwrite(tiff_path, samples, compression="jpeg")
    assert_round_trip(tiff_path, samples, tolerance=2)


def test_min_is_white(tiff_path, make_samples, assert_round_trip):
    samples = make_samples("uint16", 5, 7)
    tifffile.imwrite(tiff_path, samples, photometric="miniswhite")
    assert_round_trip(tiff_path, 65535 - samples)
    tifffile.imwrite(tiff_path, samples > 30000, photometric="miniswhite")
    assert_round_trip(tiff_path, np.where(samples > 30000, 0, 255).astype(np.uint8))


def test_palette(tiff_path, make_samples, assert_round_trip):
    image = Image.fromarray(make_samples("uint8", 5, 7, 3)).quantize(9)
    image.save(tiff_path)
    assert_round_trip(tiff_path, np.asarray(image.convert("RGB")))


def test_premultiplied_alpha_is_undone(tiff_path, assert_round_trip):
    tifffile.imwrite(tiff_path, np.full((5, 7, 4), (10, 20, 30, 51), np.uint8), extrasamples=["assocalpha"])
    assert assert_round_trip(tiff_path, np.full((5, 7, 4), (50, 100, 150, 51), np.uint8)).channels == 3


@pytest.mark.parametrize("style", ["shaped", "imagej", "ome", "appended", "pillow"])
def test_three_slices_are_a_volume(tiff_path, make_samples, assert_round_trip, style):
    stack = make_samples("uint16", 3, 5, 7)
    if style == "appended":
        for page in stack:
            tifffile.imwrite(tiff_path, page, append=True)
    elif style == "pillow":
        first, *others = map(Image.fromarray, stack)
        first.save(tiff_path, save_all=True, append_images=others)
    else:
        options = {} if style == "shaped" else {style: True, "metadata": {"axes": "ZYX"}}
        tifffile.imwrite(tiff_path, stack, photometric="minisblack", **options)
    assert_round_trip(tiff_path, stack[..., None])


def test_imagej_channels(tiff_path, make_samples, assert_round_trip):
    stack = make_samples("uint16", 4, 2, 5, 7)
    tifffile.imwrite(tiff_path, stack, imagej=True, metadata={"axes": "ZCYX"})
    assert assert_round_trip(tiff_path, stack.transpose(0, 2, 3, 1)).alpha is None


def test_thumbnail_is_skipped_and_mismatched_page_raises(tiff_path, make_samples, assert_round_trip):
    samples = make_samples("uint8", 10, 14)
    tifffile.imwrite(tiff_path, samples)
    tifffile.imwrite(tiff_path, samples[:5, :5], append=True, subfiletype=1)
    assert_round_trip(tiff_path, samples)
    tifffile.imwrite(tiff_path, samples[:6], append=True)
    with pytest.raises(ValueError, match="pages differ"):
        images.read(tiff_path)


def test_two_unlabelled_axes_are_rejected(tiff_path, make_samples):
    tifffile.imwrite(tiff_path, make_samples("uint8", 2, 2, 5, 7), photometric="minisblack")
    with pytest.raises(ValueError, match="QQYX .* do not specify which is depth"):
        images.read(tiff_path)


@pytest.mark.parametrize("dialect", ["imagej", "ome"])
def test_voxel_size_is_divided_by_scale(tiff_path, make_samples, dialect):
    metadata = {
        "spacing": 3,
        "unit": r"\u00B5m",
        "PhysicalSizeZ": 3,
        "PhysicalSizeY": 0.5,
        "PhysicalSizeX": 0.25,
    }
    options = {dialect: True, "resolution": (4, 2), "metadata": {"axes": "ZYX", **metadata}}
    tifffile.imwrite(tiff_path, make_samples("uint16", 2, 5, 7), **options)
    picture = images.read(tiff_path)
    assert (picture.voxel_size, picture.unit) == ((3, 0.5, 0.25), "µm")
    images.write(tiff_path, picture.with_pixels(torch.rand(1, 1, 4, 10, 14)))
    with tifffile.TiffFile(tiff_path) as file:
        if dialect == "imagej":
            assert (file.imagej_metadata["spacing"], file.pages[0].resolution) == (1.5, (8, 4))
        else:
            pixels = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
            assert [pixels[f"PhysicalSize{axis}"] for axis in "ZYX"] == [1.5, 0.25, 0.125]
    assert images.read(tiff_path).unit == "µm"


def test_orientation_transposes_dpi(tiff_path, make_samples, assert_round_trip):
    samples = make_samples("uint8", 5, 7, 3)
    tifffile.imwrite(tiff_path, samples, resolution=(100, 200), extratags=[(274, "H", 1, 6)])
    picture = assert_round_trip(tiff_path, np.rot90(samples, -1))
    assert (picture.voxel_size, picture.unit) == (pytest.approx((1 / 100, 1 / 200)), "inch")


def test_oversized_image_is_rejected_before_decoding(tiff_path):
    tifffile.imwrite(tiff_path, np.zeros((5, 7), np.uint8), metadata=None)
    with tifffile.TiffFile(tiff_path, mode="r+") as file:
        for tag in "ImageWidth", "ImageLength", "RowsPerStrip":
            file.pages[0].tags[tag].overwrite(40000)
    with pytest.raises(ValueError, match="exceed the limit"):
        images.read(tiff_path)


@pytest.mark.parametrize("style", ["imagej", "compressed", "appended"])
def test_truncated_stack_raises(tiff_path, make_samples, caplog, style):
    stack = make_samples("uint16", 5, 12, 12)
    if style == "appended":
        for page in stack:
            tifffile.imwrite(tiff_path, page, append=True, metadata=None)
    else:
        tifffile.imwrite(
            tiff_path, stack, **{"imagej": True} if style == "imagej" else {"compression": "lzw"}
        )
    data = tiff_path.read_bytes()
    for length in [*range(0, len(data) - 50, 13), *[len(data) - 1] * (style == "compressed")]:
        tiff_path.write_bytes(data[:length])
        with pytest.raises(ValueError, match="a.tif"):
            images.read(tiff_path)
    assert not caplog.records


def test_single_ifd_stack_is_read_completely_or_rejected(tmp_path):
    tiff_path, slices = tmp_path / "stack.tif", np.arange(5 * 32 * 32, dtype=np.uint16).reshape(5, 32, 32)
    tifffile.imwrite(tiff_path, slices, imagej=True, truncate=True, metadata={"axes": "ZYX"})
    assert images.read(tiff_path).pixels.shape == (1, 1, 5, 32, 32)
    tiff_path.write_bytes(tiff_path.read_bytes()[:-3000])
    with pytest.raises(ValueError, match="truncated"):
        images.read(tiff_path)


@pytest.mark.parametrize("imagej", [False, True])
@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
@pytest.mark.parametrize("count", [1, 3])
def test_stale_stack_description_is_ignored(tiff_path, make_samples, imagej, compression, count):
    stack = make_samples("uint8", 5, 12, 12)
    tifffile.imwrite(tiff_path, stack, imagej=imagej)
    with Image.open(tiff_path) as original:
        options = {"description": original.tag_v2[270], "compression": compression}
    first, *others = map(Image.fromarray, stack[:count])
    first.save(tiff_path, save_all=True, append_images=others, **options)
    np.testing.assert_array_equal(
        (images.read(tiff_path).pixels * 255).round().squeeze(), stack[:count].squeeze()
    )
