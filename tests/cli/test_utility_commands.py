import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import ndimage
from skimage import color, metrics

import stm
from tests.helpers import load_photo


def read_array(path):
    return np.asarray(Image.open(path))


def test_degrade_blur_matches_scipy(run_cli):
    kernel = np.arange(15.0).reshape(3, 5)
    np.save("kernel.npy", kernel)
    run_cli("degrade clean.png y.png --kernel kernel.npy --boundary periodic")
    expected = ndimage.convolve(read_array("clean.png").astype(float), kernel / kernel.sum(), mode="wrap")
    assert np.abs(read_array("y.png") - expected).max() <= 0.501


def test_degrade_multiplies_the_voxel_size_by_the_scale(run_cli):
    stack = np.arange(5 * 7 * 9, dtype="uint16").reshape(5, 7, 9)
    tifffile.imwrite("x.tif", stack, imagej=True, resolution=(1, 1), metadata={"axes": "ZYX", "spacing": 3})
    run_cli("degrade x.tif y.tif --scale 2 --sampling stride")
    assert np.array_equal(tifffile.imread("y.tif"), stack[:4:2, :6:2, :8:2])
    assert stm.images.read("y.tif").voxel_size == pytest.approx((6, 2, 2))


def test_noise_is_seeded_and_differs_between_files(run_cli):
    Path("in").mkdir()
    for name in "ab":
        tifffile.imwrite(f"in/{name}.tif", np.full((64, 64), 2000, "uint16"))
    run_cli("degrade in out --sigma 100")
    run_cli("degrade in/b.tif same.tif --sigma 100")
    run_cli("degrade in/b.tif other.tif --sigma 100 --seed 1")
    b = read_array("out/b.tif")
    assert b.std() == pytest.approx(100, rel=0.05) and np.array_equal(b, read_array("same.tif"))
    assert not np.array_equal(b, read_array("out/a.tif")) and not np.array_equal(b, read_array("other.tif"))


def test_inpaint_accepts_mask_directory_from_degrade(run_cli, prior_path):
    Image.open("clean.png").crop((0, 0, 20, 30)).save("clean.bmp")
    run_cli("degrade . holes --missing 0.3 --mask-out masks")
    observed = read_array("masks/clean.png") == 255
    assert observed.mean() == pytest.approx(0.7, abs=0.04)
    assert np.array_equal(read_array("holes/clean.png"), read_array("clean.png") * observed)
    run_cli(f"inpaint holes out --mask masks --prior {prior_path}")
    assert metrics.peak_signal_noise_ratio(read_array("clean.bmp"), read_array("out/clean.bmp")) > 28


def test_degrade_requires_distinct_mask_output(assert_fails):
    assert_fails("degrade clean.png y.png --missing 0.5", "--mask-out")
    assert_fails("degrade clean.png y.png --missing 0.5 --mask-out y.png", "would overwrite the result")
    assert_fails("degrade clean.png y.png --missing 0.5 --mask-out clean.png", "would overwrite the input")


def test_evaluate_matches_scikit_image(run_cli):
    stm.images.write("x.png", load_photo(32, colour=True))
    run_cli("degrade x.png y.png --sigma 10")
    x, y = read_array("x.png"), read_array("y.png")
    luma = [color.rgb2ycbcr(image)[2:-2, 2:-2, :1] for image in (x, y)]
    for options, pair, data_range in (
        ("", (x, y), 255),
        ("--luma --shave 2", luma, 255),
        ("--data-range 99", (x, y), 99),
    ):
        expected = {
            "psnr": metrics.peak_signal_noise_ratio(*pair, data_range=data_range),
            "ssim": metrics.structural_similarity(*pair, data_range=data_range, channel_axis=2),
        }
        report = json.loads(run_cli(f"evaluate y.png x.png --json {options}").stdout)
        assert report["mean"] == pytest.approx(expected, abs=1e-4)
        assert f"{expected['psnr']:.2f}" in run_cli(f"evaluate y.png x.png {options}").stdout


def test_evaluate_matches_directories_by_name_and_prints_strict_json(run_cli):
    run_cli("degrade clean.png results/ --sigma 10")
    Image.open("clean.png").save("results/equal.tif")
    for name in ("equal.png", "results/stray.png"):
        shutil.copy("clean.png", name)
    result = run_cli("evaluate results . --json", exit_code=1)
    noisy, equal = json.loads(result.stdout, parse_constant=pytest.fail)["images"]
    assert noisy["psnr"] == pytest.approx(28.1, abs=0.5)
    assert equal == {"name": "equal.tif", "psnr": None, "ssim": 1.0}
    assert "stray.png" in result.stderr


def test_evaluate_rejects_shape_mismatch_and_excessive_shave(run_cli, assert_fails):
    run_cli("degrade clean.png low.png --scale 2")
    assert_fails("evaluate low.png clean.png", "1x24x24")
    assert_fails("evaluate clean.png clean.png --shave 24", "leaves nothing")


def test_info_describes_installation_and_models(run_cli, assert_fails, prior_path):
    assert stm.__version__ in run_cli("info").stdout
    assert re.search(r"patch +4x4\n(.*\n)*components +8\n", run_cli(f"info {prior_path}").stdout)
    assert re.search(r"scale +2\n", run_cli("info bicubic-x2").stdout)
    Path("cut.safetensors").write_bytes(prior_path.read_bytes()[:500])
    assert_fails("info cut.safetensors", "truncated")


def test_demo_beats_bicubic_and_writes_images(run_cli, monkeypatch):
    small = load_photo(216, colour=True, top=0, left=0)
    monkeypatch.setattr(stm.images, "sample", lambda: small)
    bicubic, restored = map(float, re.findall(r"([\d.]+) dB", run_cli("demo --original x.png").stdout))
    assert restored > bicubic + 1
    assert read_array("x.png").shape == (216, 216, 3) and read_array("stm-demo.png").shape[1] > 4 * 216


@pytest.mark.parametrize(
    ("line", "forbidden_modules"),
    [
        ("--help", {"torch", "numpy"}),
        ("denoise clean.png x.png", {"torchvision", "tensorboard", "matplotlib", "scipy", "torch._dynamo"}),
    ],
)
def test_slow_modules_are_imported_lazily(line, forbidden_modules):
    command = [sys.executable, "-X", "importtime", "-m", "stm", *line.split()]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {entry.split("|")[-1].strip() for entry in log.splitlines()}
    assert "typer" in imported and not imported & forbidden_modules


def test_table_prints_file_names_verbatim_without_wrapping(run_cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    name = "[red]:smile: " + "long " * 30 + ".png"
    shutil.copy("clean.png", name)
    lines = run_cli(f"evaluate '{name}' clean.png").stdout.splitlines()
    assert lines == ["image".ljust(len(name)) + "  PSNR  SSIM", f"{name}  inf   1.0000"]
