"""Reading, checking and writing the `.idx` file. docs/data.md has the layout."""

import os
import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from indexed_data.errors import DataError

_MAGIC = b"MMIDIDX\0\0"
_VERSION = 1
_HEADER = struct.Struct("<9sQBQQ")
# Codes 6 and 7 are floats, whose widths differ between tools.
_TOKEN_TYPES: dict[int, np.dtype] = {
    code: np.dtype(name) for code, name in {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}.items()
}
# Long arrays are walked in pieces, so that memory does not grow with the corpus.
_CHUNK = 1 << 20

RECOPY = "Copy the dataset again, or rebuild it with `trainer index`."


class Index(NamedTuple):
    dtype: np.dtype
    lengths: np.ndarray
    byte_starts: np.ndarray
    tokens: int


def token_type(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size < 65_500 else "<i4")


def read_index(file: BinaryIO, path: Path) -> Index:
    """Map an open `.idx` file, refusing one that is cut or contradicts itself."""
    header = file.read(_HEADER.size)
    if not _MAGIC.startswith(header[: len(_MAGIC)]):
        raise DataError(f"{path} is not an index in Megatron's MMIDIDX format. Build one with `trainer index`.")
    if len(header) < _HEADER.size:
        raise DataError(f"{path} is cut short: it has only {len(header)} bytes. {RECOPY}")
    _, version, code, count, boundary_count = _HEADER.unpack(header)
    if version != _VERSION:
        raise DataError(f"{path} has format version {version}, and only version {_VERSION} exists. {RECOPY}")
    if code not in _TOKEN_TYPES:
        raise DataError(f"{path} has token type {code}, which is not a supported integer type. {RECOPY}")

    size = os.fstat(file.fileno()).st_size
    expected = _HEADER.size + 12 * count + 8 * boundary_count
    if size not in (expected, expected + count):  # megatron-core may append a mode byte for each sequence
        state = "cut short" if size < expected else "damaged"
        raise DataError(f"{path} is {state}: it has {size:,} bytes where its header needs {expected:,}. {RECOPY}")

    data = np.memmap(file, np.uint8, "r")
    lengths = np.frombuffer(data, "<i4", count, _HEADER.size)
    byte_starts = np.frombuffer(data, "<i8", count, _HEADER.size + 4 * count)
    dtype = _TOKEN_TYPES[code]
    position = 0
    for first in range(0, count, _CHUNK):
        chunk = lengths[first : first + _CHUNK]
        starts, position = _lay_out(chunk, dtype, position)
        wrong = (chunk < 0) | (starts != byte_starts[first : first + _CHUNK])
        if wrong.any():
            document = first + int(wrong.argmax())
            raise DataError(f"{path} is damaged: lengths and positions disagree at document {document:,}. {RECOPY}")
    return Index(dtype, lengths, byte_starts, position // dtype.itemsize)


def write_index(file: BinaryIO, lengths: np.ndarray, dtype: np.dtype) -> None:
    """Write an index in which each sequence is one document."""
    code = next(code for code, known in _TOKEN_TYPES.items() if known == dtype)
    count = len(lengths)
    file.write(_HEADER.pack(_MAGIC, _VERSION, code, count, count + 1))
    for first in range(0, count, _CHUNK):
        file.write(lengths[first : first + _CHUNK].astype("<i4").tobytes())
    position = 0
    for first in range(0, count, _CHUNK):
        starts, position = _lay_out(lengths[first : first + _CHUNK], dtype, position)
        file.write(starts.astype("<i8").tobytes())
    for first in range(0, count + 1, _CHUNK):
        file.write(np.arange(first, min(first + _CHUNK, count + 1), dtype="<i8").tobytes())


def _lay_out(lengths: np.ndarray, dtype: np.dtype, position: int) -> tuple[np.ndarray, int]:
    """The byte at which each sequence starts when the first starts at `position`, and the byte after the last."""
    sizes = lengths.astype(np.int64) * dtype.itemsize
    ends = np.cumsum(sizes) + position
    return ends - sizes, int(ends[-1])
