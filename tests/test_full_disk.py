"""A write that runs out of space at any offset raises an error and leaves the existing file unchanged."""

import errno
import resource
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import stm
from stm import images
from stm.storage import archive


@contextmanager
def limit_file_size(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def iter_write_errors(path, write):
    write()
    size = path.stat().st_size
    path.write_text("old")
    for max_bytes in 0, 100, size // 2, size - 100, size - 1:
        with pytest.raises(Exception, match="too large") as caught, limit_file_size(max_bytes):
            write()
        assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]
        yield caught.value


@pytest.mark.parametrize(
    ("name", "peak"),
    [(f"a.{suffix}", 255) for suffix in ("jpg", "bmp", "webp", "png", "ppm", "tif", "ome.tif")]
    + [("a.png", 65535), ("a.tif", 4095)],
)
@pytest.mark.parametrize("side", [16, 160])
def test_image_write_raises_on_full_disk(tmp_path, name, peak, side):
    picture = images.Picture(torch.rand(1, 3, side, side), peak, np.min_scalar_type(peak))
    for error in iter_write_errors(tmp_path / name, lambda: images.write(tmp_path / name, picture)):
        assert error.errno == errno.EFBIG and str(error).startswith(f"cannot write {tmp_path / name}: ")


def test_model_and_checkpoint_writes_raise_on_full_disk(tmp_path):
    path, model = tmp_path / "a", stm.GaussianMixture(2, 8)
    for write in (
        lambda: stm.save(model, path),
        lambda: archive.write(path, "stm-checkpoint", model.state_dict()),
    ):
        assert len(list(iter_write_errors(path, write))) == 5
