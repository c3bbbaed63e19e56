import os
import re
import shutil
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image, ImageCms

import stm
from stm import images
from tests.helpers import compute_psnr, load_photo

COMMANDS = ["denoise", "deblur --kernel kernel.npy", "upscale --scale 2", "inpaint --mask mask.npy"]


def list_file_names(directory):
    return sorted(path.name for path in Path(directory).iterdir())


def read_pixels(path):
    return images.read(path).pixels


@pytest.mark.parametrize(
    ("degradation", "command", "min_psnr_gain"),
    [
        ("--sigma 25", "denoise", 5),
        ("--sigma 25", "denoise --sigma 25 --method tv", 4),
        ("--kernel kernel.npy --sigma 1", "deblur --kernel kernel.npy --sigma 1", 2),
        ("--missing 0.5 --mask-out mask.png", "inpaint --mask mask.png", 15),
    ],
)
def test_restoration_improves_psnr(run_cli, degradation, command, min_psnr_gain):
    run_cli(f"degrade clean.png bad.png {degradation}")
    run_cli(f"{command} bad.png good.png")
    clean = read_pixels("clean.png")
    assert (
        compute_psnr(read_pixels("good.png"), clean)
        > compute_psnr(read_pixels("bad.png"), clean) + min_psnr_gain
    )


def test_denoise_reports_each_simulated_noise_type(run_cli):
    ramp = np.linspace(200, 2200, 160) * np.ones((160, 1))
    tifffile.imwrite("ramp.tif", ramp.astype("float32"))

    def degrade_and_denoise(options):
        run_cli(f"degrade ramp.tif y.tif {options}")
        [line] = run_cli("denoise y.tif x.tif").stdout.splitlines()
        return tifffile.imread("y.tif") - ramp, line

    error, line = degrade_and_denoise("--gain 4 --offset 100")
    assert (error**2 / (ramp - 100)).mean() == pytest.approx(4, rel=0.05)
    assert float(re.search(r"gain (\S+)", line)[1]) == pytest.approx(4, rel=0.2)
    error, line = degrade_and_denoise("--sigma 50 --grain 1")
    assert error.std() == pytest.approx(50, rel=0.05) and "neighbour correlation 0.7" in line
    assert np.corrcoef(error[1:].ravel(), error[:-1].ravel())[0, 1] == pytest.approx(np.exp(-1 / 4), abs=0.03)
    error, line = degrade_and_denoise("--sigma 10 --outliers 0.02 --clip 0 4095")
    assert (abs(error) > 100).mean() == pytest.approx(0.02, rel=0.2) and "% outliers" in line
    images.write("rgb.png", load_photo(96, colour=True))
    run_cli("degrade rgb.png y.png --sigma 1 --sigma 5 --sigma 10")
    deviations = 255 * (read_pixels("y.png") - read_pixels("rgb.png")).std((0, 2, 3))
    assert deviations.tolist() == pytest.approx([1, 5, 10], rel=0.1)
    run_cli("degrade rgb.png y.png --sigma 10 --jpeg 70")
    assert "JPEG steps" in run_cli("denoise y.png x.png").stdout


def test_upscaling_beats_pillow(run_cli):
    run_cli("degrade clean.png low.png --scale 2")
    run_cli("upscale low.png high.png --scale 2")
    Image.open("low.png").resize((48, 48), Image.Resampling.BICUBIC).save("bicubic.png")
    clean = read_pixels("clean.png")
    assert compute_psnr(read_pixels("high.png"), clean) > compute_psnr(read_pixels("bicubic.png"), clean) + 1


def test_options_are_passed_to_library(run_cli, prior_path):
    y, options = load_photo(20), {"prior": stm.load(prior_path), "quality": "best"}
    images.write("y.tif", y)
    expected = {
        "deblur --kernel kernel.npy --boundary periodic": stm.deblur(
            y, np.load("kernel.npy"), 0.01, boundary="periodic", **options
        ),
        "upscale --scale 3 --sampling stride --blur 1": stm.upscale(
            y, 3, 0.01, sampling="stride", blur=1.0, **options
        ),
        "denoise --method map": stm.denoise(y, 0.01, method="map", **options),
    }
    for command, x in expected.items():
        run_cli(f"{command} y.tif x.tif --sigma 0.01 --prior {prior_path} --quality best --device cpu")
        torch.testing.assert_close(read_pixels("x.tif"), x, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("degradation", "command"),
    [
        ("", "denoise"),
        ("--kernel kernel.npy", "deblur --kernel kernel.npy"),
        ("--scale 2", "upscale --scale 2"),
        ("--missing 0.3 --mask-out mask.png", "inpaint --mask mask.png"),
    ],
)
def test_best_quality_improves_psnr_on_repetitive_image(run_cli, degradation, command):
    # The non-local stage of "best" needs similar patches; without them it can lose to the default.
    clean = load_photo(8, top=96, left=196).repeat(1, 1, 6, 6)
    images.write("clean.tif", clean)
    run_cli(f"degrade clean.tif y.tif --sigma 0.05 {degradation}")
    for quality in ("default", "best"):
        run_cli(f"{command} y.tif {quality}.tif --sigma 0.05 --quality {quality}")
    best, default = read_pixels("best.tif"), read_pixels("default.tif")
    assert compute_psnr(best, clean) > compute_psnr(default, clean) + 0.3
    assert 1e-3 < (best - default).abs().max() < 0.3


