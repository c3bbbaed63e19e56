"""Compare default fits of incomplete tables, and the classifier, with scikit-learn. Needs the `peers` extra.

python scripts/benchmark_missing.py DATA [tables] [large] [classifier] [more-tables] [--quick]
"""

import resource
from functools import partial

import numpy as np
from benchmark_tables import read_tables
from protocols import read_clock, run_parts, time_call
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.impute import IterativeImputer
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import train_test_split

import stm
from stm.sklearn import MixtureClassifier


def read_standardised_tables(data_directory, directory_name="tables"):
    for name, x, classes in read_tables(data_directory, directory_name):
        yield name, (x - x.mean(0)) / np.where(x.std(0) > 0, x.std(0), 1), classes


def remove_cells(x, fraction, seed):
    return np.where(np.random.default_rng(seed).random(x.shape) < fraction, np.nan, x)


def cluster_with_stm(family, x, component_count, seed):
    """Return the clusters and the imputed rows."""
    model = family(component_count, x.shape[1])
    stm.fit(model, x, seed=seed)
    return model.predict(x).numpy(), model.impute(x).detach().numpy()


def cluster_with_peer(x, component_count, seed):
    imputed = IterativeImputer(random_state=seed).fit_transform(x)
    return GaussianMixture(component_count, n_init=10, random_state=seed).fit_predict(imputed), imputed


def print_row(name, results):
    cells = (" / ".join(f"{value:.3f}" for value in result) for result in results)
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def benchmark_tables(directory_name, data_directory, seeds):
    methods = {
        "stm, Student-t": partial(cluster_with_stm, stm.StudentTMixture),
        "stm, Gaussian": partial(cluster_with_stm, stm.GaussianMixture),
        "IterativeImputer, ten starts": cluster_with_peer,
    }

    def compute_metrics(method, x, classes, seed):
        incomplete = remove_cells(x, 0.2, seed)
        (clusters, imputed), seconds = time_call(method, incomplete, classes.max() + 1, seed)
        error = np.sqrt(np.mean((imputed - x)[np.isnan(incomplete)] ** 2))
        return adjusted_rand_score(classes, clusters), error, seconds

    print(f"| 20% missing: ARI / error of imputed cells / seconds | {' | '.join(methods)} |")
    results = []
    for name, x, classes in read_standardised_tables(data_directory, directory_name):
        if name != "digits":
            results.append(
                [
                    np.mean([compute_metrics(f, x, classes, seed) for seed in seeds], 0)
                    for f in methods.values()
                ]
            )
            print_row(name, results[-1])
    print_row("mean", np.mean(results, 0))


def benchmark_large_table(data_directory, seeds):
    """200,000 × 30 with 10% missing and K = 10, for separated and for overlapping clusters."""

    def time_iteration(x):
        times = []
        callbacks = [lambda *_: times.append(read_clock())]
        stm.fit(stm.StudentTMixture(10, 30), x, "mmf", max_iter=6, tol=0, callbacks=callbacks)
        return np.diff(times).mean()

    peak_megabytes = 0
    for mean_scale in (0.3, 3.0):
        rng = np.random.default_rng(0)
        x = rng.standard_normal((200_000, 30), dtype=np.float32)
        for k in range(10):
            x[k::10] = x[k::10] @ (np.eye(30) + 0.1 * rng.normal(size=(30, 30))) + mean_scale * rng.normal(
                size=30
            )
        seconds = time_iteration(remove_cells(x, 0.1, 0))
        peak_megabytes = peak_megabytes or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        complete_seconds = time_iteration(x)
        print(
            f"| means spread by {mean_scale} | {seconds:.2f} s | complete {complete_seconds:.2f} s "
            f"| {seconds / complete_seconds:.1f}× |",
            flush=True,
        )
    print(f"| peak memory of the process after the first fit | {peak_megabytes:.0f} MB |")


def benchmark_classifier(data_directory, seeds):
    """Held-out accuracy. The peers get IterativeImputer's rows, and only the labelled ones."""
    peers = {
        "LDA": LinearDiscriminantAnalysis(),
        "QDA": QuadraticDiscriminantAnalysis(solver="eigen", shrinkage=0.01),
    }

    def compute_accuracies(x, classes, seed, missing_fraction, labelled_fraction):
        x = remove_cells(x, missing_fraction, seed)
        x, held_out, y, expected = train_test_split(
            x, classes, train_size=0.7, stratify=classes, random_state=seed
        )
        is_labelled = np.ones(len(y), dtype=bool)
        for label in np.unique(y):
            indices = np.flatnonzero(y == label)
            is_labelled[indices[max(3, round(labelled_fraction * len(indices))) :]] = False
        ours = MixtureClassifier(random_state=seed).fit(x, np.where(is_labelled, y, -1))
        if missing_fraction:
            imputer = IterativeImputer(random_state=seed).fit(x)
            x, imputed = imputer.transform(x), imputer.transform(held_out)
        scores = [
            peer.fit(x[is_labelled], y[is_labelled]).score(
                imputed if missing_fraction else held_out, expected
            )
            for peer in peers.values()
        ]
        return ours.score(held_out, expected), *scores

    settings = {"complete": (0.0, 1.0), "20% missing": (0.2, 1.0), "10% labelled": (0.0, 0.1)}
    print(f"| accuracy: stm / {' / '.join(peers)} | {' | '.join(settings)} |")
    results = []
    for name, x, classes in read_standardised_tables(data_directory):
        if name != "digits":
            results.append(
                [
                    np.mean([compute_accuracies(x, classes, seed, *s) for seed in seeds], 0)
                    for s in settings.values()
                ]
            )
            print_row(name, results[-1])
    print_row("mean", np.mean(results, 0))


if __name__ == "__main__":
    parts = {
        "tables": partial(benchmark_tables, "tables"),
        "large": benchmark_large_table,
        "classifier": benchmark_classifier,
        "more-tables": partial(benchmark_tables, "more-tables"),
    }
    run_parts(__doc__, parts, seed_count=5)
