import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from stm import images
from stm.images import Picture

GREY, UINT8 = torch.zeros(1, 1, 4, 4), np.dtype("uint8")


@settings(max_examples=100)
@given(
    size=st.lists(st.integers(1, 4), min_size=2, max_size=3).filter(lambda size: size[:-2] != [1]),
    channels=st.integers(1, 5),
    has_alpha=st.booleans(),
    calibrated=st.booleans(),
)
def test_tiff_round_trips_any_picture(tmp_path_factory, size, channels, has_alpha, calibrated):
    path = tmp_path_factory.getbasetemp() / "any.tif"
    alpha = torch.rand(1, 1, *size) if has_alpha else None
    voxel_size = (3, 0.5, 0.25)[-len(size) :] if calibrated else None
    picture = Picture(torch.randn(1, channels, *size), alpha=alpha, voxel_size=voxel_size)
    images.write(path, picture)
    copy = images.read(path)
    torch.testing.assert_close((copy.pixels, copy.alpha), (picture.pixels, alpha), rtol=0, atol=0)
    assert copy.voxel_size == voxel_size


def test_integers_are_rounded_and_clipped_and_floats_are_not(tmp_path):
    pixels = torch.tensor([[[[-0.5, 0.4 / 255, 0.6 / 255, 1.5]]]], requires_grad=True)
    images.write(tmp_path / "a.PNG", pixels)
    images.write(tmp_path / "a.tif", pixels)
    with Image.open(tmp_path / "a.PNG") as image:
        assert np.asarray(image).tolist() == [[0, 0, 1, 255]]
    assert tifffile.imread(tmp_path / "a.tif").tolist() == pixels[0, 0].tolist()


def test_jpeg_psnr_exceeds_40_db(tmp_path):
    images.write(tmp_path / "a.jpg", images.sample())
    assert (images.read(tmp_path / "a.jpg").pixels - images.sample()).square().mean() < 1e-4  # 40 dB


@pytest.mark.parametrize(
    ("name", "picture", "message"),
    [
        ("a.jpg", Picture(GREY, 65535, np.dtype("uint16")), "uint16 samples; use .png"),
        ("a.jpg", Picture(GREY, 255, UINT8, alpha=GREY), "alpha"),
        ("a.png", Picture(GREY), "float32 samples; use .tif"),
        ("a.png", GREY[None], "volume"),
        ("a.png", torch.zeros(1, 2, 4, 4), "2 channels"),
        ("a.webp", torch.zeros(1, 3, 1, 20000), "side"),
        ("a.xyz", GREY, "extension"),
    ],
)
def test_format_that_would_lose_data_is_rejected(tmp_path, name, picture, message):
    for function in images.check_format, images.write:
        with pytest.raises(ValueError, match=f"{name}: .*{message}"):
            function(tmp_path / name, picture)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        (GREY / 0, "NaN"),
        (GREY.byte(), "float tensor"),
        (GREY[0], "shape"),
        (GREY.repeat(2, 1, 1, 1), "shape"),
    ],
)
def test_invalid_pixels_leave_existing_file_unchanged(tmp_path, pixels, message):
    (tmp_path / "a.png").write_text("old")
    with pytest.raises((ValueError, TypeError), match=message):
        images.write(tmp_path / "a.png", pixels)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_with_pixels_updates_alpha_and_profile(srgb_profile):
    alpha = torch.rand(1, 1, 4, 6)
    picture = Picture(torch.rand(1, 3, 4, 6), alpha=alpha, icc_profile=srgb_profile)
    larger = picture.with_pixels(torch.rand(1, 3, 8, 12))
    expected = Image.fromarray(alpha[0, 0].numpy()).resize((12, 8), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(larger.alpha[0, 0], expected, atol=1e-6)
    assert larger.icc_profile == srgb_profile
    assert picture.with_pixels(images.to_grey(picture.pixels)).icc_profile is None
