"""Resumed and distributed runs."""

import copy
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import stm
from tests.fitting.test_own_loop import run_data_parallel_loop
from tests.helpers import fit_small_prior, load_photo, make_random_model

REPOSITORY_ROOT = Path(__file__).parents[2]
OPTIONS = {"max_iter": 30, "tol": 0, "batch_size": 300, "estimator": "sarah"}


def sample_rows():
    return make_random_model(3, 3, 3.0).sample(1500, torch.Generator().manual_seed(0))


def make_interrupt_callback(iteration):
    def callback(model, record):
        if record.iteration >= iteration:
            raise KeyboardInterrupt

    return callback


def make_recording_callbacks(iterations):
    return [lambda _, record: iterations.append(record.iteration)]


def run_fit(method, data=None, **options):
    model = stm.StudentTMixture(3, 3).double()
    result = stm.fit(model, sample_rows() if data is None else data, method, **OPTIONS | options)
    return model.state_dict(), [
        (record.log_likelihood, record.held_out_log_likelihood or 0) for record in result.history
    ]


@pytest.mark.parametrize("method", ["em", "online", "ipalm", "ispring"])
def test_resumed_fit_equals_uninterrupted_fit(method, tmp_path):
    options = {"checkpoint": tmp_path / "run", "validation": sample_rows()[:100]}
    with pytest.raises(KeyboardInterrupt):
        run_fit(method, callbacks=[make_interrupt_callback(20)], **options)
    iterations = []
    resumed = run_fit(method, callbacks=make_recording_callbacks(iterations), **options)
    assert iterations[0] > 20
    torch.testing.assert_close(resumed, run_fit(method, validation=sample_rows()[:100]), rtol=0, atol=0)


def test_fit_resumes_after_sigkill(tmp_path):
    script = f"""
import os, signal, torch
from tests.fitting.test_runs import run_fit
torch.set_num_threads({torch.get_num_threads()})  # rounding depends on it
kill = lambda _, record: record.iteration == 20 and os.kill(os.getpid(), signal.SIGKILL)
run_fit("ispring", checkpoint={str(tmp_path / "run")!r}, callbacks=[kill])
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=REPOSITORY_ROOT).returncode == -signal.SIGKILL
    iterations = []
    resumed = run_fit("ispring", checkpoint=tmp_path / "run", callbacks=make_recording_callbacks(iterations))
    assert iterations in ([20, 30], [30])  # depending on whether step 20 was saved before the signal
    torch.testing.assert_close(resumed, run_fit("ispring"), rtol=0, atol=0)


def test_resumed_tuning_equals_uninterrupted_tuning(tmp_path):
    def run_tuning(**options):
        prior = fit_small_prior()
        stm.tune(prior, load_photo(32), max_iter=12, batch_size=1, **options)
        return prior.state_dict()

    with pytest.raises(KeyboardInterrupt):
        run_tuning(checkpoint=tmp_path / "run", callbacks=[make_interrupt_callback(10)])
    iterations = []
    resumed = run_tuning(checkpoint=tmp_path / "run", callbacks=make_recording_callbacks(iterations))
    assert iterations == [12]
    torch.testing.assert_close(resumed, run_tuning(), rtol=0, atol=0)


def test_resumed_fit_rebases_gate_like_uninterrupted_fit(tmp_path):
    gated_prior = fit_small_prior()
    stm.tune(gated_prior, load_photo(32), max_iter=2, batch_size=1)

    def run_refit(**options):
        prior = copy.deepcopy(gated_prior)
        stm.fit(prior, load_photo(32, top=300), "em", sigma=0, max_iter=4, tol=0, **options)
        return prior.state_dict()

    with pytest.raises(KeyboardInterrupt):
        run_refit(checkpoint=tmp_path / "run", callbacks=[make_interrupt_callback(2)])
    torch.testing.assert_close(run_refit(checkpoint=tmp_path / "run"), run_refit(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"), [({"seed": 1}, "seed"), ({"data": sample_rows() + 1}, "dataset")]
)
def test_mismatched_checkpoint_is_rejected_and_unchanged(tmp_path, change, message):
    run_fit("em", checkpoint=tmp_path / "run", max_iter=2)
    before = (tmp_path / "run").read_bytes()
    with pytest.raises(ValueError, match=message):
        run_fit("em", checkpoint=tmp_path / "run", **change)
    assert (tmp_path / "run").read_bytes() == before


def test_auto_arguments_use_checkpoint_values(tmp_path):
    options = {"checkpoint": tmp_path / "run", "batch_size": 50}
    run_fit("online", max_iter=10, **options | {"estimator": "minibatch"})
    iterations = []
    resumed = run_fit(
        "auto", callbacks=make_recording_callbacks(iterations), **options | {"estimator": "auto"}
    )
    assert iterations == [20, 30]
    torch.testing.assert_close(resumed, run_fit("online", batch_size=50), rtol=0, atol=0)


def test_checkpoint_path_of_model_file_is_rejected(tmp_path):
    stm.save(stm.GaussianMixture(1, 1), tmp_path / "model")
    with pytest.raises(ValueError, match="not an stm checkpoint"):
        run_fit("em", checkpoint=tmp_path / "model")


def run_distributed_fits(directory, shard, rank=None):
    weights = torch.arange(1500.0) % 3
    data = {"data": sample_rows()[shard], "validation": sample_rows()[shard][::3]}
    runs = {
        method: run_fit(method, **data, checkpoint=directory / method)
        for method in ("em", "online", "ispring")
    }
    return runs | {
        "own loop": run_data_parallel_loop(rank),
        "weighted": run_fit("em", **data, weights=4 * weights[shard]),
    }


def test_two_ranks_with_uneven_shards_match_one_process(tmp_path):
    script = f"""
import sys, pathlib, torch.distributed.nn  # before the group exists: see docs/training.md
from tests.fitting.test_runs import run_distributed_fits
rank, directory = int(sys.argv[1]), pathlib.Path({str(tmp_path)!r})
torch.distributed.init_process_group("gloo", (directory / "store").as_uri(), rank=rank, world_size=2)
shard = [slice(300), slice(300, None)][rank]
torch.save(run_distributed_fits(directory, shard, rank), directory / f"rank{{rank}}")
torch.distributed.destroy_process_group()
"""
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "OMP_NUM_THREADS": "1",
    }
    processes = [
        subprocess.Popen([sys.executable, "-c", script, rank], cwd=REPOSITORY_ROOT, env=environment)
        for rank in "01"
    ]
    try:
        assert [process.wait(timeout=200) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    (tmp_path / "single_process").mkdir()
    first, second = (torch.load(tmp_path / f"rank{rank}") for rank in "01")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(
        first, run_distributed_fits(tmp_path / "single_process", slice(None)), rtol=1e-6, atol=1e-6
    )
