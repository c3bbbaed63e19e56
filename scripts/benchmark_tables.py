"""Compare default fits of tables with scikit-learn and studenttmixture. Needs the `peers` extra.

python scripts/benchmark_tables.py DATA [clusters] [small] [diagonal] [embeddings] [anomalies] [--quick]
"""

from itertools import product

import numpy as np
import torch
from protocols import run_parts, time_call
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score, roc_auc_score
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import train_test_split
from sklearn.neighbors import NearestNeighbors

import stm


def read_tables(data_directory, name="tables"):
    """Yield each table's name, rows and classes."""
    for path in sorted((data_directory / name).glob("*.csv")):
        cells = np.loadtxt(path, str, delimiter=",", skiprows=1)
        yield path.stem, cells[:, :-1].astype(float), np.unique(cells[:, -1], return_inverse=True)[1]


def split_rows(x, classes, seed):
    return train_test_split(x, train_size=0.7, stratify=classes, random_state=seed)


def dequantise_rows(x, all_rows, seed):
    """Add uniform noise of each column's quantisation step, since a density is unbounded on tied values."""
    gaps = (np.diff(np.unique(column)) for column in all_rows.T)
    steps = np.array([np.median(gap) if len(gap) else 0.0 for gap in gaps])
    return x + steps * np.random.default_rng(seed).uniform(-0.5, 0.5, x.shape)


class StmEstimator:
    """A default `stm.fit` with the peers' `predict` and `score` methods."""

    max_reporting_error = 0.0  # Over all fits: |reported likelihood - the returned model's|, in nats.

    def __init__(self, family, x, component_count, seed, **options):
        self.model = family(component_count, x.shape[1], **options)
        self.reported_log_likelihood = stm.fit(self.model, x, seed=seed).log_likelihood

    def record_reporting_error(self, x):
        StmEstimator.max_reporting_error = max(
            StmEstimator.max_reporting_error, abs(self.reported_log_likelihood - self.score(x))
        )
        return self

    def predict(self, x):
        return self.model.predict(x).numpy()

    @torch.no_grad()
    def score(self, x):
        return self.model.log_prob(x).double().mean().item()


def benchmark_clustering(data_directory, seeds):
    from studenttmixture import EMStudentMixture

    def fit_student_t_peer(x, component_count, seed):
        peer = EMStudentMixture(component_count, random_state=seed)
        peer.fit(x)
        return peer

    fit_functions = {
        "stm, Student-t": lambda x, component_count, seed: StmEstimator(
            stm.StudentTMixture, x, component_count, seed
        ).record_reporting_error(x),
        "studenttmixture": fit_student_t_peer,
        "stm, Gaussian": lambda x, component_count, seed: StmEstimator(
            stm.GaussianMixture, x, component_count, seed
        ).record_reporting_error(x),
        "scikit-learn": lambda x, component_count, seed: GaussianMixture(
            component_count, random_state=seed
        ).fit(x),
    }

    def compute_metrics(fit_function, x, classes, seed):
        training_rows, held_out = split_rows(x, classes, seed)
        model = fit_function(training_rows, classes.max() + 1, seed)
        rand_index = adjusted_rand_score(classes, model.predict(x))
        return rand_index, model.score(held_out), model.score(dequantise_rows(held_out, x, seed))

    def print_row(name, results):
        print(
            f"| {name} | " + " | ".join("{:.3f} / {:.2f} / {:.2f}".format(*r) for r in results) + " |",
            flush=True,
        )

    print("| ARI / held-out nats / the same, dequantised | " + " | ".join(fit_functions) + " |")
    results = []
    for name, x, classes in read_tables(data_directory):
        results.append(
            [
                np.mean([compute_metrics(f, x, classes, seed) for seed in seeds], 0)
                for f in fit_functions.values()
            ]
        )
        print_row(name, results[-1])
    print_row("mean", np.mean(results, 0))


def benchmark_small_tables(data_directory, seeds):
    ratios = []
    for name, x, classes in read_tables(data_directory):
        component_count, seconds = classes.max() + 1, np.zeros(2)
        for seed in seeds:
            training_rows, peer = (
                split_rows(x, classes, seed)[0],
                GaussianMixture(component_count, n_init=10, random_state=seed),
            )
            jobs = (
                (StmEstimator, stm.GaussianMixture, training_rows, component_count, seed),
                (peer.fit, training_rows),
            )
            seconds += [min(time_call(*job)[1] for _ in range(2)) / len(seeds) for job in jobs]
        ratios.append(seconds[1] / seconds[0])
        print(
            f"| {name} | {seconds[0]:.3f} s | ten starts of the peer {seconds[1]:.3f} s | {ratios[-1]:.1f}× |"
        )
    print(f"| geometric mean | | | {np.exp(np.log(ratios).mean()):.1f}× |", flush=True)


