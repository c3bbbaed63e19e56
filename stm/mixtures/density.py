"""The base class of all density models."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from stm.data import tables
from stm.data.column_names import select_columns
from stm.numerics.limits import MAX_DIM, check_count
from stm.numerics.linalg import get_widest_float_dtype, is_traced

DENSITIES: dict[str, type[Density]] = {}  # by `kind`


class Density(nn.Module):
    """A density on rows of `dim` numbers. Calling it returns `log_prob`.

    A subclass that sets the class attribute `kind` is saved and loaded under that name.
    """

    kind: ClassVar[str]
    fitted: Tensor
    column_names: tuple[str, ...] | None = None  # Those of the data frame that it was fitted to.
    _has_passed_fit_check = False  # Cached, because the check synchronises a GPU.

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "kind" in vars(cls):
            DENSITIES[cls.kind] = cls

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = check_count("dim", dim, MAX_DIM)
        self.register_buffer("fitted", torch.tensor(False))

    def config(self) -> dict[str, Any]:
        """Return the constructor's arguments as JSON values.

        `stm.save` calls it, and `stm.load` passes the result to the constructor.
        """
        return {"dim": self.dim}

    def log_prob(self, x: Tensor) -> Tensor:
        """Return log p(x), of shape (...), for rows `x` (..., dim).

        Scoring, validation and the information criteria call it.
        """
        raise NotImplementedError

    def sample(self, n: int, generator: torch.Generator | None = None) -> Tensor:
        """Return `n` independent rows (n, dim), drawn with `generator`."""
        raise NotImplementedError

    def posterior_mean(self, noisy: Tensor, variance: Tensor) -> Tensor:
        """Return E[x | noisy] for rows `noisy` = x + white Gaussian noise of the given `variance`.

        EPLL calls it in each patch step, if the prior's density is not a mixture.
        """
        raise NotImplementedError

    @property
    def n_parameters(self) -> int:
        """The number of free parameters, which `aic` and `bic` use."""
        raise NotImplementedError

    @property
    def is_fitted(self) -> bool:
        """Whether the parameters have been fitted or assigned."""
        return bool(self.fitted)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of computations: that of the parameters, and at least float32."""
        return torch.promote_types(next(self.parameters()).dtype, torch.float32)

    @property
    def device(self) -> torch.device:
        return self.fitted.device

    def forward(self, x: Tensor) -> Tensor:
        return self.log_prob(x)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.config().items())

    @torch.no_grad()
    def aic(self, x: Tensor) -> float:
        """Return Akaike's information criterion, 2p − 2 Σ log p(x). Lower is better."""
        self._check_fitted()
        return 2 * self.n_parameters - 2 * self.log_prob(x).sum().item()

    @torch.no_grad()
    def bic(self, x: Tensor) -> float:
        """Return the Bayesian information criterion, p log n − 2 Σ log p(x). Lower is better."""
        self._check_fitted()
        log_prob = self.log_prob(x)
        return self.n_parameters * math.log(log_prob.numel()) - 2 * log_prob.sum().item()

    def _has_initial_parameters(self) -> bool:
        """Return whether the parameters are known to be those that the constructor set."""
        return False

    def _check_fitted(self) -> None:
        """Raise ValueError unless a fit, an optimizer or an assignment has changed the parameters."""
        if not (self._has_passed_fit_check or is_traced()):
            if not self.fitted and self._has_initial_parameters():
                raise ValueError(f"this {type(self).__name__} is not fitted: call stm.fit first")
            self._has_passed_fit_check = True

    def _flatten_rows(self, x: Any) -> tuple[Tensor, torch.Size]:
        """Return a tensor, array or data frame `x` (..., dim) as rows (n, dim), and its leading shape."""
        if not isinstance(x, Tensor):
            x = tables.as_tensor(select_columns(x, self.column_names), self.dtype).to(self.device)
        if x.shape[-1:] != (self.dim,):
            raise ValueError(f"x must have rows of {self.dim} numbers, got shape {tuple(x.shape)}")
        if (dtype := self.dtype) == torch.float64:
            dtype = get_widest_float_dtype(x.device)
        rows = x if x.ndim == 2 else x.reshape(-1, self.dim)
        return rows if x.dtype == dtype else rows.to(torch.promote_types(x.dtype, dtype)), x.shape[:-1]