@pytest.mark.parametrize(("dtype", "unit"), [("uint8", 1), ("uint16", 16), ("int16", 8), ("float32", 100)])
def test_sigma_is_in_file_units(run_cli, prior_path, dtype, unit):
    clean = unit * (50 + 150 * load_photo(64)[0, 0].numpy())
    noisy = clean + 10 * unit * np.random.default_rng(0).normal(size=clean.shape)
    tifffile.imwrite("noisy.tif", noisy.round().astype(dtype))
    report = run_cli(f"denoise noisy.tif a.tif --prior {prior_path}").stdout
    assert float(re.search(r"sigma ([\d.]+)", report)[1]) == pytest.approx(10 * unit, rel=0.15)
    run_cli(f"denoise noisy.tif b.tif --prior {prior_path} --sigma {10 * unit}")
    assert np.std(tifffile.imread("b.tif") - clean) < 6 * unit


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(samples=arrays(st.sampled_from(["uint8", "uint16", "int16"]), array_shapes(min_dims=2, max_dims=2)))
def test_zero_sigma_preserves_every_sample(run_cli, prior_path, samples):
    tifffile.imwrite("x.tif", samples)
    run_cli(f"denoise x.tif y.tif --sigma 0 --prior {prior_path}")
    np.testing.assert_array_equal(tifffile.imread("y.tif"), samples, strict=True)


def write_unusual_files(directory):
    """Write 12×16 images (after orientation) in unusual formats, and return their names."""
    directory.mkdir()
    rgb = load_photo(16, colour=True)[0, :, :12].permute(1, 2, 0).numpy()
    rgb8, rgb16 = (255 * rgb).astype("uint8"), (65535 * rgb).astype("uint16")
    rgba16 = np.dstack([rgb16, rgb16[::-1, :, 0]])
    (directory / "rgba16.png").write_bytes(imagecodecs.png_encode(np.ascontiguousarray(rgba16)))
    Image.fromarray(rgb16[..., 0] // 16).save(directory / "twelve bits.PNG")
    Image.fromarray(rgb8).quantize(16).save(directory / "palette é.png")
    Image.fromarray(rgb8).convert("CMYK").save(directory / "cmyk.jpg")
    Image.fromarray(rgb8).convert("1", dither=Image.Dither.NONE).save(directory / "one-bit.png")
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.fromarray(rgb8).save(directory / "profile.webp", icc_profile=profile)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(rgb8)).save(directory / "rotated.JPG", exif=exif)
    tifffile.imwrite(directory / "signed.tif", (2000 * rgb[..., 0] - 1000).astype("int16"), compression="lzw")
    tifffile.imwrite(directory / "hounsfield.tiff", 2000 * rgb[..., 0] - 1000)
    voxels = {"resolution": (2, 2), "metadata": {"axes": "ZYX", "spacing": 3, "unit": "um"}}
    tifffile.imwrite(directory / "stack.tif", rgb16.transpose(2, 0, 1), imagej=True, **voxels)
    return list_file_names(directory)


@pytest.mark.parametrize("command", COMMANDS)
def test_unusual_files_keep_dtype_and_metadata(run_cli, prior_path, command):
    names, scale = write_unusual_files(Path("in")), 2 if "upscale" in command else 1
    Path("in/Thumbs.db").write_text("stray")
    np.save("mask.npy", np.random.default_rng(0).random((12, 16)) > 0.2)
    np.save("kernel.npy", np.outer([1, 20, 1], [1, 20, 1]))  # mild, since these files are not blurred
    run_cli(f"{command} in out/nested --prior {prior_path}")
    assert list_file_names("out/nested") == names
    for name in names:
        before, after = images.read(f"in/{name}"), images.read(f"out/nested/{name}")
        assert after.pixels.shape[2:] == tuple(scale * n for n in before.pixels.shape[2:])
        for field in ("dtype", "channels", "icc_profile", "unit"):
            assert getattr(after, field) == getattr(before, field), name
        assert abs(after.pixels.mean() - before.pixels.mean()) < 0.3 * before.pixels.std(), name
    assert images.read("out/nested/profile.webp").icc_profile
    assert images.read("out/nested/stack.tif").voxel_size == pytest.approx(np.array([3, 0.5, 0.5]) / scale)
    before, after = (images.read(f"{directory}/rgba16.png").alpha for directory in ("in", "out/nested"))
    assert torch.equal(before, after) if scale == 1 else abs(before.mean() - after.mean()) < 0.01


