"""torch's settings for the precision of float32 matrix products. They hold for the whole process.

There is a legacy setting for all back ends, and `fp32_precision` for each. torch's legacy getters, which its
compiler calls too, raise while the two disagree, so all are changed together.
"""

from threading import Lock
from typing import NamedTuple

import torch

_CUBLAS, _ONEDNN = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
_UNROUNDED = ("ieee", "none")


class _Settings(NamedTuple):
    legacy: str
    cublas: str
    onednn: str


_EXACT = _Settings("highest", "ieee", "ieee")


def _are_settings_exact() -> bool:
    return (
        _CUBLAS.fp32_precision in _UNROUNDED
        and _ONEDNN.fp32_precision in _UNROUNDED
        and torch.get_float32_matmul_precision() == _EXACT.legacy
    )


def _read_settings() -> _Settings:
    """Return the settings. If they disagree, this sets both back ends to "ieee" to read the legacy one."""
    backends = _CUBLAS.fp32_precision, _ONEDNN.fp32_precision
    try:
        return _Settings(torch.get_float32_matmul_precision(), *backends)
    except RuntimeError:
        _CUBLAS.fp32_precision = _ONEDNN.fp32_precision = "ieee"
        return _Settings(torch.get_float32_matmul_precision(), *backends)


def _write_settings(settings: _Settings) -> None:
    torch.set_float32_matmul_precision(settings.legacy)
    for backend, parent, value in (
        (_CUBLAS, torch.backends.cudnn, settings.cublas),
        (_ONEDNN, torch.backends.mkldnn, settings.onednn),
    ):
        # A getter also returns inherited values. "none" keeps such a back end following its parent.
        backend.fp32_precision = "none" if value == parent.fp32_precision else value


class ExactProducts:
    """A reentrant context for products in full float32. The last thread to exit restores the settings."""

    def __init__(self) -> None:
        self._lock, self._entry_count = Lock(), 0
        self._saved: _Settings | None = None  # the user's settings, while they are overridden

    def is_needed(self) -> bool:
        """Whether the user's settings allow TF32 or bfloat16 products outside this context."""
        with self._lock:
            return self._saved is not None or not _are_settings_exact()

    def __enter__(self) -> None:
        with self._lock:
            if not _are_settings_exact():
                self._saved = self._read_user_settings()
                torch.set_float32_matmul_precision(_EXACT.legacy)
            self._entry_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if not self._entry_count and self._saved is not None:
                _write_settings(self._read_user_settings())
                self._saved = None

    def _read_user_settings(self) -> _Settings:
        """Return the saved settings, updated with any that the user has changed inside the context."""
        current = _read_settings()
        if self._saved is None:
            return current
        if current == _EXACT:
            return self._saved
        fields = zip(current, _EXACT, self._saved, strict=True)
        return _Settings(*(saved if value == exact else value for value, exact, saved in fields))


EXACT_PRODUCTS = ExactProducts()
