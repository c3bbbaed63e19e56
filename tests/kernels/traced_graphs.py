"""A substitute for CUDA graphs on a CPU."""

import math

from torch.fx.experimental.proxy_tensor import make_fx

from stm.kernels import graphs


class TracedGraph:
    """Like a CUDA graph, it runs Python once, and then repeats the operators that it recorded."""

    def __init__(self, function, inputs, peer):
        self.traced = make_fx(lambda *tensors: function(*tensors))(*inputs)
        self.byte_count = sum(t.nbytes for t in inputs)

    def replay(self, tensors):
        return self.traced(*tensors)


def emulate_graphs(monkeypatch):
    monkeypatch.setattr(graphs, "_get_current_stream", lambda device: "stream")
    monkeypatch.setattr(graphs, "_get_memory_limit", lambda device: math.inf)
    monkeypatch.setattr(graphs, "_Graph", TracedGraph)
    monkeypatch.setattr(graphs, "_pools", {})
