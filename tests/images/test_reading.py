import numpy as np
import pytest
import torch
from PIL import Image

from stm import images


@pytest.mark.parametrize("name", ["a.png", "deep.png", "a.jpg", "a.webp", "a.bmp", "a.pgm", "a.tif"])
def test_truncated_file_raises_one_line_error_with_path(tmp_path, make_samples, name):
    path = tmp_path / name
    Image.fromarray(make_samples("uint16" if "deep" in name else "uint8", 32, 32)).save(path)
    data = path.read_bytes()
    for length in range(0, len(data) - 20, 37):
        path.write_bytes(data[:length])
        with pytest.raises(ValueError, match=rf"\Acannot read .*{name}: .+\Z"):
            images.read(path)


def test_unsupported_or_missing_file_raises(tmp_path):
    (tmp_path / "text.png").write_text("hello")
    for name, message in ("text.png", "not a PNG"), ("none.png", "No such file"), ("", "directory"):
        with pytest.raises(ValueError, match=f"{name}: .*{message}"):
            images.read(tmp_path / name)


def test_format_is_detected_from_content(tmp_path):
    Image.new("L", (4, 4), 51).save(tmp_path / "a.jpg", format="TIFF")
    assert torch.equal(images.read(tmp_path / "a.jpg").pixels, torch.full((1, 1, 4, 4), 0.2))


def test_find_lists_sorted_images_and_skips_hidden_files(tmp_path):
    expected = [tmp_path / name for name in ("B.JPG", "a b.png", "sub.png/c.tiff", "été.Tif")]
    ignored = [tmp_path / name for name in ("Thumbs.db", "._a b.png", "notes.txt", ".cache/d.png")]
    for path in expected + ignored:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    assert images.find([tmp_path, expected[0]], recursive=True) == expected
    assert images.find(str(tmp_path)) == [*expected[:2], expected[3]]
    assert images.find(ignored[2]) == [ignored[2]]
    with pytest.raises(ValueError, match="none.png"):
        images.find([tmp_path / "none.png"])


def test_kernels_sum_to_one(tmp_path):
    weights = np.array([[0, 10, 20, 10], [5, 40, 10, 5]], np.uint8)
    np.save(tmp_path / "k.npy", weights.astype(">f8")[None, None])
    Image.fromarray(weights).convert("RGB").save(tmp_path / "k.png")
    for name in "k.npy", "k.png":
        torch.testing.assert_close(images.read_kernel(tmp_path / name), torch.tensor(weights) / 100)


@pytest.mark.parametrize(
    ("values", "message"),
    [([[1, -1]], "zero"), ([[np.nan]], "NaN"), ([[1j]], "real"), ([], "real"), ([{}], "objects")],
)
def test_invalid_kernel_raises(tmp_path, values, message):
    np.save(tmp_path / "k.npy", np.array(values))
    with pytest.raises(ValueError, match=f"k.npy: .*{message}"):
        images.read_kernel(tmp_path / "k.npy")


@pytest.mark.parametrize("true_value", [True, np.uint8(1), np.uint8(255)])
def test_read_mask_accepts_boolean_and_integer_values(tmp_path, make_samples, true_value):
    observed = make_samples("uint8", 5, 7) > 99
    np.save(tmp_path / "m.npy", observed * true_value)
    Image.fromarray(observed * true_value).save(tmp_path / "m.png")
    for name in "m.npy", "m.png":
        mask = images.read_mask(tmp_path / name)
        assert mask.dtype == torch.bool and np.array_equal(mask, observed[None, None])


def test_grey_agrees_with_pillow():
    photo = images.sample()
    colour = Image.fromarray((255 * photo[0]).round().byte().permute(1, 2, 0).numpy())
    assert np.abs(255 * images.to_grey(photo)[0, 0].numpy() - np.asarray(colour.convert("L"))).max() < 0.51
