"""Linear algebra for mixtures, with control of precision, memory and device synchronisation."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stm.numerics.precision import EXACT_PRODUCTS

# oneDNN is called through private operators, and is faster than MKL only with AVX-512.
_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_ONEDNN_MIN_PRODUCTS = 2**23  # Multiplications; below this, oneDNN's call overhead dominates.
_CPU_CHUNK_ELEMENTS = 2**21  # Fits in the CPU cache.
_DEVICE_CHUNK_ELEMENTS = 2**27  # Saturates a GPU.
_CHUNK_ROW_MULTIPLE = 32
_MMAP_THRESHOLD_BYTES = 2**25 - 2**16  # Just below 32 MiB, the maximum of glibc's dynamic threshold.
_CHOLESKY_JITTERS = (1e-6, 1e-3, 2.0)  # Relative to the row sums; the last ensures diagonal dominance.
_EIGENVALUE_PERTURBATION = 1e-10  # Relative to the diagonal; well above the rounding error of float64.
MIN_RELATIVE_ROOT = 1e-6  # In standard deviations. A zero root has zero gradient and would stay zero.


def get_widest_float_dtype(device: torch.device) -> torch.dtype:
    """Return float64 if `device` supports it, else float32: the dtype for arithmetic on parameters."""
    return torch.float64 if device.type in ("cpu", "cuda") or _supports_float64(device) else torch.float32


@cache
def _supports_float64(device: torch.device) -> bool:
    try:
        torch.zeros((), dtype=torch.float64, device=device)
    except TypeError, RuntimeError:
        return False
    return True


def to_widest_float(x: Tensor) -> Tensor:
    if x.dtype == torch.float64:  # Avoids the dispatch overhead of `to`.
        return x
    return x.double() if x.is_cpu else x.to(get_widest_float_dtype(x.device))


def promote_to_float32(x: Tensor) -> Tensor:
    """Return `x` promoted to at least float32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def is_grad_required(*tensors: Tensor | None) -> bool:
    """Return whether autograd records operations on any of `tensors`."""
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def is_traced() -> bool:
    """Return whether `torch.compile` or a `torch.func` transform is active; both need standard operators."""
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()


def can_read_without_sync(x: Tensor) -> bool:
    """Return whether code can branch on the values of `x` without a device synchronisation."""
    return x.is_cpu and not is_traced()


def get_inplace_output(x: Tensor) -> Tensor | None:
    """Return `x` for use as `out=`, which saves an allocation, or None if autograd or tracing forbids it."""
    return None if x.requires_grad or is_traced() else x


def disable_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context without autocast. `torch.autocast` costs ten small operators, so skip it if off."""
    return (
        torch.autocast(device.type, enabled=False)
        if torch.is_autocast_enabled(device.type)
        else nullcontext()
    )


def use_full_precision(device: torch.device) -> AbstractContextManager[Any]:
    """Suspend autocast and TF32, whose mantissas are too short for Mahalanobis distances.

    The user's setting for convolutions is unchanged: only networks, which tolerate TF32, call cuDNN. For the
    backward pass, see `with_exact_products`.
    """
    if torch.compiler.is_compiling():  # A compiled graph cannot switch TF32.
        return disable_autocast(device)
    return _suspend_tf32_and_autocast(device) if torch.is_autocast_enabled(device.type) else EXACT_PRODUCTS


@contextmanager
def _suspend_tf32_and_autocast(device: torch.device) -> Iterator[None]:
    with EXACT_PRODUCTS, disable_autocast(device):
        yield


def compute_row_products(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return a bᵀ + bias. Large float32 products use oneDNN, over twice as fast as MKL on AMD's Zen 5."""
    if not (a.ndim == b.ndim == 2 and _should_use_onednn(b, len(a))):
        return a @ b.mT if bias is None else torch.addmm(bias, a, b.T)
    if not is_grad_required(a, b, bias):
        return _compute_onednn_product(a, b if b.T.is_contiguous() else b.contiguous(), bias)
    products = _OneDnnProduct.apply(a, b)
    return products if bias is None else products + bias


def create_row_multiplier(b: Tensor, row_count: int) -> Callable[[Tensor], Tensor]:
    """Return a ↦ a bᵀ without gradients, for inputs of about `row_count` rows. `b` is packed only once."""
    if not _should_use_onednn(b, row_count):
        return lambda a: a @ b.T
    return partial(
        _compute_onednn_product, b=torch.ops.mkldnn._reorder_linear_weight(b.contiguous(), row_count)
    )


def _should_use_onednn(b: Tensor, row_count: int) -> bool:
    return (
        _ONEDNN
        and can_read_without_sync(b)
        and b.dtype == torch.float32
        and b.numel() * row_count >= _ONEDNN_MIN_PRODUCTS
    )


def _compute_onednn_product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(a.contiguous(), b, bias, "none", [], "")


class _OneDnnProduct(torch.autograd.Function):
    @staticmethod
    def forward(a: Tensor, b: Tensor) -> Tensor:
        return _compute_onednn_product(a, b if b.T.is_contiguous() else b.contiguous())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (a, b), (needs_a, needs_b) = ctx.saved_tensors, ctx.needs_input_grad
        return compute_row_products(grad, b.T) if needs_a else None, compute_row_products(
            a.T, grad.T
        ).T if needs_b else None