def benchmark_diagonal(data_directory, seeds):
    """n = 50,000, d = 256, K = 64, with separated and with overlapping clusters."""
    for (mean_scale, log_deviation_scale), seed in product(((1.0, 0.25), (0.3, 0.0), (0.2, 0.0)), seeds[:3]):
        rng = np.random.default_rng(seed)
        means = mean_scale * rng.normal(size=(64, 256))
        deviations = np.exp(log_deviation_scale * rng.normal(size=(64, 256)))
        labels = rng.integers(64, size=60_000)
        rows = (means[labels] + deviations[labels] * rng.normal(size=(60_000, 256))).astype(np.float32)
        x, held_out = rows[:50_000], rows[50_000:]
        estimator, seconds = time_call(
            lambda x=x: StmEstimator(stm.GaussianMixture, x, 64, 0, structure="diag")
        )
        peer, peer_seconds = time_call(GaussianMixture(64, covariance_type="diag", random_state=0).fit, x)
        print(
            f"| diagonal, means spread by {mean_scale}, seed {seed} "
            f"| {seconds:.2f} s, {estimator.record_reporting_error(x).score(held_out):.2f} held-out nats "
            f"| scikit-learn {peer_seconds:.2f} s, {peer.score(held_out):.2f} "
            f"| {peer_seconds / seconds:.1f}× |",
            flush=True,
        )


def read_embeddings(data_directory):
    with np.load(data_directory / "embeddings.npz") as file:
        x, classes = sorted(file.values(), key=np.ndim, reverse=True)
    return x.astype(float), classes


def benchmark_embeddings(data_directory, seeds):
    x, classes = read_embeddings(data_directory)
    fit_functions = {
        f"stm, low-rank {family.kind}": lambda x, seed, family=family: StmEstimator(
            family, x, 10, seed, structure="low-rank"
        ).record_reporting_error(x)
        for family in (stm.StudentTMixture, stm.GaussianMixture)
    } | {
        f"scikit-learn, {structure}": lambda x, seed, structure=structure: GaussianMixture(
            10, covariance_type=structure, random_state=seed
        ).fit(x)
        for structure in ("full", "tied", "diag", "spherical")
    }
    for name, fit_function in fit_functions.items():
        results = []
        for seed in seeds[:3]:
            training_rows, held_out = split_rows(x, classes, seed)
            model, seconds = time_call(fit_function, training_rows, seed)
            results.append((adjusted_rand_score(classes, model.predict(x)), model.score(held_out), seconds))
        print(
            "| {} | ARI {:.3f} | {:.1f} held-out nats | {:.1f} s |".format(name, *np.mean(results, 0)),
            flush=True,
        )


def benchmark_anomalies(data_directory, seeds):
    """Digits 0 to 5 are normal. Each function returns the anomaly scores of `rows`."""

    def score_with_stm(normal, rows):  # The recipe of docs/guides/anomalies.md.
        model = stm.StudentTMixture(6, normal.shape[1], structure="low-rank")
        stm.fit(model, normal, floor=0.3 * normal.var(0).mean())
        return -model.log_prob(rows).detach().numpy()

    def score_with_neighbours(normal, rows):
        return NearestNeighbors(n_neighbors=5).fit(normal).kneighbors(rows)[0].mean(1)

    def score_with_pca(normal, rows):
        return -PCA(64, random_state=0).fit(normal).score_samples(rows)

    def score_with_sklearn(normal, rows):
        return (
            -GaussianMixture(6, reg_covar=0.3 * normal.var(0).mean(), random_state=0)
            .fit(normal)
            .score_samples(rows)
        )

    score_functions = {
        "stm": score_with_stm,
        "nearest neighbours": score_with_neighbours,
        "PCA": score_with_pca,
        "scikit-learn, with the same floor": score_with_sklearn,
    }
    x, classes = read_embeddings(data_directory)
    tables = x / np.linalg.norm(x, axis=1, keepdims=True), x

    def compute_auroc(score_function, table, seed):
        training, held_out = split_rows(np.arange(len(table)), classes, seed)
        scores = score_function(table[training[classes[training] <= 5]], table[held_out])
        return roc_auc_score(classes[held_out] > 5, scores)

    print("| AUROC | Rows of unit length | Rows as given |")
    for name, function in score_functions.items():
        results = (np.mean([compute_auroc(function, table, seed) for seed in seeds[:3]]) for table in tables)
        print("| {} | {:.3f} | {:.3f} |".format(name, *results), flush=True)


if __name__ == "__main__":
    run_parts(
        __doc__,
        {
            "clusters": benchmark_clustering,
            "small": benchmark_small_tables,
            "diagonal": benchmark_diagonal,
            "embeddings": benchmark_embeddings,
            "anomalies": benchmark_anomalies,
        },
        seed_count=5,
    )
    print(f"Reported and returned likelihoods differ by at most {StmEstimator.max_reporting_error:.1e} nats.")
