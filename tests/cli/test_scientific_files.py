"""The commands on files from scientific instruments and image editors."""

import json
import re

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageDraw
from scipy import ndimage
from skimage.metrics import peak_signal_noise_ratio

import stm
from stm.data.sources import load_training_image
from tests.helpers import load_photo

TASKS = ["denoise", "deblur --kernel kernel.npy", "upscale --scale 2", "inpaint --mask mask.npy"]
TASKS += ["degrade --scale 2 --kernel kernel.npy"]


def read_array(path):
    return np.array(Image.open(path))


@pytest.fixture
def run_task(run_cli, prior_path):
    np.save("mask.npy", np.random.default_rng(0).random((16, 16)) > 0.2)
    return lambda command, files: run_cli(
        f"{command} {files}" + f" --prior {prior_path}" * ("degrade" not in command)
    )


@pytest.fixture
def frames():
    return np.stack([(4000 * load_photo(16, top=60 * i)[0, 0]).numpy().astype("uint16") for i in (1, 2, 3)])


@pytest.mark.parametrize("command", TASKS)
def test_frames_are_processed_independently(run_task, frames, command):
    command += " --no-temporal" * (command == "denoise")
    tifffile.imwrite("all.tif", frames, imagej=True, metadata={"axes": "TYX", "finterval": 2})
    tifffile.imwrite("one.tif", frames[1])
    assert run_task(command, "all.tif x.tif").stderr == ""
    run_task(command, "one.tif y.tif")
    with tifffile.TiffFile("x.tif") as file:
        assert (file.imagej_metadata["frames"], file.imagej_metadata["finterval"]) == (3, 2)
        np.testing.assert_allclose(file.asarray()[1], tifffile.imread("y.tif"), atol=2)


def test_each_frame_has_its_own_mask(run_cli, assert_fails, prior_path, frames):
    tifffile.imwrite("x.tif", np.stack([frames] * 2), imagej=True, metadata={"axes": "TZYX"})
    run_cli("degrade x.tif y.tif --missing 0.3 --mask-out mask.tif")
    observed = tifffile.imread("mask.tif") > 0
    assert observed.shape == (2, 3, 16, 16) and (observed[0] != observed[1]).any()
    run_cli(f"inpaint y.tif z.tif --mask mask.tif --sigma 0 --prior {prior_path}")
    error = tifffile.imread("z.tif").astype(float) - frames
    assert not error[observed].any() and np.abs(error[~observed]).mean() < 0.2 * frames.mean()
    tifffile.imwrite("flat.tif", frames, imagej=True, metadata={"axes": "TYX"})
    assert_fails("denoise flat.tif x.png", "cannot hold several frames")


def test_training_treats_frames_and_channels_as_separate_images(run_cli, frames):
    for axes in "TYX", "CYX":
        tifffile.imwrite("x.tif", frames, imagej=True, metadata={"axes": axes})
        np.testing.assert_allclose(65535 * load_training_image("x.tif", 1, 2)[0][:, 0], frames, atol=0.01)
        with pytest.raises(ValueError, match="the model needs"):
            load_training_image("x.tif", 1, 3)
    tifffile.imwrite("x.tif", np.tile(frames, (3, 1, 1)), imagej=True, metadata={"axes": "TYX"})
    run_cli("train x.tif --out m.safetensors --components 1 --patch-size 3 --max-iter 1")
    assert stm.load("m.safetensors").ndim == 2


@pytest.mark.parametrize("command", TASKS)
def test_colour_under_transparent_pixels_does_not_bleed(run_task, command):
    disc = np.hypot(*np.mgrid[-8:8, -8:8]) < 6
    Image.fromarray(np.dstack([255 * disc] * 4).astype("uint8")).save("disc.png")
    run_task(command, "disc.png x.png")
    x = read_array("x.png")
    assert 0.3 < (x[..., 3] > 0).mean() < 0.9 and x[x[..., 3] > 0, :3].min() == 255


def test_noise_is_estimated_from_visible_pixels(run_cli):
    disc, noise = (
        np.hypot(*np.mgrid[-64:64, -64:64]) < 36,
        np.random.default_rng(0).normal(128, 20, (128, 128)),
    )
    Image.fromarray(np.dstack([noise * disc, 255 * disc]).astype("uint8")).save("y.png")
    report = run_cli("denoise y.png x.png --method tv").stdout
    assert float(re.search(r"sigma ([\d.]+)", report)[1]) == pytest.approx(20, rel=0.07)


