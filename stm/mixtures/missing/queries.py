"""The queries of `MixtureModel` for rows (..., n, d) that may hold NaN. All are differentiable."""

from collections.abc import Callable
from functools import wraps

import torch
from torch import Tensor

from stm.mixtures.missing.marginals import ChunkScores, create_marginals
from stm.mixtures.mixture import Mixture
from stm.numerics.backward import with_exact_products
from stm.numerics.linalg import can_read_without_sync, is_traced, use_full_precision

type Query = Callable[[Mixture, Tensor], Tensor]


def has_missing_values(x: Tensor, is_expected: bool) -> bool:
    """Return whether `x` needs these queries. It is read only if that is free, or if NaN `is_expected`."""
    if not can_read_without_sync(x) and (not is_expected or is_traced()):
        return is_expected
    # A sum is the fastest test, but infinities of both signs make it NaN too.
    return bool((total := x.sum().item()) != total and x.isnan().any())


def map_over_members(query: Query) -> Query:
    """Extend a `query` of one mixture to a batch, on the device of the rows and in full precision."""

    @wraps(query)
    @with_exact_products
    def run_query(mixture: Mixture, x: Tensor) -> Tensor:
        if mixture.log_weights.ndim > 1:
            return torch.stack([run_query(mixture.map(lambda t, i=i: t[i]), x[i]) for i in range(len(x))])
        with use_full_precision(x.device):
            return query(mixture.to_device(x.device), x)

    return run_query


@map_over_members
def compute_log_joint(mixture: Mixture, x: Tensor) -> Tensor:
    """Return log π_k f_k of each row's observed values, (..., n, K)."""
    return create_marginals(mixture, x).map_rows(x, lambda scores: scores.log_joint, mixture.log_joint)


@map_over_members
def compute_log_prob(mixture: Mixture, x: Tensor) -> Tensor:
    """Return the log density of each row's observed values, (..., n). It is 0 for a row without any."""
    return create_marginals(mixture, x).map_rows(
        x,
        lambda scores: scores.log_joint.logsumexp(0, keepdim=True),
        lambda rows: mixture.log_prob(rows)[:, None],
    )[:, 0]


def predict_labels(mixture: Mixture, x: Tensor) -> Tensor:
    """Return the index of each row's most probable component, (..., n)."""
    return compute_log_joint(mixture, x).argmax(-1)


@map_over_members
def impute_rows(mixture: Mixture, x: Tensor) -> Tensor:
    """Return `x` with each NaN replaced by its mean given the row's observed values."""
    marginals = create_marginals(mixture, x)

    def compute_means(scores: ChunkScores) -> Tensor:
        responsibilities = scores.log_joint.softmax(0).unsqueeze(1)
        return ((scores.conditional.offsets + marginals.means) * responsibilities).sum(0)

    return marginals.map_rows(x, compute_means, torch.clone).where(x.isnan(), x)
