"""Every public function, module and command gives the CPU's results on other devices."""

from functools import cache

import numpy as np
import pytest
from torch.utils._pytree import tree_flatten

import stm
from tests.devices import image_cases, mixture_cases  # noqa: F401  (which fill CASES)
from tests.devices.cases import CASES
from tests.devices.running import run_on_device


@cache
def compute_cpu_result(name):
    return run_on_device("cpu", CASES[name].function)


@pytest.mark.parametrize("name", CASES)
def test_device_result_matches_cpu(name, run):
    (actual, layout), (expected, expected_layout) = map(
        tree_flatten, (run(CASES[name].function), compute_cpu_result(name))
    )
    assert layout == expected_layout and actual
    for index, pair in enumerate(zip(actual, expected, strict=True)):
        actual_array, expected_array = (np.asarray(t.numpy() if hasattr(t, "numpy") else t) for t in pair)
        assert (actual_array.shape, actual_array.dtype) == (expected_array.shape, expected_array.dtype), (
            f"result {index}"
        )
        error, norm = (
            np.linalg.norm(t)
            for t in (actual_array.astype(float) - expected_array, expected_array.astype(float))
        )
        assert error <= CASES[name].tolerance * norm, (
            f"result {index} has a relative error of {error / norm:.2g}"
        )


def test_every_public_name_has_a_case():
    from typer.main import get_command

    from stm.cli import app

    commands = get_command(app).commands.items()
    public = {f"stm-{name}" for name, command in commands if any(p.name == "device" for p in command.params)}
    public |= {*stm.__all__, *stm.operators.__all__, *stm.optim.__all__, *stm.optim.prox.__all__}
    abstract = {"AlternatingOptimizer", "Geometry", "prox"}
    assert public - abstract <= {name for case in CASES.values() for name in case.covers}
