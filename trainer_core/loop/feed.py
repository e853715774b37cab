"""Cuts a global batch among replicas and into micro-batches."""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

import torch

from trainer_core.errors import blaming
from trainer_core.interfaces.task import Batch, BatchSize, Datasets, Rows, Task
from trainer_core.launch.world import World
from trainer_core.loop.plan import Plan
from trainer_core.loop.randomness import seed_generators
from trainer_core.prefetch import ahead
from trainer_core.seeds import derive_seed

T = TypeVar("T")


@dataclass(frozen=True)
class MicroBatch:
    batch: Batch
    size: BatchSize
    filler: bool
    """It only keeps this rank in step with the others, and weighs nothing."""

    def on(self, device: torch.device) -> Batch:
        return {name: tensor.to(device, non_blocking=True) for name, tensor in self.batch.items()}


def training_rows(plan: Plan, datasets: Datasets) -> Callable[[int], Any]:
    """A function from a row's number in the run to the row."""

    @lru_cache(maxsize=2)
    def opened(start: int) -> Rows:
        segment = plan.segment_of(start)
        cursor = plan.stretches(start) if segment.has_cursor else []
        return datasets.train(segment.count, segment.seed, **({"cursor": cursor} if cursor else {}))

    def row(number: int) -> Any:
        start = plan.segment_of(number).start
        with blaming("data.train"):
            return opened(start)[number - start]

    return row


def share_of(numbers: range, replica: int, replicas: int, most: int) -> list[range]:
    """One replica's micro-batches. Every replica gets as many, so some may be empty."""
    own = _part(numbers, replica, replicas)
    count = math.ceil(math.ceil(len(numbers) / replicas) / most)
    return [_part(own, index, count) for index in range(count)]


def fed(task: Task, batches: Generator[T, None, None]) -> Generator[T, None, None]:
    return ahead(batches) if task.prefetches else batches


def micro_batches(
    task: Task, row: Callable[[int], Any], numbers: range, world: World
) -> Generator[MicroBatch, None, None]:
    for part in share_of(numbers, world.data_rank, world.data_size, task.recipe.train.rows_at_once):
        yield _micro_batch(task, [_read(task, row, number) for number in part or numbers[:1]], not part, world)


def _read(task: Task, row: Callable[[int], Any], number: int) -> Any:
    if not task.prefetches:  # so that a row which is augmented at random is the same on any rank and after a resume
        seed_generators(derive_seed(task.recipe.seed, "row", number))
    return row(number)


def _micro_batch(task: Task, rows: Sequence[Any], filler: bool, world: World) -> MicroBatch:
    batch = task.collate(rows)
    size = BatchSize(0, 0, 0) if filler else task.measure(batch)
    if world.device.type == "cuda":
        with torch.cuda.device(world.device):  # this may be another thread, whose device would be the first
            batch = {name: tensor.pin_memory() for name, tensor in batch.items()}
    return MicroBatch(batch, size, filler)


def _part(numbers: range, index: int, parts: int) -> range:
    size, extra = divmod(len(numbers), parts)
    start = index * size + min(index, extra)
    return numbers[start : start + size + (index < extra)]
