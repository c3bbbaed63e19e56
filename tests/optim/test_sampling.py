"""Minibatch indices, on both sides of the size from which they are drawn by sorting."""

import numpy as np
import pytest
from scipy.stats import chisquare

from stm.numerics import sampling


@pytest.mark.parametrize(("population", "size"), [(10, 10), (1000, 50), (300_000, 70_000), (2**33, 2**16)])
def test_indices_are_distinct_sorted_and_in_range(population, size):
    indices = sampling.draw_indices(np.random.default_rng(0), population, size)
    assert len(indices) == size and (indices.diff() > 0).all()
    assert indices[0] >= 0 and 0.9 * (population - 1) <= indices[-1] < population


def test_sorted_draws_are_uniform(monkeypatch):
    monkeypatch.setattr(sampling, "_MIN_SORTED_SIZE", 1)
    generator = np.random.default_rng(0)
    indices = np.concatenate([sampling.draw_indices(generator, 40, 10).numpy() for _ in range(1000)])
    assert chisquare(np.bincount(indices, minlength=40)).pvalue > 0.01
