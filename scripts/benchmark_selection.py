"""Compare `stm.select_mixture` with a loop over scikit-learn's mixtures, when K is unknown.

python scripts/benchmark_selection.py DATA [tables] [more_tables] [synthetic] [--quick]
"""

from functools import partial

import numpy as np
from benchmark_missing import read_standardised_tables
from protocols import run_parts, time_call
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

import stm

PEER_MAX_COMPONENTS = 10
PEER_STRUCTURES = "full", "tied", "diag"


def select_with_stm(x, seed):
    return stm.select_mixture(x, seed=seed).model


def select_with_sklearn(x, seed):
    models = (
        GaussianMixture(count, covariance_type=structure, random_state=seed).fit(x)
        for count in range(1, PEER_MAX_COMPONENTS + 1)
        for structure in PEER_STRUCTURES
    )
    return min(models, key=lambda model: model.bic(x))


def compare_selections(tables, seeds):
    def measure_selection(select, x, classes, seed):
        model, seconds = time_call(select, x, seed)
        return model.n_components, adjusted_rand_score(classes, model.predict(x)), seconds

    def print_row(name, results):
        cells = (f"K {count:.1f}, ARI {index:.3f}, {seconds:.2f} s" for count, index, seconds in results)
        print(f"| {name} | {' | '.join(cells)} | {results[1, 2] / results[0, 2]:.1f}× |", flush=True)

    print("| Table | stm | scikit-learn, by BIC | Speed |")
    select_with_stm(np.random.default_rng(0).normal(size=(50, 2)), 0)  # imports
    results = []
    for name, x, classes in tables:
        selectors = select_with_stm, select_with_sklearn
        runs = [[measure_selection(select, x, classes, seed) for select in selectors] for seed in seeds]
        results.append(np.mean(runs, 0))
        print_row(f"{name}, K {classes.max() + 1}", results[-1])
    print_row("mean", np.mean(results, 0))


def benchmark_tables(name, data_directory, seeds):
    tables = read_standardised_tables(data_directory, name)
    compare_selections((table for table in tables if table[0] != "digits"), seeds)


def benchmark_synthetic(data_directory, seeds):
    """Gaussian clusters, each with its own random linear distortion."""

    def draw_table(row_count, dim, count):
        x, classes, centres = make_blobs(row_count, dim, centers=count, random_state=0, return_centers=True)
        distortions = np.eye(dim) + np.random.default_rng(0).normal(size=(count, dim, dim)) / dim**0.5 / 2
        x = centres[classes] + np.einsum("nij,nj->ni", distortions[classes], x - centres[classes])
        return f"{row_count:,} × {dim}", x, classes

    shapes = (300, 3, 1), (2000, 5, 8), (5000, 10, 10), (50_000, 16, 5)
    compare_selections((draw_table(*shape) for shape in shapes), seeds[:1])


if __name__ == "__main__":
    parts = {
        "tables": partial(benchmark_tables, "tables"),
        "more_tables": partial(benchmark_tables, "more-tables"),
        "synthetic": benchmark_synthetic,
    }
    run_parts(__doc__, parts, seed_count=5)
