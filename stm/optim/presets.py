"""PALM, iPALM, SPRING and iSPRING: exact or estimated gradients, with or without inertia."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from stm.optim import arguments
from stm.optim.estimators import ESTIMATORS, Exact, Saga, Sarah
from stm.optim.loop import AlternatingOptimizer

_DEFAULT_BATCH_SIZE = 256


class IPALM(AlternatingOptimizer):
    """Inertial PALM (Pock and Sabach, 2016): proximal gradient steps on each block in turn.

    It minimises H + Σ f_i, for a `closure()` that returns the smooth loss H, and f_i given by their `prox`.

    Args:
        params: Tensors, which form one block, or one dict for each block with its own options.
        lr: The factor on the step 1 / τ, for τ the gradient's Lipschitz constant.
        alpha: The inertia of the point that a step starts from.
        beta: The inertia of the point where the gradient is taken.
        **options: A block's `prox`, a known `lipschitz` constant, a `metric` and a `decay`.
            `stm.optim.AlternatingOptimizer` describes them, and gives the recurrence.
    """

    def __init__(
        self,
        params: ParamsT,
        *,
        lr: float | Tensor = 0.9,
        alpha: float = 0.8,
        beta: float = 0.8,
        **options: Any,
    ) -> None:
        super().__init__(params, Exact(), lr=lr, alpha=alpha, beta=beta, **options)


class PALM(IPALM):
    """Proximal alternating linearized minimization (Bolte, Sabach and Teboulle, 2014), without inertia.

    It minimises H + Σ f_i, for a `closure()` that returns the smooth loss H, and f_i given by their `prox`.

    Args:
        params: Tensors, which form one block, or one dict for each block with its own options.
        **options: A block's `prox`, a known `lipschitz` constant, a `metric`, a `decay` and `lr`.
            `stm.optim.AlternatingOptimizer` describes them, and gives the recurrence.

    >>> import torch
    >>> from stm.optim.prox import NonNegative
    >>> x, target = torch.zeros(2, requires_grad=True), torch.tensor([2.0, -1.0])
    >>> optimizer = PALM([x], prox=NonNegative())
    >>> for _ in range(20):
    ...     loss = optimizer.step(lambda: (x - target).square().sum())
    >>> x.detach()
    tensor([2., 0.])
    """

    def __init__(self, params: ParamsT, **options: Any) -> None:
        super().__init__(params, **{"alpha": 0.0, "beta": 0.0, **options})


class ISPRING(AlternatingOptimizer):
    """Inertial stochastic PALM (Hertrich and Steidl, 2020), for H = (1/n) Σ h_i.

    `closure(batch)` gets a CPU int64 tensor of sample indices and returns the mean of h_i over them. A
    `closure()` without an argument returns the mean over a batch of its own, as from a DataLoader.

    Args:
        params: Tensors, which form one block, or one dict for each block with its own options.
        n_samples: n. Closures with their own batches need none.
        batch_size: b, by default 256 and at most n. Or the size of the closure's own batches.
        estimator: "sarah", "saga", "minibatch", or the `name` of your own subclass of `estimators.Minibatch`.
        seed: Determines all batches and refreshes, so processes with one seed make the same calls.
        refresh_period: SARAH takes a full gradient with probability 1 / p. By default p = refresh_size / b,
            and with `forget` there are no full gradients.
        refresh_size: The number of random samples in SARAH's full gradient; by default all n.
        full_batch_size: The maximum samples per call, for a full gradient or a grown batch; by default b.
        max_table_bytes: The size limit of SAGA's table, which holds ⌈n / b⌉ copies of the parameters.
        lr: The factor on the step 1 / τ, for τ the gradient's Lipschitz constant.
        alpha: The inertia of the point that a step starts from.
        beta: The inertia of the point where the gradient is taken.
        **options: A block's `prox`, a known `lipschitz` constant, a `metric`, `decay`, `averaging`, `boost`,
            `forget` and `growth`. `stm.optim.AlternatingOptimizer` describes them, and gives the recurrence.

    >>> import torch
    >>> x, centre = torch.arange(100.0), torch.zeros(1, requires_grad=True)
    >>> optimizer = ISPRING([centre], n_samples=100, batch_size=20)
    >>> for _ in range(50):
    ...     loss = optimizer.step(lambda rows: (x[rows] - centre).square().mean())
    >>> round(centre.item(), 1)
    49.5
    """

    def __init__(
        self,
        params: ParamsT,
        n_samples: int | None = None,
        batch_size: int | None = None,
        *,
        estimator: str = "sarah",
        seed: int = 0,
        refresh_period: float | None = None,
        refresh_size: int | None = None,
        full_batch_size: int | None = None,
        max_table_bytes: int = 2**30,
        lr: float | Tensor = 0.5,
        alpha: float = 0.5,
        beta: float = 0.5,
        **options: Any,
    ) -> None:
        n = 0 if n_samples is None else arguments.check_integer("n_samples", n_samples)
        b = (
            min(_DEFAULT_BATCH_SIZE, n)
            if batch_size is None
            else arguments.check_integer("batch_size", batch_size)
        )
        b = min(b, n or b)
        if not n and (estimator == "saga" or (refresh_period, refresh_size) != (None, None)):
            raise ValueError(
                "estimator='saga', refresh_period and refresh_size need n_samples and a closure that takes "
                "indices, got n_samples=None"
            )
        seed = arguments.check_integer("seed", seed, minimum=0)
        chunk_size = (
            b if full_batch_size is None else arguments.check_integer("full_batch_size", full_batch_size)
        )
        size = n if refresh_size is None else min(arguments.check_integer("refresh_size", refresh_size), n)
        period = (
            None
            if refresh_period is None
            else arguments.check_number("refresh_period", refresh_period, low=1)
        )
        if estimator not in ESTIMATORS:
            raise ValueError(f"estimator must be one of {list(ESTIMATORS)}, got {estimator!r}")
        max_table_bytes = arguments.check_integer("max_table_bytes", max_table_bytes)
        if estimator != "sarah" and (refresh_period, refresh_size) != (None, None):
            raise ValueError(f"refresh_period and refresh_size need estimator='sarah', got {estimator!r}")
        extra_arguments: tuple[Any, ...] = ()
        if estimator == Sarah.name:
            extra_arguments = (period, size, chunk_size)
        elif estimator == Saga.name:
            extra_arguments = (max_table_bytes,)
        gradient_estimator = ESTIMATORS[estimator](n, b, seed, *extra_arguments)
        super().__init__(params, gradient_estimator, lr=lr, alpha=alpha, beta=beta, **options)


class SPRING(ISPRING):
    """Stochastic PALM (Driggs et al., 2020), without inertia, for H = (1/n) Σ h_i.

    `closure(batch)` gets sample indices and returns the mean of h_i over them. A `closure()` without an
    argument returns the mean over a batch of its own.

    Args:
        params: Tensors, which form one block, or one dict for each block with its own options.
        n_samples: n. Closures with their own batches need none.
        batch_size: By default 256, and at most n.
        **options: Those of `stm.optim.ISPRING`, such as `estimator`, `seed`, `lr` and `prox`.
    """

    def __init__(
        self, params: ParamsT, n_samples: int | None = None, batch_size: int | None = None, **options: Any
    ) -> None:
        super().__init__(params, n_samples, batch_size, **{"alpha": 0.0, "beta": 0.0, **options})
