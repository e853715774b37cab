"""Splits a global batch among the replicas, and each replica's share into micro-batches."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, TypeVar

import torch

from trainer_core.data.randomness import read_row
from trainer_core.model.labels import Batch
from trainer_core.model.losses.shared_prompts import with_plan
from trainer_core.parallel.world import World
from trainer_core.plugins.task import BatchSize, Task
from trainer_core.prefetch import ahead, in_threads

T = TypeVar("T")
_THREADS, _ROWS_AHEAD = 32, 256


@dataclass(frozen=True)
class MicroBatch:
    batch: Batch
    size: BatchSize
    dummy: bool
    """Whether this is a filler, which a rank with no rows runs to match the others' passes. Its loss is ignored."""

    def on(self, device: torch.device) -> Batch:
        return {name: tensor.to(device, non_blocking=True) for name, tensor in self.batch.items()}


def share_of(numbers: range, replica: int, replicas: int, most: int, exact: bool = False) -> list[range]:
    """Returns the row numbers of one replica's micro-batches. All replicas get equally many, so some may be empty."""
    if exact:  # the batch is split into micro-batches first, and micro-batch k goes to replica k mod N
        firsts = range(0, len(numbers), most * replicas)
        return [numbers[first + replica * most : first + (replica + 1) * most] for first in firsts]
    own = _part(numbers, replica, replicas)
    count = math.ceil(math.ceil(len(numbers) / replicas) / most)
    return [_part(own, index, count) for index in range(count)]


def read_ahead(row: Callable[[int], Any], numbers: Iterator[int]) -> Callable[[int], Any]:
    """Returns `row`, for a caller that will ask for these `numbers` in order. Threads read them ahead of it."""

    def numbered(number: int) -> tuple[int, Any]:
        return number, row(number)

    # The first row builds the order, which the threads then share.
    coming = chain(map(numbered, islice(numbers, 1)), in_threads(numbered, numbers, _THREADS, _ROWS_AHEAD))

    def taken(number: int) -> Any:
        found, value = next(coming)
        assert found == number
        return value

    return taken


def own_rows(task: Task, numbers: range, world: World) -> Iterator[int]:
    """Yields the rows of a step that `micro_batches` reads on this rank, in that order."""
    train = task.recipe.train
    if task.rolls_out or task.length_of is not None:
        yield from numbers
        return
    for part in share_of(numbers, world.data_rank, world.data_size, train.rows_at_once, train.exact):
        yield from part or numbers[:1]


def fed(task: Task, batches: Generator[T, None, None]) -> Generator[T, None, None]:
    return ahead(batches) if task.prefetches else batches


def micro_batches(
    task: Task, row: Callable[[int], Any], numbers: range, world: World, most: int | None = None
) -> Generator[MicroBatch, None, None]:
    most, exact = most or task.recipe.train.rows_at_once, task.recipe.train.exact
    if task.length_of is not None:
        shares = [share_of(numbers, replica, world.data_size, most, exact) for replica in range(world.data_size)]
        row = _by_length(task, row, numbers, shares)
    for part in share_of(numbers, world.data_rank, world.data_size, most, exact):
        yield _micro_batch(task, [read_row(task, row, number) for number in part or numbers[:1]], not part, world)


def _by_length(
    task: Task, row: Callable[[int], Any], numbers: range, shares: list[list[range]]
) -> Callable[[int], Any]:
    """Renumbers the rows, so that lengths are similar within a micro-batch and among those that run together."""
    assert task.length_of is not None
    rows = sorted((read_row(task, row, number) for number in numbers), key=task.length_of, reverse=True)
    rounds = zip(*shares, strict=True)
    return dict(zip((number for parts in rounds for part in parts for number in part), rows, strict=True)).__getitem__


def _micro_batch(task: Task, rows: Sequence[Any], dummy: bool, world: World) -> MicroBatch:
    batch = task.collate(rows)
    size = BatchSize(0, 0, 0) if dummy else task.measure(batch)
    if task.shares_prompts and not task.recipe.train.exact:  # a stored exact run must keep its rounding
        batch = with_plan(batch)
    if world.device.type == "cuda":
        with torch.cuda.device(world.device):  # a prefetch thread would otherwise use GPU 0
            batch = {name: tensor.pin_memory() for name, tensor in batch.items()}
    return MicroBatch(batch, size, dummy)


def _part(numbers: range, index: int, parts: int) -> range:
    size, extra = divmod(len(numbers), parts)
    start = index * size + min(index, extra)
    return numbers[start : start + size + (index < extra)]
