"""Runs restoration as one operator under `torch.compile`, `torch.export` and `torch.vmap`.

Restoration branches on the values of its input, and iterates until convergence, which none of them can trace.
As an operator it keeps its eager results and speed. A backward pass repeats the forward pass.
"""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stm.numerics.linalg import promote_to_float32
from stm.numerics.tracing import call_outside_tracing, use_default_dispatch
from stm.restoration.argument_trees import call_with_rebuilt_value, describe_value, serialise_description

type TensorFunction = Callable[[list[Tensor]], list[Tensor]]


def call_opaque(
    function: Callable[..., Sequence[Tensor]],
    arguments: tuple[Any, ...],
    output_count: int,
    infer_shape: Callable[..., Sequence[int]] | None = None,
) -> list[Tensor]:
    """Return `function(*arguments)`, of which only the first result is differentiable.

    Args:
        output_count: The number of results. Each has the dtype and device of the first tensor in `arguments`.
        infer_shape: Returns their shape, from arguments that are filled with ones. By default it is the
            shape of that tensor.
    """
    tensors: list[Tensor] = []
    description = describe_value((arguments, function, infer_shape), tensors)
    if not torch.compiler.is_compiling():
        return list(_UnbatchedCall.apply(partial(_run_call, description), *tensors))
    return _restore(serialise_description(description), tensors, output_count, infer_shape is None)


def _run_call(description: Any, tensors: list[Tensor]) -> list[Tensor]:
    return list(call_with_rebuilt_value(lambda call: call[1](*call[0]), description, tensors))


def _compute_gradients(
    function: TensorFunction, needs_grad: Sequence[bool], tensors: list[Tensor]
) -> list[Tensor]:
    """Return the gradients in the inputs that need one. `tensors` are the inputs, then the output's."""
    *inputs, grad = tensors
    inputs = [t.detach().requires_grad_(is_needed) for t, is_needed in zip(inputs, needs_grad, strict=True)]
    with torch.enable_grad():
        output = function(inputs)[0]
    leaves = [t for t in inputs if t.requires_grad]
    if not output.requires_grad:
        return [torch.zeros_like(t) for t in leaves]
    return list(torch.autograd.grad(output, leaves, grad, materialize_grads=True))


def _expand_gradients(gradients: Sequence[Tensor], needs_grad: Sequence[bool]) -> list[Tensor | None]:
    iterator = iter(gradients)
    return [next(iterator) if is_needed else None for is_needed in needs_grad]


def _map_over_batch(
    function: TensorFunction, batch_size: int, dims: Sequence[int | None], tensors: Sequence[Tensor]
) -> list[Tensor]:
    results = [
        function([t if dim is None else t.select(dim, i) for t, dim in zip(tensors, dims, strict=True)])
        for i in range(batch_size)
    ]
    return [torch.stack(outputs) for outputs in zip(*results, strict=True)]


class _UnbatchedCall(torch.autograd.Function):
    """Calls a function once for each entry of the axes that `torch.vmap` maps over."""

    @staticmethod
    def forward(function: TensorFunction, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(function([t.detach() for t in tensors]))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.function = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        needs_grad = ctx.needs_input_grad[1:]
        differentiate = partial(_compute_gradients, ctx.function, needs_grad)
        gradients = _UnbatchedCall.apply(differentiate, *ctx.saved_tensors, grad)
        return None, *_expand_gradients(gradients, needs_grad)

    @staticmethod
    def vmap(info: Any, dims: tuple[int | None, ...], function: TensorFunction, *tensors: Tensor) -> Any:
        def call(sample: list[Tensor]) -> list[Tensor]:
            return list(_UnbatchedCall.apply(function, *sample))

        return tuple(_map_over_batch(call, info.batch_size, dims[1:], tensors)), 0


def _run_in_operator(function: TensorFunction, tensors: list[Tensor]) -> list[Tensor]:
    """Return new contiguous results, computed as they would be outside an operator."""
    with use_default_dispatch(), torch.no_grad():
        outputs = function([t.detach() for t in tensors])
    return [t.clone(memory_format=torch.contiguous_format) for t in outputs]


# Both operators synchronise with the host.
@torch.library.custom_op("stm::restore", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _restore(description: str, tensors: list[Tensor], output_count: int, keeps_shape: bool) -> list[Tensor]:
    return _run_in_operator(partial(_run_call, json.loads(description)), tensors)


@torch.library.custom_op("stm::restore_backward", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _restore_backward(description: str, tensors: list[Tensor], needs_grad: list[bool]) -> list[Tensor]:
    function = partial(_run_call, json.loads(description))
    return _run_in_operator(partial(_compute_gradients, function, needs_grad), tensors)


@_restore.register_fake
def _create_outputs(
    description: str, tensors: list[Tensor], output_count: int, keeps_shape: bool
) -> list[Tensor]:
    if keeps_shape:
        return [tensors[0].new_empty(tensors[0].shape) for _ in range(output_count)]
    layouts = [([int(n) for n in t.shape], t.dtype, t.device) for t in tensors]

    def infer_shape() -> Sequence[int]:
        ones = [torch.ones(shape, dtype=dtype, device=device) for shape, dtype, device in layouts]
        ones = [promote_to_float32(t) if t.is_floating_point() else t for t in ones]
        return call_with_rebuilt_value(lambda call: call[2](*call[0]), json.loads(description), ones)

    shape = call_outside_tracing(infer_shape)
    return [tensors[0].new_empty(shape) for _ in range(output_count)]


@_restore_backward.register_fake
def _create_gradients(description: str, tensors: list[Tensor], needs_grad: list[bool]) -> list[Tensor]:
    return [t.new_empty(t.shape) for t, is_needed in zip(tensors[:-1], needs_grad, strict=True) if is_needed]


@_restore.register_vmap
def _map_restore(
    info: Any, dims: tuple[Any, ...], description: str, tensors: list[Tensor], *options: Any
) -> Any:
    outputs = _map_over_batch(
        lambda sample: _restore(description, sample, *options), info.batch_size, dims[1], tensors
    )
    return outputs, [0] * len(outputs)


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.description, ctx.needs_grad = inputs[0], [t.requires_grad for t in inputs[1]]
    ctx.save_for_backward(*inputs[1])


def _differentiate_restore(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    gradients = _restore_backward(ctx.description, [*ctx.saved_tensors, grads[0]], ctx.needs_grad)
    return None, _expand_gradients(gradients, ctx.needs_grad), None, None


_restore.register_autograd(_differentiate_restore, setup_context=_save_inputs)
