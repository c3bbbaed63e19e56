import numpy as np
import pytest
import tifffile
import torch

from stm import images


@pytest.mark.parametrize("size", [(96, 96), (12, 40, 40)])
def test_hidden_pixels_are_filled_with_visible_statistics(size):
    pixels, alpha = 5 + torch.randn(1, 3, *size), torch.zeros(1, 1, *size)
    alpha[..., 3:11, 10:35] = alpha[..., -1, -1] = 0.01
    scene = images.Scene(images.Picture(pixels * (alpha > 0), alpha=alpha))
    assert torch.equal(scene.pixels * (alpha > 0), pixels * (alpha > 0))
    assert torch.isin(scene.pixels, pixels * (alpha > 0)).all() and scene.pixels.min() > 0
    assert scene.pixels[..., :30, :].diff(dim=-1).std() == pytest.approx(2**0.5, rel=0.15)


@pytest.mark.parametrize(
    ("dtype", "no_data"),
    [("int16", "-9999"), ("uint8", "0"), ("float32", "nan"), ("float32", "-3.40282e+38")],
)
@pytest.mark.parametrize("zoom", [1, 2])
def test_no_data_is_excluded_and_restored(tiff_path, rewrite_tiff, dtype, no_data, zoom):
    samples = np.full((6, 7), 100, dtype)
    samples[2:4, :3] = float(no_data)
    tifffile.imwrite(tiff_path, samples, extratags=[(42113, "s", 0, no_data)])
    picture = images.read(tiff_path)
    np.testing.assert_allclose(images.Scene(picture).pixels * picture.peak, 100, rtol=1e-6)
    file = rewrite_tiff(tiff_path, zoom)
    np.testing.assert_array_equal(file.asarray(), samples.repeat(zoom, 0).repeat(zoom, 1))
    np.testing.assert_equal(float(file.pages[0].tags[42113].value), float(no_data))


@pytest.mark.parametrize(("no_data", "result", "expected"), [(0, -0.1, 1), (255, 1.1, 254)])
def test_result_never_rounds_to_no_data_value(tiff_path, no_data, result, expected):
    tifffile.imwrite(tiff_path, np.array([[no_data, 9]], "uint8"), extratags=[(42113, "s", 0, str(no_data))])
    images.write(tiff_path, images.Scene(images.read(tiff_path)).picture(torch.full((1, 1, 1, 2), result)))
    assert tifffile.imread(tiff_path).tolist() == [[no_data, expected]]
