"""Immutable containers of tensors, which are moved, indexed and combined as a whole."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

from torch import Tensor

from stm.numerics.tracing import is_recorded


class lazy_property[T]:
    """A cached property that `torch.compile` can trace, unlike `functools.cached_property`."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self.compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: Any = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        result = self.compute(instance)
        if not is_recorded():
            vars(instance)[self.compute.__name__] = result
        return result


class TensorDataclass:
    """The base of frozen dataclasses whose fields are tensors or other `TensorDataclass` instances."""

    __match_args__: ClassVar[tuple[str, ...]] = ()

    def tensors(self) -> tuple[Tensor, ...]:
        """Return all tensors, recursively, in field order."""
        fields = [getattr(self, name) for name in self.__match_args__]
        return tuple(
            t
            for field in fields
            for t in (field.tensors() if isinstance(field, TensorDataclass) else [field])
        )

    def map(self, function: Callable[..., Tensor], *others: Self) -> Self:
        """Return a copy with `function` applied to each tensor and the corresponding tensors of `others`."""
        fields = ([getattr(value, name) for value in (self, *others)] for name in self.__match_args__)
        return type(self)(
            *[
                field.map(function, *other_fields)
                if isinstance(field, TensorDataclass)
                else function(field, *other_fields)
                for field, *other_fields in fields
            ]
        )

    def with_tensors(self, tensors: Iterable[Tensor]) -> Self:
        """Return a copy that holds `tensors`, given in the order of `tensors()`."""
        iterator = iter(tensors)
        return self.map(lambda _: next(iterator))

    def detach(self) -> Self:
        return self.map(Tensor.detach)

    def to(self, like: Tensor) -> Self:
        """Return a copy with the dtype and device of `like`."""
        return self.map(lambda t: t.to(like))