def test_transparent_hole_is_filled_and_opaque(run_cli, prior_path):
    y = np.dstack([read_array("clean.png"), np.full((48, 48), 255, "uint8")])
    y[20:23, 20:23] = 0
    Image.fromarray(y).save("y.png")
    Image.fromarray(y[..., 1]).save("mask.png")
    run_cli(f"inpaint y.png x.png --mask mask.png --prior {prior_path}")
    assert read_array("x.png")[..., 1].min() == 255
    assert peak_signal_noise_ratio(read_array("clean.png"), read_array("x.png")[..., 0]) > 40


@pytest.mark.parametrize("command", ["degrade", "denoise --sigma 0 --method tv"])
def test_dropped_metadata_is_reported_on_stderr(run_cli, frames, command):
    tifffile.imwrite(
        "x.tif", frames[0], imagej=True, metadata={"cf": 0, "c0": -32768, "c1": 1, "vunit": "HU"}
    )
    assert run_cli(f"{command} x.tif y.png").stderr == "y.png does not keep: ImageJ's calibration\n"


ENCODERS = {
    "8": lambda x: (x.astype("uint8"), {}),
    "16": lambda x: (x.astype("uint16"), {}),
    "signed": lambda x: (x.astype("int16"), {}),
    "float": lambda x: (x.astype("float32"), {}),
    "12": lambda x: (x.astype("uint16"), {"bitspersample": 12}),
    "inverted": lambda x: (x.astype("uint16"), {"photometric": "miniswhite"}),
    "calibrated": lambda x: (
        x.astype("uint16") + 32768,
        {"imagej": True, "metadata": {"cf": 0, "c0": -32768}},
    ),
    "stretched": lambda x: (257 * x.astype("uint16"), {}),
    "unit": lambda x: (x.astype("float32") / 255, {}),
}


@pytest.mark.parametrize(
    ("result_encoding", "reference_encoding", "data_range"),
    [
        *[(encoding, "8", 255) for encoding in ENCODERS],
        *[("8", encoding, 255) for encoding in ("float", "stretched", "unit")],
        *[("float", "16", 65535), ("signed", "calibrated", 65535), ("16", "12", 4095)],
    ],
)
def test_evaluate_is_invariant_to_sample_encoding(run_cli, result_encoding, reference_encoding, data_range):
    reference = read_array("clean.png")
    for name, encoding, x in (
        ("x.tif", result_encoding, reference ^ 2),
        ("y.tif", reference_encoding, reference),
    ):
        samples, options = ENCODERS[encoding](x)
        tifffile.imwrite(name, samples, **options)
    result = run_cli("evaluate x.tif y.tif --json")
    assert json.loads(result.stdout)["mean"]["psnr"] == pytest.approx(20 * np.log10(data_range / 2), abs=0.01)
    assert ("stored differently" in result.stderr) == (result_encoding != reference_encoding)


def test_evaluate_pools_frames_and_ignores_transparent_pixels(run_cli, frames):
    changed = frames + np.array([0, 3, 40], "uint16")[:, None, None]
    tifffile.imwrite("x.tif", changed, imagej=True, metadata={"axes": "TYX"})
    tifffile.imwrite("y.tif", frames, photometric="minisblack")
    assert f"{peak_signal_noise_ratio(frames, changed):.2f}" in run_cli("evaluate x.tif y.tif").stdout
    alpha = np.tri(48, dtype="uint8")
    Image.fromarray(np.dstack([read_array("clean.png"), 255 * alpha])).save("y.png")
    Image.fromarray((read_array("clean.png") ^ 1) * alpha).save("x.png")
    assert f"{20 * np.log10(255):.2f}" in run_cli("evaluate x.png y.png").stdout


def make_hole_mask(kind):
    if kind in ("sparse", "dense"):
        return np.random.default_rng(0).random((48, 48)) < (0.05 if kind == "sparse" else 0.9)
    image = Image.new("1", (48, 48))
    if kind == "blob":
        ImageDraw.Draw(image).ellipse((10, 12, 24, 22), 1)
    elif kind == "scratch":
        ImageDraw.Draw(image).line((3, 5, 40, 12), 1)
    elif kind == "rows":
        return np.arange(48).repeat(48).reshape(48, 48) % 5 > 0
    else:
        ImageDraw.Draw(image).rectangle((0, 0, 47, 47), outline=1, width=14)
    return np.array(image)


