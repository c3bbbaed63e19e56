"""The table of calls that must give the CPU's results on every device."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple


class Case(NamedTuple):
    function: Callable  # takes a device, and returns tensors on it and plain values
    tolerance: float  # for the error of each result, relative to its norm
    covers: tuple[str, ...]  # public names and commands


CASES: dict[str, Case] = {}


def register_case(covers="", tolerance=1e-4, variants=(None,)):
    """Add `function(device)` to CASES, or `function(device, variant)` for each of `variants`."""

    def register(function):
        for variant in variants:
            name = function.__name__ if variant is None else f"{function.__name__}-{variant}"
            call = function if variant is None else partial(_call_with_variant, function, variant)
            CASES[name] = Case(call, tolerance, tuple(covers.split()))
        return function

    return register


def _call_with_variant(function, variant, device):
    return function(device, variant)
