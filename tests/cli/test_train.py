import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from scipy import ndimage

import stm
from stm.cli import training
from tests.helpers import compute_mean_log_prob, load_photo, make_random_model

SMALL_MODEL_OPTIONS = "--components 2 --patch-size 3 --max-iter 20 --method online"


@pytest.fixture
def rows():
    true_model = make_random_model(2, 3, nu=4.0)
    x = true_model.sample(2001).float()
    np.save("rows.npy", x.numpy())
    return x, true_model


def assert_same_model(a, b, **tolerance):
    torch.testing.assert_close(stm.load(a).state_dict(), stm.load(b).state_dict(), **tolerance)


def test_array_fit_matches_true_log_likelihood(run_cli, rows):
    x, true_model = rows
    run_cli("train rows.npy --out m.st --components 2")
    assert compute_mean_log_prob(stm.load("m.st"), x) == pytest.approx(
        compute_mean_log_prob(true_model, x), abs=0.03
    )
    report = run_cli("train rows.npy --out g.st --family gaussian --validation rows.npy --max-iter 3").stdout
    assert isinstance(stm.load("g.st"), stm.GaussianMixture) and "held out" in report


def test_prior_trained_on_one_image_denoises_it(run_cli):
    run_cli("train clean.png --out m.st --patch-size 4 --max-iter 5")
    prior_path = stm.load("m.st")
    assert prior_path.size == 4 and 1 < prior_path.model.n_components < 10
    run_cli("degrade clean.png y.png --sigma 25")
    run_cli("denoise y.png x.png --prior m.st")
    assert float(run_cli("evaluate x.png clean.png").stdout.split()[-2]) > 26


@pytest.mark.parametrize(
    ("line", "model_options", "options"),
    [
        ("clean.png", {}, {}),
        ("colour.png --tune 0", {}, {"tune": 0}),
        ("stack.tif --from-scratch", {"from_scratch": True}, {"from_scratch": True}),
        ("clean.png --patch-size 3 --sigma 5 --seed 3", {"patch_size": 3}, {"sigma": 5 / 255, "seed": 3}),
        ("clean.png --scale 2 --blur 1 --sigma 2", {"scale": 2, "blur": 1, "sigma": 2 / 255}, {}),
        ("rows.npy --structure diag --family gaussian", {"structure": "diag", "family": "gaussian"}, {}),
    ],
)
def test_command_and_library_train_identical_models(run_cli, rows, monkeypatch, line, model_options, options):
    for name in ("_IMAGE_FIT_STEPS", "_WARM_START_FIT_STEPS", "_WARM_START_TUNING_STEPS"):
        monkeypatch.setattr(f"stm.training.stages.{name}", 1)
    stm.images.write("colour.png", load_photo(24, colour=True))
    stm.images.write("stack.tif", torch.stack([load_photo(16, top=100 + i) for i in range(8)], 2))
    run_cli(f"train {line} --out command.st --device cpu")
    data = line.split()[0]
    model = stm.model_for(data, **model_options)
    stm.train(model, data, **options)
    assert repr(model) == repr(stm.load("command.st"))
    torch.testing.assert_close(model.state_dict(), stm.load("command.st").state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("depth", "ndim"), [(8, 3), (2, 2)])
def test_stack_depth_selects_model_ndim(run_cli, depth, ndim):
    volume = ndimage.gaussian_filter(np.random.default_rng(0).random((depth, 16, 16), "float32"), 1)
    tifffile.imwrite("stack.tif", volume, photometric="minisblack")
    run_cli("train stack.tif --out prior.st --max-iter 2 --components 2")
    run_cli("train stack.tif --out joint.st --max-iter 2 --scale 2")
    assert stm.load("prior.st").ndim == stm.load("joint.st").ndim == ndim


def test_colour_option_trains_three_channel_prior(run_cli):
    stm.images.write("colour.png", load_photo(24, colour=True))
    run_cli("train colour.png --out m.st --colour --max-iter 2 --components 2")
    assert (stm.load("m.st").channels, stm.load("m.st").size) == (3, 6)


def test_default_training_starts_from_bundled_prior_and_tunes(run_cli, monkeypatch):
    monkeypatch.setattr("stm.training.stages._WARM_START_TUNING_STEPS", 2)
    run_cli("degrade clean.png y.png --sigma 20")
    result = run_cli("train y.png --out m.st --max-iter 1")
    assert (
        "allowing for noise in y.png: sigma" in result.stderr and "tune finished at step 2" in result.stdout
    )
    scores = []
    for option in ("", "--prior m.st"):
        run_cli(f"denoise y.png x.png {option}")
        scores.append(float(run_cli("evaluate x.png clean.png").stdout.split()[-2]))
    assert scores[1] > scores[0] - 0.1


def test_from_scratch_loads_no_bundled_model(run_cli, monkeypatch):
    for name in ("bundled", "get_shared_model"):
        monkeypatch.setattr(stm.storage, name, lambda _: pytest.fail("a bundled model was used"))
    monkeypatch.setattr("stm.restoration.noise.prediction.load_bundled_network", None)
    run_cli("train clean.png --out m.st --from-scratch --patch-size 4 --max-iter 2 --tune 2")
    assert stm.load("m.st").tuning is not None


