import tracemalloc

import numpy as np
import pytest
import tifffile

from stm import images


def measure_peak_bytes(function):
    """Return the result of `function`, and the peak bytes that NumPy and Python allocate during it."""
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("dtype", "max_ratio"), [("uint16", 1.6), ("float32", 1.1)])
@pytest.mark.parametrize("shape", [(16, 512, 512), (2048, 2048)])
def test_tiff_peak_memory_is_close_to_pixel_size(tiff_path, dtype, max_ratio, shape):
    tifffile.imwrite(tiff_path, np.zeros(shape, dtype))
    picture, read_bytes = measure_peak_bytes(lambda: images.read(tiff_path))
    _, write_bytes = measure_peak_bytes(lambda: images.write(tiff_path, picture))
    assert read_bytes < max_ratio * picture.pixels.nbytes and write_bytes < 0.2 * picture.pixels.nbytes
