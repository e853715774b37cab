"""Parts of tensors: flat ranges, as in ZeRO, and boxes, as in FSDP and tensor parallelism."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

Shape = tuple[int, ...]
WEIGHT = "weight"


@dataclass(frozen=True)
class Box:
    """A rectangular region of a tensor, such as the rows that one rank holds under FSDP or tensor parallelism."""

    offsets: Shape
    """The index at which the box starts in each dimension."""
    sizes: Shape
    """The box's length in each dimension."""

    @classmethod
    def whole(cls, shape: Shape) -> Box:
        """Returns the box that covers all of a tensor of this shape."""
        return cls((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        """The number of elements in the box."""
        return math.prod(self.sizes)

    def boxes(self, shape: Shape) -> list[Box]:
        """Returns this box in a list, or an empty list if it has no elements. It mirrors `Flat.boxes`."""
        return [self] if self.numel else []

    def overlap(self, other: Box) -> Box | None:
        """Returns the intersection of the two boxes, or None if it is empty."""
        starts = tuple(map(max, self.offsets, other.offsets))
        sides = zip(self.offsets, self.sizes, other.offsets, other.sizes, strict=True)
        stops = (min(a + m, b + n) for a, m, b, n in sides)
        sizes = tuple(stop - start for start, stop in zip(starts, stops, strict=True))
        return Box(starts, sizes) if all(size > 0 for size in sizes) else None

    def within(self, outer: Box) -> tuple[slice, ...]:
        """Returns the index that selects this box from a tensor that holds only the box `outer`."""
        return tuple(slice(a - b, a - b + n) for a, n, b in zip(self.offsets, self.sizes, outer.offsets, strict=True))


@dataclass(frozen=True)
class Flat:
    """The elements from `start` up to, but not including, `stop` of a flattened tensor. ZeRO shards tensors this
    way."""

    start: int
    stop: int

    @property
    def numel(self) -> int:
        """The number of elements in the range."""
        return self.stop - self.start

    def boxes(self, shape: Shape) -> list[Box]:
        """Returns the boxes that cover this range in a tensor of the given shape, in order."""
        return list(_range_as_boxes(self.start, self.stop, tuple(shape)))


Region = Box | Flat


def region_of(fields: Sequence[Any]) -> Region:
    """Reverses `dataclasses.astuple`, also after the result has been sent as JSON."""
    first, second = fields
    return Flat(first, second) if isinstance(first, int) else Box(tuple(first), tuple(second))


def places_by_size(shapes: Mapping[str, Shape]) -> dict[str, int]:
    """Numbers the tensors from the largest, so that ranks which take them in turn get about equal shares."""
    return {name: place for place, name in enumerate(sorted(shapes, key=lambda name: (-math.prod(shapes[name]), name)))}


def _range_as_boxes(start: int, stop: int, shape: Shape) -> Iterator[Box]:
    """Yields the boxes of a flat range in order: the end of a row, full rows, and the start of a row."""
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
    """Yields each box of a region, after the offset at which it starts in the region's flattened data."""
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
    """The part of a weight, or of its optimizer state, that one rank holds. Checkpoints save and load slices."""

    name: str
    """The parameter's name in the unwrapped model."""
    shape: Shape
    """The shape of the whole tensor."""
    region: Region
    """The `Box` or `Flat` range of the whole tensor that this slice covers."""
    tensor: torch.Tensor
    """The values in `region`. `Source.fill` writes into it, so it must share memory with the engine's tensor."""
    kind: str = WEIGHT
    """`weight`, or the key in a torch optimizer's state, such as `exp_avg` or `step`."""
