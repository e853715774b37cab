"""Making a rank's engine, from a checkpoint or from the model's first weights."""

from dataclasses import replace

import torch
from torch import nn

from trainer_core.checkpoints.reader import CheckpointReader
from trainer_core.interfaces.backend import Engine
from trainer_core.launch.world import World
from trainer_core.models.blueprint import Blueprint
from trainer_core.models.storage import materialize
from trainer_core.speed.allocator import RETURN_FREED, allocating
from trainer_core.startup.setup import Setup
from trainer_core.state.shards import Shard
from trainer_core.state.slices import WEIGHT, Box, Region
from trainer_core.state.source import Reader, Source, StateLayout


class ContinuedReader:
    """A checkpoint, and the starting weights for what it leaves out."""

    def __init__(self, checkpoint: CheckpointReader, blueprint: Blueprint) -> None:
        self._checkpoint, self._blueprint = checkpoint, blueprint

    def read(self, name: str, kind: str, region: Region) -> torch.Tensor:
        return (self._checkpoint if name in self._blueprint.saved_shapes else self._blueprint).read(name, kind, region)

    def optimizer_state(self, name: str) -> StateLayout:
        return self._checkpoint.optimizer_state(name)

    def release(self) -> None:
        self._checkpoint.release()
        self._blueprint.release()


def load_whole(setup: Setup, reader: Reader, dtype: torch.dtype) -> nn.Module:
    """The setup's model with all its weights in this process, and so with no engine."""
    device = setup.layout.device

    def stored(name: str, like: torch.Tensor) -> torch.Tensor:
        return reader.read(name, WEIGHT, Box.whole(tuple(like.shape))).reshape(like.shape)

    materialize(
        setup.model, lambda name, p: nn.Parameter(stored(name, p).to(device, dtype, copy=True), p.requires_grad)
    )
    for name, buffer in setup.blueprint.buffers().items():
        buffer.copy_(stored(name, buffer))
    reader.release()
    return setup.model.to(device)


def load_engine(setup: Setup, world: World, checkpoint: CheckpointReader | None) -> tuple[Engine, World]:
    """Also returns the world as this backend divides it into replicas."""
    world = replace(world, ranks_per_replica=setup.backend.ranks_per_replica())
    blueprint = setup.blueprint
    reader = ContinuedReader(checkpoint, blueprint) if checkpoint else blueprint
    source = Source(reader, world, setup.recipe.model.load_at_once)
    for module in setup.model.modules():
        for key, buffer in module._buffers.items():
            if buffer is not None:
                module._buffers[key] = buffer.to(world.device)
    if buffers := blueprint.buffers():
        source.fill([Shard.whole(name, buffer).slice_of(buffer) for name, buffer in buffers.items()])
    with torch.random.fork_rng(devices=[]), allocating(RETURN_FREED):
        return setup.backend.prepare(setup.model, setup.spec, source, world), world
