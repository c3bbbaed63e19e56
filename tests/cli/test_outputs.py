"""The sample type of a result, and directory runs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from scipy import ndimage

from tests.helpers import load_photo

PHOTO = load_photo(32)[0, 0].numpy()
COUNTS = np.random.default_rng(0).poisson(4 * PHOTO).astype("uint16")
BEADS = np.zeros((32, 32), "float32")
BEADS[6::10, 6::10] = 600
BLURRED_BEADS = ndimage.convolve(BEADS, np.outer([1, 2, 1], [1, 2, 1]) / 16).round().astype("uint8")


@pytest.fixture
def set_result(monkeypatch):
    """Replace restoration by a constant result, in units of white."""

    def set_result(values):
        result = torch.as_tensor(values, dtype=torch.float32)
        result = result.view(1, -1, *result.shape[-2:])
        monkeypatch.setattr("stm.restoration.Restorer.restore", lambda *_: result.clone())

    return set_result


def test_denoised_counts_are_written_as_floats(run_cli, prior_path):
    tifffile.imwrite("y.tif", COUNTS)
    np.save("y.npy", COUNTS.astype("int64"))
    [line] = run_cli(f"denoise y.tif x.tif --sigma 1.5 --prior {prior_path}").stderr.splitlines()
    x = tifffile.imread("x.tif")
    assert "x.tif is float32" in line and x.dtype == "float32"
    assert np.std(x - 4 * PHOTO) < 0.5 * np.std(COUNTS - 4 * PHOTO)
    run_cli(f"denoise y.npy x.npy --sigma 1.5 --prior {prior_path}")
    np.testing.assert_allclose(np.load("x.npy"), x, atol=0.02)
    assert "round" in run_cli(f"denoise y.tif z.tif --sigma 1.5 --prior {prior_path} --dtype uint8").stderr
    np.testing.assert_array_equal(tifffile.imread("z.tif"), x.round().clip(0).astype("uint8"), strict=True)


def test_counts_in_png_are_refused_before_restoration(assert_fails, monkeypatch):
    monkeypatch.setattr("stm.restoration.Restorer.restore", lambda *_: pytest.fail("restoration started"))
    Image.fromarray(COUNTS).save("y.png")
    assert_fails("denoise y.png x.png --sigma 1.5", "use .tif")
    assert_fails("denoise clean.png x.png --dtype float32", "cannot hold float32")


def test_dark_8_bit_png_is_refused_only_with_shot_noise(run_cli, assert_fails):
    x, rng = 5 * load_photo(96)[0, 0].numpy(), np.random.default_rng(0)
    Image.fromarray(rng.poisson(x).astype("uint8")).save("counts.png")
    assert_fails("denoise counts.png x.png", "use .tif")
    Image.fromarray(rng.normal(x + 3, 1.5).round().clip(0).astype("uint8")).save("dark.png")
    assert run_cli("denoise dark.png x.png").stderr == ""
    assert np.std(np.array(Image.open("x.png")) - x) < 0.6


def test_clipped_result_is_saved_as_float_tiff(run_cli, set_result):
    set_result(BEADS / 255)
    Path("in").mkdir()
    Image.fromarray(BLURRED_BEADS).save("in/y.png")
    command = "deblur --kernel kernel.npy --sigma 1"
    assert "clip values up to 600" in run_cli(f"{command} in/y.png x.tif").stderr
    assert "is saved as x-1.tif" in run_cli(f"{command} in/y.png x.png", exit_code=1).stderr
    assert run_cli(f"{command} in out").stdout == "in/y.png -> out/y.tif\n"
    for name in "x.tif", "x-1.tif", "out/y.tif":
        np.testing.assert_allclose(tifffile.imread(name), BEADS, atol=1e-3)
    assert not Path("x.png").exists()


@pytest.mark.parametrize(
    ("result", "name"),
    [
        (1.4 * PHOTO - 0.1, "x.png"),
        (0.03 + 0.02 * PHOTO, "x.png"),
        (0.5 + 0.01 * PHOTO, "x.png"),
        (np.stack([0.02 * PHOTO] * 3), "x.png"),
        (0.02 * PHOTO, "x.jpg"),
        (1.4 * PHOTO - 0.1, "x.tif"),
    ],
    ids=["saturated", "dark", "flat", "dark colour", "jpeg", "tiff"],
)
def test_photograph_keeps_its_type(run_cli, set_result, result, name):
    set_result(result)
    samples = (255 * np.moveaxis(result.reshape(-1, 32, 32), 0, -1).squeeze()).round().clip(0, 255)
    Image.fromarray(samples.astype("uint8")).save("y.png")
    assert run_cli(f"denoise y.png {name} --sigma 2").stderr == ""
    np.testing.assert_allclose(np.array(Image.open(name)), samples, atol=1)


@pytest.mark.parametrize(
    "options",
    [
        {"imagej": True, "resolution": (4, 4), "metadata": {"unit": "um", "min": 0, "max": 9}},
        {"ome": True, "metadata": {"PhysicalSizeX": 0.25, "Name": "cells"}},
        {"photometric": "miniswhite"},
        {"extratags": [(42113, "s", 0, "0")]},
    ],
    ids=["imagej", "ome", "min-is-white", "no-data"],
)
def test_float_output_keeps_counts_and_metadata(run_cli, set_result, options):
    set_result((COUNTS + 0.25) / 65535)
    tifffile.imwrite("y.tif", COUNTS, **options)
    assert run_cli("denoise y.tif x.tif --sigma 1 --dtype float32").stderr == ""
    expected = np.where(COUNTS == 0, 0, COUNTS + 0.25) if "extratags" in options else COUNTS + 0.25
    with tifffile.TiffFile("y.tif") as source, tifffile.TiffFile("x.tif") as target:
        np.testing.assert_allclose(target.asarray(), expected, atol=1e-5)
        assert target.pages.first.photometric == source.pages.first.photometric
        assert target.pages.first.tags.valueof(42113) == source.pages.first.tags.valueof(42113)
        assert (source.imagej_metadata or {}).get("max") == (target.imagej_metadata or {}).get("max")
        assert not source.is_ome or 'Type="float"' in target.ome_metadata and "cells" in target.ome_metadata


@pytest.mark.parametrize("samples", [PHOTO, (65535 * PHOTO).round().astype("uint16")])
def test_integer_dtype_maps_white_to_white_in_photographs(run_cli, set_result, samples):
    set_result(PHOTO)
    tifffile.imwrite("y.tif", samples)
    assert "white is at 255" in run_cli("denoise y.tif x.png --sigma 0 --dtype uint8").stderr
    np.testing.assert_allclose(np.array(Image.open("x.png")), 255 * PHOTO, atol=0.501)


@pytest.mark.parametrize("command", ["denoise", "deblur --kernel kernel.npy", "upscale --scale 2"])
def test_nan_border_is_kept(run_cli, assert_fails, prior_path, command):
    y = np.pad(np.full((12, 12), 7, "float32"), 3, constant_values=np.nan)
    np.save("y.npy", y)
    run_cli(f"{command} y.npy x.npy --prior {prior_path}")
    x = np.load("x.npy")
    np.testing.assert_allclose(x, np.kron(y, np.ones([len(x) // len(y)] * 2)), atol=0.01)
    assert_fails(f"{command} y.npy x.tif --dtype uint16", "NaN")


def test_directory_run_reports_skipped_entries(run_cli, assert_fails):
    Path("in/sub").mkdir(parents=True)
    shutil.copy("clean.png", "in/sub/a.png")
    assert_fails("degrade in out", "sub (subdirectory; see --recursive)")
    for name in "in/b.png", "in/scan.czi", "in/.DS_Store":
        shutil.copy("clean.png", name)
    shutil.copy("kernel.npy", "in")
    np.save("in/c.npy", PHOTO)
    np.save("in/table.npy", np.ones((50, 3)))
    result = run_cli("degrade in out --kernel in/kernel.npy")
    assert (
        result.stderr
        == "skipped in in: scan.czi, table.npy (not an image); sub (subdirectory; see --recursive)\n"
    )
    assert sorted(path.name for path in Path("out").iterdir()) == ["b.png", "c.npy"]


def test_recursive_run_mirrors_subdirectories(run_cli):
    for directory in "in/a", "in/b":
        Path(directory).mkdir(parents=True)
        Image.fromarray((255 * PHOTO[:16, :16]).astype("uint8")).save(f"{directory}/x.png")
    run_cli("degrade in bad --missing 0.2 --mask-out masks --recursive")
    assert Path("masks/a/x.png").read_bytes() != Path("masks/b/x.png").read_bytes()
    for _ in range(2):  # The second run must not read the outputs of the first.
        run_cli("inpaint bad bad/out --mask masks --sigma 0 --method tv --recursive")
    scores = json.loads(run_cli("evaluate bad/out in --recursive --json").stdout)["images"]
    assert [score["name"] for score in scores] == ["a/x.png", "b/x.png"]
    assert min(score["psnr"] for score in scores) > 25


@pytest.mark.parametrize("line", ["denoise '`my_scan` 1.png' x.png", "train '`my_scan` 1.png' --out m.st"])
def test_error_quotes_file_name_with_backticks(assert_fails, line):
    Path("`my_scan` 1.png").write_text("no image")
    assert_fails(line, "`my_scan` 1.png")
