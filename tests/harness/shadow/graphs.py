"""CUDA graphs for the stand-in. As in a real one, a replay runs no Python, and uses the tensors that were captured."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.harness.shadow import log
from tests.harness.shadow.tensors import tensors_in


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            self._calls.append((operator, args, kwargs or {}, tensors_in(result)))
        return result

    def replay(self):
        log.log.kernels["graph replay"] += 1
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, places in self._calls:
                for place, result in zip(places, tensors_in(operator(*args, **kwargs)), strict=True):
                    if place.data_ptr() != result.data_ptr():
                        place.copy_(result)


@contextmanager
def capturing(graph, **_):
    log.log.kernels["graph capture"] += 1
    waits = log.drains
    with graph:
        yield
    if log.drains > waits:
        raise RuntimeError("operation not permitted when stream is capturing")
