"""A tensor that is computed from stored ones, some rows at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from trainer_core.model.weights.slices import Shape
from trainer_core.model.weights.tensor_files import Readable


@dataclass(frozen=True)
class Derived:
    path: Path
    dtype: torch.dtype
    shape: Shape
    rows: Callable[[int, int], torch.Tensor]
    """From the first number up to the second, along the first dimension."""

    def read(self, first: int, count: int) -> torch.Tensor:
        size = math.prod(self.shape[1:])
        start, skipped = divmod(first, size)
        return self.rows(start, math.ceil((first + count) / size)).reshape(-1)[skipped : skipped + count]


def rows_of(tensor: Readable, start: int, stop: int) -> torch.Tensor:
    size = math.prod(tensor.shape[1:])
    return tensor.read(start * size, (stop - start) * size).view(stop - start, *tensor.shape[1:])


def whole(tensor: Readable) -> torch.Tensor:
    return tensor.read(0, math.prod(tensor.shape)).view(tensor.shape)
