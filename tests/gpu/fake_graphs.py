"""CUDA graphs, simulated for the interpreter: a replay repeats the recorded calls with their tensors and scalars."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map
from triton.runtime.interpreter import InterpretedFunction


class Graph(TorchDispatchMode):
    replays, capturing = 0, False

    def capture_begin(self, **_):
        def launch(kernel, *arguments, run=InterpretedFunction.run, **options):
            self.calls.append(lambda: run(kernel, *arguments, **options))

        self.calls, self.launches = [], patch.object(InterpretedFunction, "run", launch)
        self.launches.start()
        Graph.capturing = True
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        self.launches.stop()
        Graph.capturing = False

    def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
        def call():
            return operator(*arguments, **options or {})

        result = call()
        if not operator.is_view:
            self.calls.append(lambda: tree_map(torch.Tensor.copy_, result, call()))
        return result

    def replay(self):
        Graph.replays += 1
        for call in self.calls:
            call()


def wait_for_the_device():
    """What no graph can record, on a card or here."""
    if Graph.capturing:
        raise RuntimeError("operation not permitted when stream is capturing")
    if torch.cuda.is_available():
        torch.cuda.current_stream().synchronize()


def simulate(monkeypatch, buckets):
    """Returns a stream to record on."""
    monkeypatch.setattr("foredraft.models.backends.gpu.graphs.BUCKETS", buckets)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    for name in ("graph_pool_handle", "synchronize", "stream"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: nullcontext())
    return SimpleNamespace(device=None, synchronize=lambda: None)


def install(runner, monkeypatch, buckets):
    monkeypatch.setattr(Graph, "replays", 0)
    runner._stream = simulate(monkeypatch, buckets)
