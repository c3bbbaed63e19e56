import numpy as np
import pytest
from PIL import Image, ImageDraw

from stm import images
from tests.helpers import load_photo


@pytest.mark.parametrize("width", [1, 2, 3])
def test_inverted_mask_of_many_scratches_is_rejected(tmp_path, width):
    scratches, picture = Image.new("1", (160, 160)), images.Picture(load_photo(160))
    for line in np.random.default_rng(0).integers(0, 160, (40, 4)).tolist():
        ImageDraw.Draw(scratches).line(line, 1, width)
    np.save(tmp_path / "white.npy", np.array(scratches))
    np.save(tmp_path / "black.npy", ~np.array(scratches))
    with pytest.raises(ValueError, match="seems inverted"):
        images.mask_for(picture, tmp_path / "white.npy")
    assert np.array_equal(images.mask_for(picture, tmp_path / "black.npy")[0, 0], ~np.array(scratches))


@pytest.mark.parametrize("pattern", ["random", "lattice", "checkerboard", "grid", "random rows"])
def test_sampling_pattern_is_accepted(tmp_path, pattern):
    rows, columns = np.mgrid[:96, :96]
    uniform = np.random.default_rng(0).random((96, 96))
    observed = {
        "random": uniform < 0.4,
        "lattice": (rows % 2 == 0) & (columns % 2 == 0),
        "checkerboard": (rows + columns) % 2 == 0,
        "grid": (rows % 6 == 0) | (columns % 6 == 0),
        "random rows": uniform[rows, 0] < 0.3,
    }[pattern]
    np.save(tmp_path / "mask.npy", observed)
    actual = images.mask_for(images.Picture(load_photo(96)), tmp_path / "mask.npy")
    assert np.array_equal(actual[0, 0], observed)
