"""When a call is captured and replayed. Without a GPU, `TracedGraph` replaces the CUDA graph."""

import weakref
from functools import partial

import pytest
import torch

from stm import kernels
from stm.kernels import graphs
from tests.kernels.reference import DEVICE, sample_normal
from tests.kernels.traced_graphs import emulate_graphs

requires_cuda = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs CUDA")


class CallCounter:
    def __init__(self, function):
        self.function, self.call_count = function, 0

    def __call__(self, x):
        self.call_count += 1
        return self.function(x)


@pytest.fixture(autouse=True)
def reset_graphs(fused, monkeypatch):
    if DEVICE.type == "cpu":
        emulate_graphs(monkeypatch)
    graphs.forget()
    yield
    graphs.forget()


def test_repeated_call_is_captured_and_replays_on_new_inputs():
    sine, inputs = CallCounter(torch.sin), sample_normal(5, 3)
    results = [graphs.run_with_cuda_graph(sine, x) for x in inputs]
    assert sine.call_count == 3  # two eager runs and the capture
    torch.testing.assert_close(torch.stack(results), inputs.sin())


def test_each_function_and_shape_has_its_own_graph():
    for _ in range(3):
        for function, x in (
            (torch.sin, sample_normal(3)),
            (torch.cos, sample_normal(3)),
            (torch.sin, sample_normal(4)),
        ):
            torch.testing.assert_close(graphs.run_with_cuda_graph(function, x), function(x))


def test_calls_that_require_gradients_run_eagerly():
    scale, x = sample_normal(3).requires_grad_(), sample_normal(3).requires_grad_()
    multiply, sine = CallCounter(scale.mul), CallCounter(torch.sin)
    for _ in range(4):
        (
            graphs.run_with_cuda_graph(multiply, x.detach()) + graphs.run_with_cuda_graph(sine, x)
        ).sum().backward()
    assert multiply.call_count == sine.call_count == 4
    torch.testing.assert_close((scale.grad, x.grad), (4 * x.detach(), 4 * x.detach().cos()))


def test_large_calls_and_torch_backend_run_eagerly(monkeypatch):
    monkeypatch.setattr(graphs, "MAX_ELEMENTS", 3)
    sine = CallCounter(torch.sin)
    for backend, size in (("triton", 4), ("torch", 3)):
        kernels.use(backend)
        for _ in range(4):
            graphs.run_with_cuda_graph(sine, sample_normal(size))
    assert sine.call_count == 8


def test_eviction_releases_all_graphs_and_functions(monkeypatch):
    monkeypatch.setattr(graphs, "_MAX_KEYS", 2)
    first, second = CallCounter(torch.sin), CallCounter(torch.cos)
    for function in (first, second) * 2:
        graphs.run_with_cuda_graph(function, sample_normal(3))
    graphs.run_with_cuda_graph(torch.tan, sample_normal(3))
    first = weakref.ref(first)
    graphs.run_with_cuda_graph(second, sample_normal(3))
    assert second.call_count == 4
    if DEVICE.type == "cuda":  # `TracedGraph` has reference cycles
        assert first() is None


def test_uncapturable_call_runs_eagerly():
    synchronising, inputs = CallCounter(lambda x: x * x.sum().item()), sample_normal(4, 3)
    for x in inputs:
        torch.testing.assert_close(graphs.run_with_cuda_graph(synchronising, x), x * x.sum())
        torch.testing.assert_close(graphs.run_with_cuda_graph(torch.sin, x), x.sin())
    assert synchronising.call_count == 4  # no capture was attempted
    assert torch.randn(100, device=DEVICE).std() > 0.5


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > -9],
        lambda x: x if x.sum() > -99 else -x,
        lambda x: x + x.new_tensor([1.0]),
        lambda x: torch.linalg.cholesky(x.exp().diag()),
        lambda x: x.nonzero(),
    ],
)
def test_synchronising_operators_prevent_capture(function, mode):
    counted = CallCounter(function)
    with mode():
        for x in sample_normal(5, 3):
            torch.testing.assert_close(graphs.run_with_cuda_graph(counted, x), function(x))
    assert counted.call_count == 5


def test_synchronisation_in_the_first_run_does_not_prevent_capture():
    checked = CallCounter(lambda x: x.sin() if checked.call_count > 1 or x.isfinite().all() else x)
    for x in sample_normal(6, 3):
        torch.testing.assert_close(graphs.run_with_cuda_graph(checked, x), x.sin())
    assert checked.call_count == 3


def test_later_replays_do_not_overwrite_outputs():
    def function(x, y, index):
        return x, (x + y).double(), index + 1, x > 0

    calls = [(x, 2 * x, x.argsort()) for x in sample_normal(5, 3)]
    results = [graphs.run_with_cuda_graph(function, *arguments) for arguments in calls]
    torch.testing.assert_close(results, [function(*arguments) for arguments in calls])


def test_graphs_of_inference_mode_and_of_normal_mode_coexist():
    sine = CallCounter(torch.sin)
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            for x in sample_normal(5, 3):
                torch.testing.assert_close(graphs.run_with_cuda_graph(sine, x), x.sin())
    assert sine.call_count == 6


def test_a_nested_call_becomes_part_of_the_outer_graph():
    inner = CallCounter(torch.sin)
    outer = CallCounter(lambda x: graphs.run_with_cuda_graph(inner, graphs.run_with_cuda_graph(inner, x)))
    for x in sample_normal(5, 3):
        torch.testing.assert_close(graphs.run_with_cuda_graph(outer, x), x.sin().sin())
    assert (outer.call_count, inner.call_count) == (3, 6)


@pytest.mark.parametrize("backend", [torch.backends.cudnn.conv, torch.backends.cuda.matmul])
def test_each_tf32_setting_has_its_own_graph(backend, request):
    sine = CallCounter(torch.sin)
    request.addfinalizer(partial(setattr, backend, "fp32_precision", backend.fp32_precision))
    for precision in ("ieee", "tf32"):
        backend.fp32_precision = precision
        for x in sample_normal(4, 3):
            graphs.run_with_cuda_graph(sine, x)
    assert sine.call_count == 6


def test_a_graph_over_the_memory_limit_is_not_retained(monkeypatch):
    monkeypatch.setattr(graphs, "_get_memory_limit", lambda device: 8)
    sine = CallCounter(torch.sin)
    for x in sample_normal(6, 3):
        torch.testing.assert_close(graphs.run_with_cuda_graph(sine, x), x.sin())
    assert sine.call_count == 7  # one capture


@requires_cuda
def test_an_invalidated_capture_leaves_the_device_usable():
    def synchronise_stream(x):
        torch.cuda.current_stream().synchronize()
        return x.sin()

    for x in sample_normal(5, 3):
        torch.testing.assert_close(graphs.run_with_cuda_graph(synchronise_stream, x), x.sin())
        torch.testing.assert_close(graphs.run_with_cuda_graph(torch.cos, x), x.cos())
    assert torch.randn(100, device=DEVICE).std() > 0.5
    torch.cuda.empty_cache()


@requires_cuda
def test_graphs_share_memory_pool():
    def allocate_large_product(x):
        return (x.expand(2048, -1) @ x.expand(len(x), -1)).sum(0)

    reserved = []
    for size in range(4096, 4080, -1):
        for x in sample_normal(3, size):
            torch.testing.assert_close(
                graphs.run_with_cuda_graph(allocate_large_product, x),
                allocate_large_product(x),
                rtol=1e-3,
                atol=1,
            )
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] - reserved[0] < 2**27  # each call needs about as much
