"""Captures a decoding step as a CUDA graph, so that the host launches it whole instead of kernel by kernel."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, StaticLayer

from trainer_core.errors import RunError
from trainer_core.generate.caches import buffers_of

_PLACES_IN_A_BUCKET = 256
Step = Callable[[Tensor, Tensor, Cache], Tensor]
"""Given the rows' last ids, the mask and a cache, returns the next logits."""


class GraphedSteps:
    """Decodes on the buffers of a plain cache, with shapes that are rounded up so that they seldom change."""

    def __init__(self, cache: Any) -> None:
        self._buffers = buffers_of(cache)
        self._graph: _Graph | None = None

    def next_logits(self, step: Step, ids: Tensor, mask: Tensor) -> Tensor:
        (rows, length), (most_rows, _, most_places, _) = mask.shape, self._buffers[0][0].shape
        shape = min(1 << (rows - 1).bit_length(), most_rows), min(length + -length % _PLACES_IN_A_BUCKET, most_places)
        if self._graph is None or self._graph.shape != shape:
            self._graph = None  # so that two never hold memory at once
            self._graph = _Graph(step, self._buffers, shape, length - 1)
        return self._graph.replay(ids, mask)


class _Graph:
    """Rows beyond the batch are computed too, and ignored. Places beyond its length are masked."""

    def __init__(self, step: Step, buffers: list[list[Tensor]], shape: tuple[int, int], filled: int) -> None:
        self.shape, (rows, places), device = shape, shape, buffers[0][0].device
        self._ids = torch.zeros(rows, 1, dtype=torch.long, device=device)
        self._mask = torch.ones(shape, dtype=torch.long, device=device)
        self._filled, counts = (torch.full([size], filled, device=device) for size in (1, len(buffers)))
        layers = [StaticLayer(places) for _ in buffers]
        for layer, pair, count in zip(layers, buffers, counts, strict=True):
            layer.keys, layer.values = (buffer[:rows, :, :places] for buffer in pair)
            layer.cumulative_length, layer.device, layer.is_initialized = count, device, True
            for tensor in (layer.keys, layer.values):
                tensor[:, :, filled:].zero_()  # a mask does not hide a NaN

        def work() -> Tensor:
            counts.copy_(self._filled)  # each layer counts its own up
            return step(self._ids, self._mask, Cache(layers))

        self._graph, self._logits = _captured(work, device)

    def replay(self, ids: Tensor, mask: Tensor) -> Tensor:
        rows, length = mask.shape
        self._ids[:rows], self._mask[:rows, :length] = ids, mask
        self._mask[:, length:].zero_()
        self._filled.fill_(length - 1)
        self._graph.replay()
        return self._logits[:rows]


def _captured(work: Callable[[], Tensor], device: torch.device) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    graph, stream = torch.cuda.CUDAGraph(), _side_stream(device)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()  # libraries set themselves up in their first call, which cannot be captured
    try:
        # Other threads may use the GPU meanwhile, to save a checkpoint.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            return graph, work()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        cause = str(error.__context__ or error).partition("\n")[0]
        raise RunError(
            f"train.cuda_graphs: this model's decoding cannot be captured ({cause}); set it to false"
        ) from None


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """There is only one, because cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)
