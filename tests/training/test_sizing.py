"""The defaults and argument checks of `stm.model_for` and `stm.train`."""

from pathlib import Path

import pandas as pd
import pytest
import torch

import stm
from stm import api
from stm.training.tuning import tune
from tests.helpers import load_photo


@pytest.mark.parametrize(("row_count", "component_count"), [(20, 1), (650, 3), (100_000, 10)])
def test_table_gets_one_component_per_50_d_rows(row_count, component_count):
    model = stm.model_for(pd.DataFrame(torch.zeros(row_count, 4)))
    assert (type(model), model.n_components, model.dim) == (stm.StudentTMixture, component_count, 4)


@pytest.mark.parametrize(
    ("images", "options", "expected"),
    [
        (load_photo(), {}, (True, 200, 8, 1, 2)),
        (load_photo(colour=True), {}, (True, 200, 6, 3, 2)),
        ([load_photo(colour=True), load_photo()[0]], {}, (True, 200, 8, 1, 2)),
        (load_photo(128), {"from_scratch": True}, (False, 128**2 // (50 * 63), 8, 1, 2)),
        (load_photo(colour=True), {"n_components": 3, "colour": True}, (False, 3, 6, 3, 2)),
        (torch.rand(1, 1, 8, 32, 32), {"from_scratch": True}, (False, 2, 4, 1, 3)),
        (torch.rand(1, 1, 2, 64, 64), {"structure": "diag"}, (False, 2, 8, 1, 2)),
    ],
)
def test_prior_is_sized_for_its_images(images, options, expected):
    prior = stm.model_for(images, **options)
    assert (
        prior.has_default_density,
        prior.model.n_components,
        prior.size,
        prior.channels,
        prior.ndim,
    ) == expected
    assert prior.model.structure == options.get("structure", "full")


def test_pairs_get_joint_model():
    joint = stm.model_for([(load_photo(128), load_photo(64))], scale=2, paired=True)
    assert (joint.paired, joint.scale, joint.model.n_components) == (True, 2, 64**2 // (50 * 51))


@pytest.mark.parametrize(
    ("create_model", "options", "expected_steps"),
    [
        (stm.PatchPrior, {}, [30, 300]),
        (stm.PatchPrior, {"max_iter": 0, "tune": 7}, [7]),
        (lambda: stm.JointModel(2, 1), {}, [200]),
        (lambda: stm.JointModel(2, 1), {"max_seconds": 5}, [None]),
        (lambda: stm.JointModel(2, 1), {"method": "online"}, [None]),
        (lambda: stm.GaussianMixture(1, 1), {}, [None]),
    ],
)
def test_train_step_counts(monkeypatch, create_model, options, expected_steps):
    monkeypatch.setattr(api, "fit", lambda *_, max_iter, **__: max_iter)
    monkeypatch.setattr(tune, "tune", lambda *_, max_iter, **__: max_iter)
    assert stm.train(create_model(), load_photo(), **options) == expected_steps


def test_train_forwards_options_with_separate_paths_per_stage(monkeypatch):
    monkeypatch.setattr(api, "fit", lambda *_, **options: options)
    monkeypatch.setattr(tune, "tune", lambda *_, **options: options)
    common_options = {"sigma": 0.1, "validation": "held-out", "seed": 3, "callbacks": [print]}
    fitting, tuning = stm.train(
        stm.PatchPrior(), load_photo(), logdir="logs", checkpoint="run.ckpt", **common_options
    )
    assert fitting == common_options | {
        "logdir": "logs",
        "checkpoint": "run.ckpt",
        "max_iter": 30,
        "max_seconds": None,
    }
    tuning_options = {
        "logdir": Path("logs/tune"),
        "checkpoint": Path("run-tune.ckpt"),
        "max_iter": 300,
        "inherit": True,
    }
    assert tuning == common_options | tuning_options


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: stm.model_for(torch.zeros(9, 2), patch_size=4), "to an array"),
        (lambda: stm.model_for(torch.zeros(9, 2), family="laplace"), "student-t"),
        (lambda: stm.model_for(torch.zeros(9, 2), n_components=0), "n_components"),
        (lambda: stm.model_for(torch.zeros(9)), "expected rows"),
        (lambda: stm.model_for(load_photo(), sigma=0.1), "without `scale`"),
        (lambda: stm.train(stm.GaussianMixture(1, 2), torch.zeros(9, 2), tune=3), "needs an image model"),
        (lambda: stm.train(stm.JointModel(2, 1), load_photo(), max_iter=0), "skips the fit"),
        (lambda: stm.train(stm.PatchPrior(), load_photo(), from_scratch=True), "bundled"),
        (
            lambda: stm.train(
                stm.PatchPrior(stm.GaussianMixture(1, 3)), load_photo(), from_scratch=True, sigma=1
            ),
            "bundled",
        ),
    ],
)
def test_invalid_or_ineffective_option_is_rejected(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
