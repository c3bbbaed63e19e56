"""Progress reporting for nested restoration loops."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# The listener, and the start and length of the running loop's interval within [0, 1].
_scope: ContextVar[tuple[Callable[[float], None], float, float] | None] = ContextVar("progress", default=None)


@contextmanager
def report_progress(listener: Callable[[float], None]) -> Iterator[None]:
    """Call `listener` with the completed fraction of the restoration that runs inside this block."""
    token = _scope.set((listener, 0.0, 1.0))
    try:
        yield
    finally:
        _scope.reset(token)


def track_progress[T](items: Iterable[T]) -> Iterator[T]:
    """Iterate over `items`, assigning each an equal part of the current progress interval."""
    if (scope := _scope.get()) is None:
        yield from items
        return
    (listener, start, length), items = scope, list(items)
    item_length = length / len(items)
    for index, item in enumerate(items):
        _scope.set((listener, start + index * item_length, item_length))
        yield item
        listener(start + (index + 1) * item_length)
    _scope.set(scope)


@contextmanager
def consume_progress(fraction: float) -> Iterator[None]:
    """Assign the first `fraction` of the current progress interval to this block. The rest remains."""
    if (scope := _scope.get()) is None:
        yield
        return
    listener, start, length = scope
    _scope.set((listener, start, fraction * length))
    yield
    _scope.set((listener, start + fraction * length, (1 - fraction) * length))
    listener(start + fraction * length)
