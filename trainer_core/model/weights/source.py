"""Loads weights and optimizer state into an engine."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

import torch

from trainer_core.launch import watchdog
from trainer_core.model.weights.drawing import fill_drawn
from trainer_core.model.weights.slices import WEIGHT, Box, Region, Shape, Slice
from trainer_core.parallel.world import World
from trainer_core.prefetch import ahead

StateLayout = Mapping[str, tuple[Shape, torch.dtype]]


class Reader(Protocol):
    """A checkpoint, or a model's starting weights."""

    def read(self, name: str, kind: str, region: Region) -> torch.Tensor: ...

    def optimizer_state(self, name: str) -> StateLayout: ...

    def release(self) -> None: ...


class Source:
    """Fills an engine's slices from a checkpoint, published weights or the model's own initialiser."""

    def __init__(
        self,
        reader: Reader,
        world: World,
        load_at_once: int,
        prefetch: Callable[[Sequence[Slice]], None] | None = None,
        drawn: Mapping[str, Shape] | None = None,
    ) -> None:
        self._prefetch, self._drawn = prefetch, drawn or {}
        self._reader = reader
        self._world = world
        self._load_at_once = load_at_once

    def optimizer_state(self, name: str) -> StateLayout:
        """Returns the shape and dtype of each kind of optimizer state saved for a parameter. It is empty in a new
        run."""
        return self._reader.optimizer_state(name)

    def fill(self, slices: Iterable[Slice]) -> None:
        """Copies the values of each slice into its tensor.

        Every rank must call this equally often, because a node's ranks take turns to read and wait for each other.
        """
        wanted = [part for part in slices if part.region.numel]
        if self._drawn:
            with torch.no_grad():
                fill_drawn([part for part in wanted if part.name in self._drawn], self._drawn, self._draw, self._world)
            wanted = [part for part in wanted if part.name not in self._drawn]
        own_wave = self._world.local_rank // self._load_at_once
        for wave in range(int(self._world.max([own_wave])[0]) + 1):
            if wave == own_wave:
                self._read(wanted)
            self._world.barrier()
            watchdog.beat()

    def _draw(self, name: str) -> torch.Tensor:
        return self._reader.read(name, WEIGHT, Box.whole(self._drawn[name]))

    @torch.no_grad()
    def _read(self, slices: Sequence[Slice]) -> None:
        if self._prefetch:
            self._prefetch(slices)
        values = (self._reader.read(part.name, part.kind, part.region) for part in slices)
        for part, value in zip(slices, ahead(values), strict=True):
            part.tensor.copy_(value.reshape(part.tensor.shape))
            watchdog.beat()
        self._reader.release()