def test_joint_model_stores_its_degradation(run_cli):
    degradation = "--scale 2 --sampling stride --blur 1 --sigma 2"
    run_cli(f"train clean.png --out m.st {degradation} --max-iter 5")
    assert stm.load("m.st").sigma == pytest.approx(2 / 255)
    run_cli(f"degrade clean.png low.png {degradation}")
    run_cli("upscale low.png a.png --scale 2 --prior m.st")
    run_cli(f"upscale low.png b.png {degradation} --prior m.st")
    assert Path("a.png").read_bytes() == Path("b.png").read_bytes()
    assert float(run_cli("evaluate a.png clean.png").stdout.split()[-2]) > 27


def test_pairs_are_matched_by_name(run_cli, assert_fails):
    run_cli("degrade clean.png low/ --scale 2")
    report = run_cli(
        "train clean.png --low low --scale 2 --out m.st --max-iter 2 --validation clean.png"
    ).stderr
    assert stm.load("m.st").paired and "and blur" in report
    shutil.copy("clean.png", "other.png")
    assert_fails("train other.png --low low --scale 2 --out n.st", "no image named like other.png")


def test_zero_max_iter_only_tunes(run_cli, prior_path):
    run_cli(f"train clean.png --start {prior_path} --max-iter 0 --tune 2 --out m.st --logdir logs")
    tuned = stm.load("m.st")
    assert any(p.any() for p in tuned.tuning.parameters()) and list(Path("logs/tune").glob("events.*"))
    torch.testing.assert_close(tuned.model.state_dict(), stm.load(prior_path).model.state_dict())


@pytest.mark.parametrize("checks_before_interrupt", [0, 2], ids=["fit", "tune"])
def test_resumed_run_matches_uninterrupted_run(run_cli, monkeypatch, checks_before_interrupt):
    stm.images.write("small.png", load_photo(14))
    command = f"train small.png {SMALL_MODEL_OPTIONS} --tune 12"
    run_cli(f"{command} --out uninterrupted.st")
    steps, interrupt_at = [], checks_before_interrupt + 1

    def interrupt_training(record, options):
        steps.append(record.iteration)
        if len(steps) == interrupt_at:
            raise KeyboardInterrupt
        return 0

    monkeypatch.setattr(training, "_compute_progress", interrupt_training)
    run_cli(f"{command} --out resumed.st --checkpoint run.ckpt", exit_code=130)
    assert not Path("resumed.st").exists()
    run_cli(f"{command} --out resumed.st --checkpoint run.ckpt")
    assert steps == [10, 20, 10, 12]
    assert_same_model("uninterrupted.st", "resumed.st", atol=0, rtol=0)


def test_existing_model_requires_force(run_cli, assert_fails):
    Path("m.st").write_text("existing")
    assert_fails(f"train clean.png {SMALL_MODEL_OPTIONS} --out m.st", "--force")
    run_cli(f"train clean.png {SMALL_MODEL_OPTIONS} --out m.st --force")
    assert_fails("train clean.png --start m.st --out m.st --force", "would overwrite the input")
    assert_fails("train clean.png --out clean.png --force", "would overwrite the input")


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("clean.png --checkpoint m.st", "would overwrite the model"),
        ("clean.png --checkpoint nowhere/c", "no directory"),
        ("clean.png --logdir clean.png", "it is a file"),
        ("clean.png rows.npy", "one .npy"),
        ("clean.png broken.png", "broken.png"),
        ("clean.png --blur 5", "without --scale"),
        ("clean.png --scale 2 --colour", "joint model"),
        ("clean.png --scale 2 --structure diag", "--structure does not apply to a joint model"),
        ("clean.png --low clean.png", "--low needs --scale"),
        ("clean.png --colour", "colour images"),
        ("clean.png --patch-size 60", "smaller than"),
        ("clean.png --start grey --components 3", "--components does not apply with --start"),
        ("clean.png --max-iter 0", "--start"),
        ("rows.npy --tune 5", "need images"),
        ("rows.npy --start grey", "for images"),
        ("objects.npy", "array of numbers"),
        ("flat.npy", "n x d"),
    ],
)
def test_invalid_input_prints_one_error_line(assert_fails, rows, line, reason):
    Path("broken.png").write_text("no image")
    np.save("objects.npy", np.array([[{}]]))
    np.save("flat.npy", np.ones(5))
    assert_fails(f"train {line} --out m.st", reason)


def test_process_group_timeout_exceeds_one_hour(run_cli, rows, monkeypatch):
    timeouts = []
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setattr(training.dist, "init_process_group", lambda _, timeout: timeouts.append(timeout))
    monkeypatch.setattr(training.dist, "destroy_process_group", lambda: None)
    run_cli("train rows.npy --out m.st --components 1 --max-iter 1 --device cpu")
    assert timeouts[0].total_seconds() > 3600


def test_two_ranks_match_single_process(run_cli, rows):
    command = "train rows.npy --components 2 --method em --max-iter 5 --device cpu"
    run_cli(f"{command} --out one.st")
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    result = subprocess.run(
        [sys.executable, *f"{torchrun} --local-addr 127.0.0.1 -m stm {command} --out two.st".split()],
        capture_output=True,
        text=True,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"},
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("wrote two.st") == result.stderr.count("training on") == 1
    assert_same_model("one.st", "two.st", atol=1e-3, rtol=1e-3)
