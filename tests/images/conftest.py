import numpy as np
import pytest
import tifffile
from PIL import ImageCms

from stm import images


@pytest.fixture
def tiff_path(tmp_path):
    return tmp_path / "a.tif"


@pytest.fixture
def rewrite_tiff(tmp_path):
    """Read a file, repeat each pixel `zoom` times, write it, and open the result with tifffile."""
    open_files = []

    def rewrite_file(path, zoom=1, name="copy.tif", centred=True):
        picture = images.read(path)
        scene = images.Scene(picture)
        pixels = scene.pixels
        for axis in range(2, pixels.ndim):
            pixels = pixels.repeat_interleave(zoom, axis)
        result = scene.picture(pixels, centred)
        images.write(tmp_path / name, result)
        open_files.append(tifffile.TiffFile(tmp_path / name))
        open_files[-1].losses = images.losses(tmp_path / name, result)
        return open_files[-1]

    yield rewrite_file
    for file in open_files:
        file.close()


@pytest.fixture
def make_samples():
    generator = np.random.default_rng(0)

    def generate_samples(dtype, *shape):
        if np.dtype(dtype).kind == "f":
            return generator.normal(0, 1000, shape).astype(dtype)
        return generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)

    return generate_samples


@pytest.fixture
def srgb_profile():
    return ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@pytest.fixture
def assert_round_trip():
    """Return a function that checks a file's channels-last samples, before and after a round trip."""

    def check_round_trip(path, expected, tolerance=0):
        copy = path.with_stem("copy")
        images.write(copy, images.read(path))
        for picture in images.read(path), images.read(copy):
            planes = [plane[0] for plane in (picture.pixels, picture.alpha) if plane is not None]
            values = np.moveaxis(np.concatenate(planes), 0, -1).astype(float) * picture.peak
            assert picture.dtype == expected.dtype
            assert values.shape == np.atleast_3d(expected).shape
            values = values if expected.dtype.kind == "f" else values.round()
            assert np.abs(values - np.atleast_3d(expected)).max() <= tolerance
        return picture

    return check_round_trip
