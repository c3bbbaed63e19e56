"""CUDA graphs, for calls that launch so many small kernels that the GPU would wait for Python."""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from threading import RLock, local
from typing import Any, cast

import torch
from torch import Tensor

from stm import kernels
from stm.kernels.synchronisation import SynchronisationDetector
from stm.numerics.linalg import is_grad_required, is_traced

MAX_ELEMENTS = 2**24  # of the first argument: a padded 2048² colour image. Larger calls keep a GPU busy.
_MAX_KEYS = 128  # distinct calls on one stream, after which all of its graphs are evicted
_MAX_MEMORY_FRACTION = 1 / 8  # of the device's memory, for the graphs of one stream
_MAX_WARMUP_RUNS = 3  # a kernel's first call synchronises, and so may that of a variant for aligned inputs

Outputs = Tensor | tuple[Tensor, ...]
Function = Callable[..., Outputs]


class _ThreadState(local):
    is_eager = False


_thread = _ThreadState()
_lock = RLock()  # graphs share memory, and only one can be captured at a time
_pools: dict[Hashable, _Pool] = {}
_invalidated_graphs: list[torch.cuda.CUDAGraph] = []


def run_with_cuda_graph[Result: Outputs](function: Callable[..., Result], *tensors: Tensor) -> Result:
    """`function(*tensors)`: run eagerly in the first two calls, and replayed from a CUDA graph afterwards.

    That needs CUDA, the Triton kernels in use for `tensors[0]`, and no gradient tracking. `function` must be
    hashable, own the other tensors that it reads, and leave its arguments unmodified. It returns a tensor or
    a plain tuple of tensors. If it synchronises with the host, or the call is nested, it runs eagerly.
    """
    stream = _get_replay_stream(tensors)
    if stream is None:
        return function(*tensors)
    key = function, _get_global_settings(), tuple([(t.shape, t.dtype) for t in tensors])
    pool = _pools.get(stream) or _pools.setdefault(stream, _Pool())
    return cast(Result, pool.run(key, function, tensors))


def forget() -> None:
    """Release all CUDA graphs, with the memory and the models that they hold."""
    with _lock:
        _pools.clear()


def _get_replay_stream(tensors: tuple[Tensor, ...]) -> Hashable:
    """The stream that a graph of these arguments would run on, or None if the call must run eagerly."""
    if is_traced() or _thread.is_eager:
        return None
    first, device = tensors[0], tensors[0].device
    if first.numel() > MAX_ELEMENTS or not kernels.is_fused(first) or is_grad_required(*tensors):
        return None
    return _get_current_stream(device) if all(t.device == device for t in tensors) else None


def _get_current_stream(device: torch.device) -> Hashable:
    if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
        return None
    return device.index, torch._C._cuda_getCurrentRawStream(device.index)


def _get_global_settings() -> Hashable:
    """The settings that select the kernels of torch's operators."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch.get_default_dtype(),
        cuda.matmul.fp32_precision,
        cuda.matmul.allow_fp16_reduced_precision_reduction,
        cuda.matmul.allow_bf16_reduced_precision_reduction,
        cuda.matmul.allow_fp16_accumulation,
        cuda.preferred_blas_library(),
        cuda.preferred_linalg_library(),
        cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
        cudnn.enabled,
        cudnn.benchmark,
        cudnn.deterministic,
    )


@contextmanager
def run_eagerly() -> Iterator[None]:
    """A context in which this thread's calls of `run_with_cuda_graph` neither capture nor replay."""
    was_eager, _thread.is_eager = _thread.is_eager, True
    try:
        yield
    finally:
        _thread.is_eager = was_eager


def _clone_outputs(outputs: Outputs) -> Outputs:
    return outputs.clone() if isinstance(outputs, Tensor) else tuple([t.clone() for t in outputs])


def _get_memory_limit(device: torch.device) -> float:
    return _MAX_MEMORY_FRACTION * torch.cuda.get_device_properties(device).total_memory


