"""Making a rank's engine, from a checkpoint or from the model's first weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch
from torch import nn

from trainer_core.model.kernels.allocator import RETURN_FREED, allocating
from trainer_core.model.kernels.attention import own_attention
from trainer_core.model.kernels.cpu_products import fast_products, usable_half
from trainer_core.model.kernels.deterministic import deterministic_kernels
from trainer_core.model.kernels.grouped_products import autocast_grouped_products
from trainer_core.model.weights.meta import materialize
from trainer_core.model.weights.shards import Shard
from trainer_core.model.weights.slices import WEIGHT, Box, Region, Slice
from trainer_core.model.weights.source import Reader, Source, StateLayout
from trainer_core.parallel.world import World
from trainer_core.plugins.backend import Backend, Engine, Spec
from trainer_core.run.checkpoints.reader import CheckpointReader
from trainer_core.startup.blueprint import Blueprint


class ContinuedReader:
    """Reads from a checkpoint, and from the starting weights for the tensors that the checkpoint leaves out."""

    def __init__(self, checkpoint: CheckpointReader, blueprint: Blueprint) -> None:
        self._checkpoint, self._blueprint = checkpoint, blueprint

    def read(self, name: str, kind: str, region: Region) -> torch.Tensor:
        return (self._checkpoint if name in self._blueprint.saved_shapes else self._blueprint).read(name, kind, region)

    def prefetch(self, slices: Sequence[Slice]) -> None:
        self._checkpoint.prefetch(part for part in slices if part.name in self._blueprint.saved_shapes)

    def optimizer_state(self, name: str) -> StateLayout:
        return self._checkpoint.optimizer_state(name)

    def release(self) -> None:
        self._checkpoint.release()
        self._blueprint.release()


def load_whole(blueprint: Blueprint, reader: Reader, device: str, dtype: torch.dtype) -> nn.Module:
    """The model with all its weights in this process, and so with no engine."""

    def stored(name: str, like: torch.Tensor) -> torch.Tensor:
        return reader.read(name, WEIGHT, Box.whole(tuple(like.shape))).reshape(like.shape)

    def whole(name: str, empty: nn.Parameter) -> nn.Parameter:
        values = stored(name, empty).to(device, None if name in blueprint.quantized else dtype, copy=True)
        return nn.Parameter(values, empty.requires_grad)

    materialize(blueprint.model, whole)
    for name, buffer in blueprint.buffers().items():
        buffer.copy_(stored(name, buffer))
    reader.release()
    return blueprint.model.to(device)


def load_engine(
    backend: Backend, blueprint: Blueprint, spec: Spec, world: World, checkpoint: CheckpointReader | None
) -> tuple[Engine, World]:
    """Returns the loaded engine, and the world as this backend divides it into replicas."""
    world = replace(world, ranks_per_replica=backend.ranks_per_replica())
    continued = ContinuedReader(checkpoint, blueprint) if checkpoint else None
    prefetch = continued.prefetch if continued else None
    drawn = blueprint.drawn_shapes().items() if world.size > 1 else ()
    still_drawn = {name: shape for name, shape in drawn if not (continued and name in blueprint.saved_shapes)}
    source = Source(continued or blueprint, world, spec.recipe.model.load_at_once, prefetch, still_drawn)
    blueprint.device = world.device
    for module in blueprint.model.modules():
        for key, buffer in module._buffers.items():
            if buffer is not None:
                module._buffers[key] = buffer.to(world.device)
    if buffers := blueprint.buffers():
        source.fill([Shard.whole(name, buffer).slice_of(buffer) for name, buffer in buffers.items()])
    with torch.random.fork_rng(devices=[]), allocating(RETURN_FREED):
        return backend.prepare(blueprint.model, spec, source, world), world


@contextmanager
def chosen_kernels(device: torch.device, spec: Spec) -> Iterator[None]:
    """Applies all of a run's process-wide changes to torch and transformers, and undoes them on exit."""
    repeatable = deterministic_kernels(device) if spec.exact else nullcontext()
    with (
        fast_products(device),
        usable_half(device, spec.dtype),
        own_attention(),
        autocast_grouped_products(),
        repeatable,
    ):
        yield