@pytest.mark.parametrize(
    ("kind", "fill_value"),
    [
        (kind, fill_value)
        for kind in ("blob", "scratch", "sparse", "dense", "frame")
        for fill_value in (0, 255)
    ]
    + [("blob", None), ("scratch", None)],
)
def test_inverted_mask_is_rejected(assert_fails, kind, fill_value):
    y = read_array("clean.png")
    Image.fromarray(
        y if fill_value is None else np.where(make_hole_mask(kind), np.uint8(fill_value), y)
    ).save("y.png")
    Image.fromarray(make_hole_mask(kind)).save("white.png")
    Image.fromarray(~make_hole_mask(kind)).save("black.png")
    assert_fails("inpaint y.png x.png --mask white.png", "--holes white")
    picture = stm.images.read("y.png")
    for name, option in ("black.png", None), ("white.png", "white"):
        assert np.array_equal(stm.images.mask_for(picture, name, option)[0, 0], ~make_hole_mask(kind))
    assert np.array_equal(stm.images.mask_for(picture, "white.png", "black")[0, 0], make_hole_mask(kind))


def test_inverted_antialiased_text_mask_is_rejected(assert_fails):
    text_mask = Image.new("L", (48, 48))
    ImageDraw.Draw(text_mask).multiline_text((0, -4), "HELP\nTHEM\nFILL", fill=255, font_size=16, spacing=0)
    text_mask = text_mask.point(lambda level: min(255, 1.5 * level))
    text_mask.save("mask.png")
    Image.composite(Image.new("L", (48, 48), 255), Image.open("clean.png"), text_mask).save("y.png")
    assert_fails("inpaint y.png x.png --mask mask.png", "--holes white")


@pytest.mark.parametrize("kind", ["dense", "rows"])
def test_sparse_sampling_mask_is_accepted(run_cli, prior_path, kind):
    Image.fromarray(~make_hole_mask(kind)).save("black.png")
    Image.fromarray(make_hole_mask(kind)).save("white.png")
    run_cli(f"inpaint clean.png x.png --mask black.png --prior {prior_path}")
    run_cli(f"inpaint clean.png y.png --mask white.png --holes white --prior {prior_path}")
    assert np.array_equal(read_array("x.png"), read_array("y.png"))
    assert peak_signal_noise_ratio(read_array("clean.png"), read_array("x.png")) > 20


def test_measured_psf_matches_exact_psf(run_cli, prior_path):
    psf, x = np.exp(-(np.hypot(*np.mgrid[-7:8, -7:8]) ** 2) / 3), load_photo(32)[0, 0].numpy()
    measured = np.random.default_rng(0).poisson(2000 * psf + 100).astype("uint16")
    y = ndimage.convolve(x, psf / psf.sum()) + np.random.default_rng(0).normal(0, 0.005, x.shape).astype("f")
    tifffile.imwrite("y.tif", y)
    tifffile.imwrite("psf.tif", measured)
    assert (
        "background"
        in run_cli(f"deblur y.tif x.tif --kernel psf.tif --sigma 0.005 --prior {prior_path}").stderr
    )
    exact, library = (
        stm.deblur(torch.tensor(y)[None, None], kernel, 0.005, prior=stm.load(prior_path))[0, 0].numpy()
        for kernel in (psf, measured)
    )
    np.testing.assert_allclose(tifffile.imread("x.tif"), library, atol=1e-3)
    assert peak_signal_noise_ratio(x, library) > peak_signal_noise_ratio(x, exact) - 0.3


def test_small_multichannel_image_uses_grey_prior(run_cli):
    x = torch.cat([load_photo(64, top=top) for top in (0, 150, 300)], 1)[0].numpy()
    y = (x + 0.08 * np.random.default_rng(0).normal(size=x.shape)).astype("float32")
    tifffile.imwrite("stains.tif", y, imagej=True, metadata={"axes": "CYX"})
    tifffile.imwrite("rgb.tif", y, photometric="rgb", planarconfig="separate")
    scores = []
    for name in ("stains", "rgb"):
        run_cli(f"denoise {name}.tif out.tif")
        scores.append(peak_signal_noise_ratio(x, stm.images.read("out.tif").pixels[0].numpy(), data_range=1))
    assert scores[0] > scores[1] + 1