class _Pool:
    """The calls that recur on one stream.

    Their graphs share memory only if one stream captures them all. They then share cuBLAS's workspace too,
    which torch frees when any of them is destroyed (github.com/pytorch/pytorch/issues/193402). So they are
    all evicted together.
    """

    def __init__(self) -> None:
        self.graphs: dict[Hashable, _Graph] = {}
        self.run_counts: dict[Hashable, int] = {}

    def run(self, key: Hashable, function: Function, tensors: tuple[Tensor, ...]) -> Outputs:
        with _lock:
            if (graph := self.graphs.get(key)) is not None:
                return graph.replay(tensors)
            run_count = self.run_counts.get(key, 0)
        if run_count >= _MAX_WARMUP_RUNS:
            return function(*tensors)  # its nested calls may have graphs of their own
        with run_eagerly(), torch.cuda.device_of(tensors[0]):
            if run_count == 0:
                return self._run_first(key, function, tensors)
            self.run_counts[key] = run_count + 1
            inputs = [t.detach().clone() for t in tensors]
            # An invalidated capture leaks allocator state, so a function that synchronises gets none.
            with SynchronisationDetector(tensors[0].device) as detector:
                outputs = function(*inputs)
            if detector.detected:
                return outputs
            outputs = _clone_outputs(outputs)  # they may alias `inputs`
            with _lock:
                self._add_graph(key, function, inputs)
            return outputs

    def _run_first(self, key: Hashable, function: Function, tensors: tuple[Tensor, ...]) -> Outputs:
        """The run that compiles and checks the kernels, and fills the caches."""
        outputs = function(*tensors)
        if not is_grad_required(*([outputs] if isinstance(outputs, Tensor) else outputs)):
            with _lock:
                if len(self.run_counts) >= _MAX_KEYS:
                    self.graphs, self.run_counts = {}, {}
                self.run_counts[key] = 1
        return outputs

    def _add_graph(self, key: Hashable, function: Function, inputs: list[Tensor]) -> None:
        if key in self.graphs:  # another thread has captured it
            return
        peer = next(iter(self.graphs.values()), None)
        try:
            self.graphs[key] = _Graph(function, inputs, peer)
        except RuntimeError:  # out of memory, or a library call that cannot be captured
            self._evict_graphs()
            self.run_counts[key] = _MAX_WARMUP_RUNS
            return
        if sum(graph.byte_count for graph in self.graphs.values()) > _get_memory_limit(inputs[0].device):
            self._evict_graphs()
            if peer is None:
                self.run_counts[key] = _MAX_WARMUP_RUNS

    def _evict_graphs(self) -> None:
        self.run_counts.update(dict.fromkeys(self.graphs, 1))
        self.graphs = {}


class _Graph:
    """One captured call that reads `inputs`, in the memory pool of `peer`."""

    def __init__(self, function: Function, inputs: list[Tensor], peer: _Graph | None) -> None:
        # High-priority streams come from a stream pool that other code seldom uses.
        self.stream: torch.cuda.Stream = peer.stream if peer else torch.cuda.Stream(priority=-1)
        self.pool: Any = peer.pool if peer else torch.cuda.graph_pool_handle()
        self.graph = torch.cuda.CUDAGraph()
        reserved = torch.cuda.memory_reserved()
        with torch.cuda.stream(self.stream), _suspend_garbage_collection():
            self.outputs = _capture_graph(self.graph, self.pool, function, inputs)
        self.byte_count = max(0, torch.cuda.memory_reserved() - reserved) + sum(t.nbytes for t in inputs)
        # `_foreach_copy_` is one kernel only for tensors of one dtype.
        indices = [[i for i, t in enumerate(inputs) if t.dtype == d] for d in {t.dtype for t in inputs}]
        self.input_groups = [([inputs[i] for i in group], group) for group in indices]

    def replay(self, tensors: tuple[Tensor, ...]) -> Outputs:
        for buffers, indices in self.input_groups:
            # Each block of the fused copy takes 65,536 elements, which underuses the GPU for one tensor.
            if len(buffers) == 1:
                buffers[0].copy_(tensors[indices[0]])
            else:
                torch._foreach_copy_(buffers, [tensors[i] for i in indices])
        self.graph.replay()
        return _clone_outputs(self.outputs)  # the next replay in this pool overwrites them


@contextmanager
def _suspend_garbage_collection() -> Iterator[None]:
    """Destroying another CUDA graph during a capture would invalidate the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _capture_graph(
    graph: torch.cuda.CUDAGraph, pool: Any, function: Function, inputs: list[Tensor]
) -> Outputs:
    """Unlike `torch.cuda.graph`, this neither synchronises nor empties the allocator's cache."""
    _begin_capture(graph, pool)
    try:
        return function(*inputs)
    finally:
        try:
            graph.capture_end()
        except RuntimeError:
            _clean_up_invalidated_capture(graph, pool, inputs[0])
            raise


@torch.inference_mode(False)
def _begin_capture(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    """This creates the generator's state tensors, which later captures update in place in any mode."""
    graph.capture_begin(pool, capture_error_mode="thread_local")


def _clean_up_invalidated_capture(graph: torch.cuda.CUDAGraph, pool: Any, sample: Tensor) -> None:
    """Do what `capture_end` skips after an error in torch 2.11 (pytorch pull requests 180395 and 190348)."""
    _invalidated_graphs.append(graph)  # the pinned-memory allocator keeps a raw pointer to it
    with suppress(RuntimeError):  # raised by versions that have already ended the allocation to `pool`
        torch._C._cuda_endAllocateToPool(sample.device.index, pool)
        torch._C._cuda_releasePool(sample.device.index, pool)
    # The default generator stays in capture mode until a capture succeeds.
    trivial = torch.cuda.CUDAGraph()
    _begin_capture(trivial, None)
    sample.new_zeros(1)
    trivial.capture_end()
