"""Parts of tensors: flat ranges, as ZeRO cuts them, and boxes, as FSDP and tensor parallelism do."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

Shape = tuple[int, ...]
WEIGHT = "weight"


@dataclass(frozen=True)
class Box:
    offsets: Shape
    sizes: Shape

    @classmethod
    def whole(cls, shape: Shape) -> Box:
        return cls((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    def boxes(self, shape: Shape) -> list[Box]:
        return [self] if self.numel else []

    def overlap(self, other: Box) -> Box | None:
        starts = tuple(map(max, self.offsets, other.offsets))
        stops = (min(a + m, b + n) for a, m, b, n in zip(*self._sides(), *other._sides(), strict=True))
        sizes = tuple(stop - start for start, stop in zip(starts, stops, strict=True))
        return Box(starts, sizes) if all(size > 0 for size in sizes) else None

    def within(self, outer: Box) -> tuple[slice, ...]:
        """The index of this box in a tensor that holds `outer`."""
        return tuple(slice(a - b, a - b + n) for a, n, b in zip(*self._sides(), outer.offsets, strict=True))

    def _sides(self) -> tuple[Shape, Shape]:
        return self.offsets, self.sizes


@dataclass(frozen=True)
class Flat:
    """Elements `start` up to `stop` of the flattened tensor."""

    start: int
    stop: int

    @property
    def numel(self) -> int:
        return self.stop - self.start

    def boxes(self, shape: Shape) -> list[Box]:
        return list(_range_as_boxes(self.start, self.stop, tuple(shape)))


Region = Box | Flat


def _range_as_boxes(start: int, stop: int, shape: Shape) -> Iterator[Box]:
    """In order: the end of a row, whole rows, the start of a row."""
    if not shape:
        yield from [Box((), ())][start:stop]
        return
    row_size = math.prod(shape[1:])
    while start < stop:
        row, column = divmod(start, row_size)
        if column == 0 and (rows := (stop - start) // row_size):
            yield Box((row, *(0 for _ in shape[1:])), (rows, *shape[1:]))
            start += rows * row_size
        else:
            taken = min(stop - start, row_size - column)
            for inner in _range_as_boxes(column, column + taken, shape[1:]):
                yield Box((row, *inner.offsets), (1, *inner.sizes))
            start += taken


def placed_boxes(region: Region, shape: Shape) -> Iterator[tuple[int, Box]]:
    """Each box of a region, with the element at which it starts in the region's own flattened data."""
    position = 0
    for box in region.boxes(shape):
        yield position, box
        position += box.numel


def cut(whole: torch.Tensor, region: Region) -> torch.Tensor:
    if isinstance(region, Flat):
        return whole.reshape(-1)[region.start : region.stop]
    return whole[region.within(Box.whole(tuple(whole.shape)))]


@dataclass(frozen=True)
class Slice:
    """The part of a tensor that one rank holds."""

    name: str
    """The parameter's name in the unwrapped model."""
    shape: Shape
    """The shape of the whole tensor."""
    region: Region
    tensor: torch.Tensor
    kind: str = WEIGHT
    """`weight`, or the key in a torch optimizer's state, such as `exp_avg` or `step`."""
