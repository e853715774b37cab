"""Keeps the inputs of recomputed blocks in host memory between the forward and the backward pass."""

import inspect
import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainer_core.model.blocks import recompute_activations

_PIECE_BYTES = 1 << 26  # torch rounds each pinned allocation up to a power of two


class _Stashed:
    """A tensor's copy on the host. Both ways, it travels on `stream` while the device goes on computing."""

    def __init__(self, tensor: Tensor, stream: torch.cuda.Stream, earlier: "weakref.ref[_Stashed] | None") -> None:
        self._stream, self._earlier = stream, earlier
        self._order = tensor.dim_order()  # it must come back with its strides, which choose the kernels
        dense = tensor.detach().permute(self._order).contiguous()
        self._blank = partial(torch.empty, dense.shape, dtype=dense.dtype, device=dense.device)
        self._pieces = [torch.empty(one.shape, dtype=one.dtype, pin_memory=True) for one in _pieces_of(dense)]
        self._copy(self._pieces, _pieces_of(dense), dense)
        self._coming: tuple[Tensor, torch.cuda.Event] | None = None

    def take(self) -> Tensor:
        (dense, arrived), self._coming = self._fetch(), None
        if self._earlier is not None and (earlier := self._earlier()) is not None:
            earlier._fetch()  # the backward pass needs it next
        torch.cuda.current_stream().wait_event(arrived)
        return dense.permute([self._order.index(axis) for axis in range(dense.ndim)])

    def _fetch(self) -> tuple[Tensor, torch.cuda.Event]:
        if self._coming is None:
            dense = self._blank()
            self._copy(_pieces_of(dense), self._pieces, dense)
            self._coming = dense, self._stream.record_event()
        return self._coming

    def _copy(self, targets: list[Tensor], sources: list[Tensor], on_device: Tensor) -> None:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        on_device.record_stream(self._stream)  # so that its memory is not reused before the copy ends


def _pieces_of(dense: Tensor) -> list[Tensor]:
    return list(dense.view(-1).split(_PIECE_BYTES // dense.itemsize))


class Offloading:
    """Recomputes blocks, and offloads the hidden states that enter them. On a CPU those are on the host already."""

    def __init__(self) -> None:
        self._stream: torch.cuda.Stream | None = None
        self._latest: weakref.ref[_Stashed] | None = None

    def add(self, block: nn.Module) -> None:
        first = next(iter(list(inspect.signature(type(block).forward).parameters)[1:]), None)
        recompute_activations(block)
        block.forward = partial(self._run, block.forward, first)

    def _run(self, forward: Any, first: str | None, /, *args: Any, **kwargs: Any) -> Any:
        if not args and first in kwargs:  # only positional arguments pass through the hooks
            args = (kwargs.pop(first),)
        # The hooks outlive this call, so they must not hold the tensor. Other inputs are shared between blocks.
        with torch.autograd.graph.saved_tensors_hooks(partial(self._pack, id(args[0]) if args else 0), _unpack):
            return forward(*args, **kwargs)

    def _pack(self, wanted: int, tensor: Tensor) -> Tensor | _Stashed:
        if id(tensor) != wanted or not tensor.is_cuda:
            return tensor.detach()
        self._stream = self._stream or torch.cuda.Stream()
        stashed = _Stashed(tensor, self._stream, self._latest)
        self._latest = weakref.ref(stashed)
        return stashed


def _unpack(saved: Tensor | _Stashed) -> Tensor:
    return saved.take() if isinstance(saved, _Stashed) else saved
