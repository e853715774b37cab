"""Moves weights and a torch optimizer's state in and out by name, however an engine lays them out."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from trainer_core.errors import RunError
from trainer_core.model.weights.slices import Box, Region, Shape, Slice
from trainer_core.model.weights.source import Source

# Optimizers keep counters as fp32 tensors or as Python numbers. The stored type tells which.
_NUMBER_DTYPES = {int: torch.int64, float: torch.float64}


@dataclass(frozen=True)
class Shard:
    """Describes where one rank keeps its part of a parameter. An engine passes these to `shard_state` and
    `load_shards`."""

    name: str
    """The parameter's name in the unwrapped model."""
    shape: Shape
    """The shape of the full parameter."""
    region: Region
    """The `Box` or `Flat` range of the full parameter that this rank holds."""
    owner: torch.Tensor
    """The tensor that the optimizer updates, or that holds a frozen weight."""
    offset: int | None = None
    """Where the part starts in `owner`, if that is a flat buffer shared with other parameters."""

    @classmethod
    def whole(cls, name: str, parameter: torch.Tensor) -> "Shard":
        """Returns the shard of a parameter that this rank holds in full."""
        return cls(name, tuple(parameter.shape), Box.whole(tuple(parameter.shape)), parameter)

    def slice_of(self, tensor: torch.Tensor, kind: str = "weight") -> Slice:
        """Returns this parameter's part of a tensor that is laid out like `owner`, as a view."""
        local = tensor.detach()
        if hasattr(local, "to_local"):
            local = local.to_local()
        if self.offset is not None:
            local = local.view(-1).narrow(0, self.offset, self.region.numel)
        return Slice(self.name, self.shape, self.region, local, kind)


Holder = tuple[Shard, torch.optim.Optimizer]


class StateElsewhere(ABC):
    """An optimizer whose state is kept by other optimizers."""

    @abstractmethod
    def holder_of(self, shard: Shard) -> Holder | None:
        """Returns the shard and the optimizer that hold the parameter's state on this rank, or None."""


def shard_state(shards: Iterable[Shard], optimizer: torch.optim.Optimizer) -> Iterator[Slice]:
    """Yields views of the shards' weights and optimizer state. An engine can return them from `Engine.state`."""
    for shard in shards:
        yield shard.slice_of(shard.owner)
        if holder := _holder_of(shard, optimizer):
            yield from _state_of(*holder)


def _state_of(shard: Shard, optimizer: torch.optim.Optimizer) -> Iterator[Slice]:
    for kind, value in optimizer.state.get(shard.owner, {}).items():
        if type(value) in _NUMBER_DTYPES:
            value = torch.tensor(value, dtype=_NUMBER_DTYPES[type(value)])
        if isinstance(value, torch.Tensor):
            elementwise = value.shape == shard.owner.shape and value.ndim > 0
            yield shard.slice_of(value, kind) if elementwise else _whole(shard.name, kind, value)
        elif value is not None:
            raise RunError(f"the optimizer keeps {kind} as a {type(value).__name__}, which cannot be saved")


def load_shards(shards: Sequence[Shard], optimizer: torch.optim.Optimizer, source: Source) -> None:
    """Fills the shards' weights from `source` and, in a resumed run, creates and fills their optimizer state.

    Every rank must call it equally often, because it calls `Source.fill`.
    """
    slices = [shard.slice_of(shard.owner) for shard in shards]
    holders = [holder for shard in shards if (holder := _holder_of(shard, optimizer))]
    for shard, keeper in holders:
        # Fused optimizers keep their counters beside the weights; the others keep them on the host.
        on_device = keeper.defaults.get("fused") or keeper.defaults.get("capturable")
        for kind, (shape, dtype) in source.optimizer_state(shard.name).items():
            state = keeper.state[shard.owner]
            if shape == shard.shape and (shape or kind != "step"):
                if kind not in state:
                    state[kind] = torch.zeros_like(shard.owner, dtype=dtype)
                slices.append(shard.slice_of(state[kind], kind))
            else:
                if kind not in state or not shape:
                    device = shard.owner.device if shape or on_device else None
                    state[kind] = torch.zeros(shape, dtype=dtype, device=device)
                slices.append(_whole(shard.name, kind, state[kind]))
    source.fill(slices)
    for state in (keeper.state.get(shard.owner, {}) for shard, keeper in holders):
        for kind, value in state.items():
            if isinstance(value, torch.Tensor) and value.ndim == 0 and value.dtype in _NUMBER_DTYPES.values():
                state[kind] = value.item()


def _holder_of(shard: Shard, optimizer: torch.optim.Optimizer) -> Holder | None:
    return optimizer.holder_of(shard) if isinstance(optimizer, StateElsewhere) else (shard, optimizer)


def _whole(name: str, kind: str, tensor: torch.Tensor) -> Slice:
    return Slice(name, tuple(tensor.shape), Box.whole(tuple(tensor.shape)), tensor, kind)
