"""Reads regions of tensors that lie in pieces in safetensors files, touching only the rows that are needed."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file

from trainer_core.model.weights.slices import Box, Region, Shape, placed_boxes
from trainer_core.stores.stubs import open_stored, size_of

_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    **{"U8": torch.uint8, "BOOL": torch.bool},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu},
}
_LARGEST_HEADER = 100_000_000  # the format's own limit


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    start: int
    dtype: torch.dtype
    shape: Shape

    def read(self, first: int, count: int) -> torch.Tensor:
        # Read, not mapped: the disk is then used now, inside this rank's wave, and no page stays resident.
        data = torch.empty(count * self.dtype.itemsize, dtype=torch.uint8)
        with open_stored(self.path) as file:
            file.seek(self.start + first * self.dtype.itemsize)
            if file.readinto(data.numpy().data) != len(data):
                raise OSError(f"{self.path} is truncated")
        return data.view(self.dtype)


@dataclass(frozen=True)
class Derived:
    """A tensor that is computed from stored ones, some rows at a time."""

    path: Path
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


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    """Returns the tensors in a safetensors file. Raises ValueError if the file is truncated or in another format."""
    with open_stored(path) as file:
        length, size = int.from_bytes(file.read(8), "little"), size_of(path)
        if length > min(size, _LARGEST_HEADER):
            raise ValueError("it is not a safetensors file")
        header = json.loads(file.read(length))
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
    wanted = list(placed_boxes(region, shape))
    result = torch.empty(region.numel, dtype=pieces[0][1].dtype)
    for piece, stored in pieces:
        for position, held in placed_boxes(piece, shape):
            for target_position, target in wanted:
                if (shared := held.overlap(target)) is None:
                    continue
                values = _read_box(stored, position, held, shared)
                if shared.numel == region.numel:
                    return values.reshape(-1)
                view = result[target_position : target_position + target.numel].view(target.sizes)
                view[shared.within(target)] = values
    return result


def _read_box(stored: Readable, position: int, held: Box, part: Box) -> torch.Tensor:
    if not held.sizes:
        return stored.read(position, 1).view(())
    rows, *inner = part.within(held)
    row_size = math.prod(held.sizes[1:])
    values = stored.read(position + rows.start * row_size, part.sizes[0] * row_size)
    return values.view(part.sizes[0], *held.sizes[1:])[(slice(None), *inner)]


def write_tensors(tensors: dict[str, torch.Tensor], path: Path) -> None:
    save_file(tensors, path, metadata={"format": "pt"})
    # safetensors makes its files private, whatever the umask.
    path.chmod(path.parent.stat().st_mode & 0o666)