def test_corrupt_file_is_reported_and_others_are_processed(run_cli, prior_path):
    Path("in").mkdir()
    for name in ("a.png", "[bold]z.png"):
        shutil.copy("clean.png", f"in/{name}")
    Path("in/[red]\nbroken.png").write_bytes(Path("clean.png").read_bytes()[:200])
    result = run_cli(f"denoise in out --prior {prior_path}", exit_code=1)
    [message] = result.stderr.splitlines()
    assert r"[red]\nbroken.png" in message and "out/[bold]z.png" in result.stdout
    assert list_file_names("out") == ["[bold]z.png", "a.png"]


def test_progress_bar_shows_file_name_verbatim(run_cli, prior_path, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    shutil.copy("clean.png", "[red]a.png")
    result = run_cli(f"denoise [red]a.png out/ --prior {prior_path} --sigma 5")
    assert "[red]a.png" in result.stderr and "100%" in result.stderr
    assert result.stdout == "[red]a.png -> out/[red]a.png\n"


def test_inpainting_fills_nan_and_keeps_observed_pixels(run_cli, prior_path):
    y, mask = load_photo(20)[0, 0].numpy().copy(), np.full((20, 20), 255, "uint8")
    y[5:8, 5:8], mask[5:8, 5:8] = np.nan, 0
    tifffile.imwrite("holes.tif", y)
    Image.fromarray(mask).save("mask.png")
    assert (
        "estimated sigma" in run_cli(f"inpaint holes.tif x.tif --mask mask.png --prior {prior_path}").stdout
    )
    run_cli(f"inpaint holes.tif x.tif --mask mask.png --prior {prior_path} --sigma 0")
    x = tifffile.imread("x.tif")
    assert np.isfinite(x).all() and np.allclose(x[mask > 0], y[mask > 0], atol=1e-3)


@pytest.mark.parametrize("command", [*COMMANDS, "degrade"])
def test_no_input_is_overwritten(assert_fails, command):
    np.save("mask.npy", np.ones((48, 48)))
    Path("soft.png").symlink_to("clean.png")
    os.link("clean.png", "hard.png")
    Path("here").symlink_to(".")
    for target in ("clean.png", "soft.png", "hard.png", "here/clean.png", ".", "here"):
        assert_fails(f"{command} clean.png {target}", "would overwrite the input")
    assert_fails(f"{command} . here", "would overwrite the input")


def test_kernel_and_mask_are_not_overwritten(assert_fails):
    shutil.copy("clean.png", "other.png")
    assert_fails("deblur clean.png other.png --kernel other.png", "would overwrite the input")
    assert_fails("inpaint clean.png other.png --mask other.png", "would overwrite the input")


def test_output_collision_is_rejected(assert_fails):
    Path("out").mkdir()
    shutil.copy("clean.png", "twin.png")
    Path("out/twin.png").symlink_to("clean.png")
    assert_fails("denoise . out", "would overwrite the result for clean.png")


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        ("nowhere/x.png", "no directory"),
        ("x.jpg", "cannot hold uint16"),
        ("x.gif", "extension"),
        ("kernel.npy/", "a file"),
    ],
)
def test_invalid_output_path_fails_before_restoration(assert_fails, monkeypatch, target, reason):
    monkeypatch.setattr("stm.restoration.Restorer.restore", lambda *_: pytest.fail("restoration started"))
    tifffile.imwrite("deep.tif", np.ones((8, 8), "uint16"))
    assert_fails(f"denoise deep.tif {target}", reason)


@pytest.mark.parametrize(
    ("line", "reason", "exit_code"),
    [
        ("denoise absent.png x.png", "absent.png", 1),
        ("denoise empty out", "no images", 1),
        ("denoise clean.png x.png --sigma -1", "--sigma", 2),
        ("denoise clean.png x.png --sigma inf", "finite", 1),
        ("denoise clean.png x.png --quality fine", "--quality", 2),
        ("denoise clean.png x.png --device cuda:99", "no such GPU", 1),
        ("denoise clean.png x.png --prior kernel.npy", "not an stm model", 1),
        ("denoise clean.png x.png --prior bicubic-x2", "PatchPrior", 1),
        ("denoise clean.png x.png --prior grey --method tv", "takes no prior", 1),
        ("deblur clean.png x.png --kernel disc:-1", "--kernel", 2),
        ("inpaint clean.png x.png --mask kernel.npy", "does not fit", 1),
        ("upscale clean.png x.png --scale 3 --prior bicubic-x2", "the model is for", 1),
    ],
)
def test_invalid_input_prints_one_error_line(assert_fails, line, reason, exit_code):
    Path("empty").mkdir()
    assert_fails(line, reason, exit_code)
