"""Measure iSPRING's likelihood in `stm.fit` and custom loops, `partial_fit`, and batches of small mixtures.

python scripts/benchmark_loops.py DATA [final] [patches] [tables] [loaders] [stream] [auto] [batch] [--quick]
"""

import copy
from itertools import product

import numpy as np
import torch
from benchmark_tables import read_tables, split_rows
from protocols import run_parts, time_call
from race import compute_mean_log_prob, create_patch_problem
from sklearn.mixture import GaussianMixture

import stm


def run_custom_loop(model, x, seed):
    stm.initialise(model, x, seed=seed)
    optimizer = stm.optim.ISPRING(model.blocks(), n_samples=len(x), batch_size=4096)
    for _ in range(400):
        optimizer.step(lambda rows: -model.log_prob(x[rows]).mean())


def compute_custom_loop_gains(model, x, held_out, seed):
    """Return the gains in nats over a default `stm.fit`, on `x` and on `held_out`."""
    fitted = copy.deepcopy(model)
    stm.fit(fitted, x, seed=seed)
    run_custom_loop(model, x, seed)
    return [
        compute_mean_log_prob(model, rows) - compute_mean_log_prob(fitted, rows) for rows in (x, held_out)
    ]


def benchmark_final_likelihood(data_directory, seeds):
    for seed in seeds:
        initial_model, x, held_out, _ = create_patch_problem(data_directory, seed, 200_000, 20)
        stm.initialise(initial_model, x, seed=seed)
        for method in ("auto", "em"):
            result, seconds = time_call(stm.fit, model := copy.deepcopy(initial_model), x, method)
            nats = compute_mean_log_prob(model, held_out)
            print(f"| seed {seed} | {result.method} | {nats:.3f} nats | {seconds:.0f} s |")


def benchmark_patches(data_directory, seeds):
    for seed in seeds:
        _, x, held_out, _ = create_patch_problem(data_directory, seed, 100_000, size=5)
        gains = compute_custom_loop_gains(stm.StudentTMixture(12, 24), x, held_out, seed)
        print(
            "| custom loop minus fit, 5×5 patches | {:+.3f} | {:+.3f} held out |".format(*gains), flush=True
        )


def benchmark_tables(data_directory, seeds):
    for name, x, classes in read_tables(data_directory):
        gains = []
        for seed in seeds:
            model = stm.StudentTMixture(classes.max() + 1, x.shape[1])
            gains.append(
                compute_custom_loop_gains(model, *map(torch.tensor, split_rows(x, classes, seed)), seed)
            )
        print("| custom loop minus fit, {} | {:+.3f} | {:+.3f} held out |".format(name, *np.mean(gains, 0)))


def draw_sorted_rows(row_count, component_count, dim, spread, seed):
    """Return rows of a random Student-t mixture, sorted by component."""
    torch.manual_seed(seed)
    roots = torch.eye(dim) + 0.2 * torch.randn(component_count, dim, dim)
    means, ones = spread * torch.randn(component_count, dim), torch.ones(component_count)
    truth = stm.StudentTMixture.from_parameters(ones, means, roots @ roots.mT, 6 * ones)
    x, labels = truth.mixture().detach().sample_with_labels(row_count)
    return x.float()[labels.argsort()]


def benchmark_loaders(data_directory, seeds):
    """The guide's DataLoader loop for ten epochs, on 4,097 rows with d = 8 and K = 5."""
    for seed in seeds:
        x, initial_model = draw_sorted_rows(4097, 5, 8, 1.5, seed), stm.StudentTMixture(5, 8)
        stm.initialise(initial_model, x, seed=seed)
        expected = stm.fit(copy.deepcopy(initial_model), x).log_likelihood
        for batch_size, shuffle in product((1024, 64), (True, False)):
            model = copy.deepcopy(initial_model)
            optimizer = stm.optim.ISPRING(model.blocks(), batch_size=batch_size)
            for _ in range(10):
                for batch in torch.utils.data.DataLoader(x, batch_size, shuffle):
                    optimizer.step(lambda model=model, batch=batch: -model.log_prob(batch).mean())
            order, gain = "shuffled" if shuffle else "sorted", compute_mean_log_prob(model, x) - expected
            print(f"| loop minus fit, {order} batches of {batch_size} | {gain:+.3f} |", flush=True)


def fit_stream(model, x):
    for chunk in x.split(10_000):
        stm.partial_fit(model, chunk)


def benchmark_stream(data_directory, seeds):
    """One pass of `partial_fit` over 2,000,000 rows in chunks of 10,000, beside `fit` on all of them."""
    for seed in seeds:
        x = draw_sorted_rows(2_000_000, 10, 16, 1.0, seed)
        _, patches, held_out, _ = create_patch_problem(data_directory, seed)
        problems = {
            "sorted rows, K = 10": (stm.StudentTMixture(10, 16), x, x[::40]),
            "shuffled rows, K = 10": (stm.StudentTMixture(10, 16), x[torch.randperm(len(x))], x[::40]),
            "patches, K = 20": (stm.StudentTMixture(20, 63, zero_mean=True), patches, held_out),
        }
        for name, (model, rows, scored_rows) in problems.items():
            fit_seconds = time_call(stm.fit, fitted := copy.deepcopy(model), rows)[1]
            seconds = time_call(fit_stream, model, rows)[1]
            gain = compute_mean_log_prob(model, scored_rows) - compute_mean_log_prob(fitted, scored_rows)
            print(f"| {name} | {gain:+.3f} nats | {seconds:.0f} s | fit {fit_seconds:.0f} s |", flush=True)


def benchmark_auto(data_directory, seeds):
    """500,000 rows with d = 16 and K = 10."""
    for seed, method in product(seeds, ("auto", "mmf", "ispring")):
        x = draw_sorted_rows(500_000, 10, 16, 3.0, seed)
        result, seconds = time_call(stm.fit, stm.StudentTMixture(10, 16), x, method)
        print(f"| {method} ({result.method}) | {result.log_likelihood:.3f} nats | {seconds:.1f} s |")


def benchmark_batch(data_directory, seeds):
    """1,000 Gaussian mixtures with d = 2 and K = 3."""
    for row_count, seed in product((50, 200), seeds):
        torch.manual_seed(seed)
        x = torch.randn(row_count, 1000, 2) + 4 * torch.randn(3, 1000, 2)[torch.arange(row_count) % 3]
        runs = [time_call(stm.fit, stm.GaussianMixture(3, 2, batch_shape=[1000]), x) for _ in range(3)]
        result, seconds = min(runs, key=lambda run: run[1])
        datasets = x.transpose(0, 1).contiguous().numpy()
        peers = [time_call(GaussianMixture(3, random_state=seed).fit, rows) for rows in datasets]
        peer_nats = np.mean([peer.score(rows) for (peer, _), rows in zip(peers, datasets, strict=True)])
        peer_seconds = sum(duration for _, duration in peers)
        print(
            f"| 1,000 mixtures of {row_count} rows | {seconds:.2f} s, {result.log_likelihood:.3f} nats "
            f"| scikit-learn {peer_seconds:.2f} s, {peer_nats:.3f} nats | {peer_seconds / seconds:.1f}× |"
        )


if __name__ == "__main__":
    run_parts(
        __doc__,
        {
            "final": benchmark_final_likelihood,
            "patches": benchmark_patches,
            "tables": benchmark_tables,
            "loaders": benchmark_loaders,
            "stream": benchmark_stream,
            "auto": benchmark_auto,
            "batch": benchmark_batch,
        },
        seed_count=3,
    )
