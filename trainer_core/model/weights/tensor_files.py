"""Reads regions of tensors that lie in pieces in safetensors files, touching only the rows that are needed."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from trainer_core.model.weights.slices import Box, Region, Shape, placed_boxes
from trainer_core.stores import Location, StorePath, store_path

_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    **{"U8": torch.uint8, "BOOL": torch.bool},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu},
}
_LARGEST_HEADER = 100_000_000  # the format's own limit


@dataclass(frozen=True)
class StoredTensor:
    path: StorePath
    start: int
    dtype: torch.dtype
    shape: Shape

    def read(self, first: int, count: int) -> torch.Tensor:
        data = torch.empty(count * self.dtype.itemsize, dtype=torch.uint8)
        self.path.read_into(data.numpy().data, self.start + first * self.dtype.itemsize)
        return data.view(self.dtype)


@dataclass(frozen=True)
class Derived:
    """A tensor that is computed from stored ones, some rows at a time."""

    path: StorePath
    dtype: torch.dtype
    shape: Shape
    rows: Callable[[int, int], torch.Tensor]
    """Called with `start` and `stop`, it returns that range of the first dimension."""

    def read(self, first: int, count: int) -> torch.Tensor:
        size = math.prod(self.shape[1:])
        start, skipped = divmod(first, size)
        return self.rows(start, math.ceil((first + count) / size)).reshape(-1)[skipped : skipped + count]


Readable = StoredTensor | Derived
"""A tensor whose `read` returns a range of its flattened elements."""


def list_tensors(location: Location) -> dict[str, StoredTensor]:
    """Returns the tensors in a safetensors file. Raises ValueError if the file is truncated or in another format."""
    path = store_path(location)
    size = path.size()
    length = int.from_bytes(path.read_range(0, min(size, 8)), "little")
    if length > min(size - 8, _LARGEST_HEADER):
        raise ValueError("it is not a safetensors file")
    header = json.loads(path.read_range(8, length))
    header.pop("__metadata__", None)
    found = {}
    for name, entry in header.items():
        if 8 + length + entry["data_offsets"][1] > size:
            raise ValueError("it is truncated")
        if entry["dtype"] not in _DTYPES:
            raise ValueError(f"{name} is stored as {entry['dtype']}, which cannot be trained")
        start = 8 + length + entry["data_offsets"][0]
        found[name] = StoredTensor(path, start, _DTYPES[entry["dtype"]], tuple(entry["shape"]))
    return found


def rows_of(tensor: Readable, start: int, stop: int) -> torch.Tensor:
    size = math.prod(tensor.shape[1:])
    return tensor.read(start * size, (stop - start) * size).view(stop - start, *tensor.shape[1:])


def whole(tensor: Readable) -> torch.Tensor:
    return tensor.read(0, math.prod(tensor.shape)).view(tensor.shape)


def region_of(tensor: Readable, region: Region) -> torch.Tensor:
    return read_region([(Box.whole(tensor.shape), tensor)], tensor.shape, region)


def read_region(pieces: Sequence[tuple[Region, Readable]], shape: Shape, region: Region) -> torch.Tensor:
    """Reads `region` of the tensor that `pieces` make up, and returns it flattened."""
    result = torch.empty(region.numel, dtype=pieces[0][1].dtype)
    for piece, stored in pieces:
        for read in reads_of(piece, shape, region):
            values = stored.read(read.first, read.size)
            if read.held.sizes:  # whole rows have been read
                values = values.view(-1, *read.held.sizes[1:])[(slice(None), *read.shared.within(read.held)[1:])]
            if read.shared.numel == region.numel:
                return values.reshape(-1)
            view = result[read.position : read.position + read.target.numel].view(read.target.sizes)
            view[read.shared.within(read.target)] = values
    return result


class Read(NamedTuple):
    """A range of a stored piece's elements, which contains the box that `held` and `target` share."""

    first: int
    size: int
    held: Box
    shared: Box
    target: Box
    position: int
    """Where `target` begins in the flattened region."""


def reads_of(piece: Region, shape: Shape, region: Region) -> Iterator[Read]:
    for (start, held), (position, target) in product(placed_boxes(piece, shape), placed_boxes(region, shape)):
        if (shared := held.overlap(target)) is not None:
            rows, row_size = shared.within(held)[0] if held.sizes else slice(0, 1), math.prod(held.sizes[1:])
            yield Read(
                start + rows.start * row_size, (rows.stop - rows.start) * row_size, held, shared, target, position
            )


def write_tensors(tensors: dict[str, torch.Tensor], path: Path) -> None:
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from None
    # safetensors makes its files private, whatever the umask.
    path.chmod(path.parent.stat().st_mode & 0o666)