def get_chunk_size(width: int, device: torch.device) -> int:
    """Return the number of rows of `width` elements to process per chunk on `device`."""
    element_count = _CPU_CHUNK_ELEMENTS if device.type == "cpu" else _DEVICE_CHUNK_ELEMENTS
    row_count = max(1, element_count // width // _CHUNK_ROW_MULTIPLE) * _CHUNK_ROW_MULTIPLE
    if device.type == "cpu" and not torch.compiler.is_compiling():
        raise_mmap_threshold()
    return row_count


@cache
def raise_mmap_threshold() -> None:
    """Make glibc reuse chunk-sized blocks; page faults otherwise take a fifth of chunked work on a CPU.

    glibc calls mmap for each large block until a block of that size has been freed, as this one is.
    """
    np.empty(_MMAP_THRESHOLD_BYTES, np.uint8)


def argsort_labels(labels: Tensor) -> Tensor:
    """Return a stable `argsort` of `labels` < 2¹⁶. NumPy's radix sort is twenty times as fast as torch's."""
    if not can_read_without_sync(labels):
        return labels.int().argsort(stable=True)
    return torch.from_numpy(labels.numpy().astype("uint16").argsort(kind="stable"))


def may_contain_true(mask: Tensor) -> bool:
    """Return `mask.any()`, or True if reading `mask` would synchronise or break tracing."""
    return not can_read_without_sync(mask) or bool(mask.any())


def get_diagonal(matrices: Tensor) -> Tensor:
    """Return a view (..., d) of the diagonals of `matrices` (..., d, d)."""
    return matrices.diagonal(dim1=-2, dim2=-1)


def compute_outer_product(a: Tensor, b: Tensor) -> Tensor:
    return a[..., :, None] * b[..., None, :]


def multiply_matrix_vector(matrices: Tensor, vectors: Tensor) -> Tensor:
    return (matrices @ vectors[..., None])[..., 0]


def compute_cholesky(matrices: Tensor) -> Tensor:
    """Return lower Cholesky factors, adding diagonal jitter to matrices that rounding made indefinite.

    If checking for failures would synchronise, an indefinite matrix is replaced by its diagonal instead.
    """
    factors, info = torch.linalg.cholesky_ex(matrices)
    if not can_read_without_sync(info):
        deviations = get_diagonal(matrices).detach().abs().sqrt()
        return factors.where(info[..., None, None] == 0, torch.diag_embed(deviations))
    for jitter in _CHOLESKY_JITTERS:
        if not info.any():
            break
        deviations = get_diagonal(matrices).abs().sqrt().clamp(min=torch.finfo(matrices.dtype).tiny ** 0.25)
        row_sums = deviations * multiply_matrix_vector(matrices.abs(), 1 / deviations)
        matrices = matrices + torch.diag_embed(jitter * (info != 0)[..., None] * row_sums.detach())
        factors, info = torch.linalg.cholesky_ex(matrices)
    return factors


def compute_nearest_psd_root(matrices: Tensor, variances: Tensor) -> Tensor:
    """Return upper triangular R such that RᵀR is the positive definite matrix nearest to `matrices`.

    Distance is measured after standardising by `variances` (..., d).
    """
    deviations = variances.sqrt()
    standardised = matrices / compute_outer_product(deviations, deviations)
    get_diagonal(standardised).add_(MIN_RELATIVE_ROOT**2)
    roots, info = torch.linalg.cholesky_ex(standardised, upper=True)
    if (is_indefinite := info != 0).any():
        values, vectors = torch.linalg.eigh(standardised[is_indefinite])
        roots[is_indefinite] = torch.linalg.qr(
            values.clamp(min=MIN_RELATIVE_ROOT**2).sqrt()[..., None] * vectors.mT, "r"
        ).R
    return roots * deviations.unsqueeze(-2)


def invert_lower_triangular(factors: Tensor) -> Tensor:
    identity = torch.eye(factors.shape[-1], dtype=factors.dtype, device=factors.device)
    return torch.linalg.solve_triangular(factors, identity, upper=False)


def compute_half_log_det(factors: Tensor) -> Tensor:
    """Return ½ log|Σ| from the Cholesky `factors` of Σ."""
    return get_diagonal(factors).log().sum(-1)


def compute_stable_eigh(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Return `eigh` after a perturbation that separates equal eigenvalues, whose gradient is infinite."""
    if get_widest_float_dtype(matrices.device) != torch.float64:
        # float32 would round away the perturbation and the small eigenvalues.
        values, vectors = (t.to(matrices.dtype) for t in compute_stable_eigh(matrices.cpu().double()))
        return values.to(matrices.device), vectors.to(matrices.device)
    ramp = torch.linspace(
        0, _EIGENVALUE_PERTURBATION, matrices.shape[-1], dtype=matrices.dtype, device=matrices.device
    )
    return torch.linalg.eigh(matrices + torch.diag_embed(ramp * get_diagonal(matrices).detach()))
