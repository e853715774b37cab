"""Reading, checking and writing the `.idx` file. docs/reference/formats.md has the layout."""

import hashlib
import os
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from indexed_data.errors import DataError
from indexed_data.memory_maps import map_bytes

_MAGIC = b"MMIDIDX\0\0"
_OLDER_MAGIC = b"TNTIDX"
_VERSION = 1
_HEADER = struct.Struct("<9sQBQQ")
HEADER_BYTES = _HEADER.size
_FAIRSEQ_HEADER = struct.Struct("<9sQBQ")  # it has no document boundaries, and so no count of them
# Codes 6 and 7 are floats, whose widths differ between tools. Only fairseq has 9 and 10.
_TOKEN_TYPES: dict[int, np.dtype] = {
    code: np.dtype(name)
    for code, name in {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}.items()
}
# Long arrays are walked in pieces, so that memory does not grow with the corpus.
_CHUNK = 1 << 16

RECOPY = "Copy the dataset again, or rebuild it with `trainer index`."


class Index(NamedTuple):
    dtype: np.dtype
    lengths: np.ndarray
    byte_starts: np.ndarray
    boundaries: np.ndarray | None  # None in fairseq's layout

    def token_start(self, sequence: int) -> int:
        """Return the number of tokens before a sequence. `sequence` may be one past the last."""
        if sequence < len(self.lengths):
            return int(self.byte_starts[sequence]) // self.dtype.itemsize
        return self.token_start(sequence - 1) + int(self.lengths[-1]) if sequence else 0


def token_type(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size < 65_500 else "<i4")


class Layout(NamedTuple):
    """Where the arrays of an `.idx` file lie in it."""

    dtype: np.dtype
    documents: int
    lengths_at: int
    boundaries: int | None  # how many; None in fairseq's layout

    @property
    def starts_at(self) -> int:
        return self.lengths_at + 4 * self.documents


def map_index(file: BinaryIO, path: Path) -> Index:
    """Map an open `.idx` file whose header agrees with its size. `check_index` looks at the rest."""
    layout = layout_of(file.read(HEADER_BYTES), os.fstat(file.fileno()).st_size, path)
    data, count = map_bytes(file), layout.documents
    lengths = np.frombuffer(data, "<i4", count, layout.lengths_at)
    starts = np.frombuffer(data, "<i8", count, layout.starts_at)
    if layout.boundaries is not None:
        boundaries = np.frombuffer(data, "<i8", layout.boundaries, layout.starts_at + 8 * count)
        return Index(layout.dtype, lengths, starts, boundaries)
    if starts[:1].any():  # it is Megatron's, and happens to be cut to the size of fairseq's
        raise _wrong_size(path, len(data), count, "cut short")
    return Index(layout.dtype, lengths, starts, None)


def layout_of(header: bytes, size: int, path: object) -> Layout:
    if header.startswith(_OLDER_MAGIC):
        raise DataError(
            f"{path} is in the older TNTIDX format (`lazy` or `cached`). "
            "Write it again with its tool's `--dataset-impl mmap`, or with `trainer index`."
        )
    if not _MAGIC.startswith(header[: len(_MAGIC)]):
        raise DataError(f"{path} is not an index in Megatron's MMIDIDX format. Build one with `trainer index`.")
    if size < _FAIRSEQ_HEADER.size:
        raise DataError(f"{path} is cut short: it has only {size} bytes. {RECOPY}")
    _, version, code, count, boundary_count = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
    if version != _VERSION:
        raise DataError(f"{path} has format version {version}, and only version {_VERSION} exists. {RECOPY}")
    if code not in _TOKEN_TYPES:
        raise DataError(f"{path} has token type {code}, which is not a supported integer type. {RECOPY}")
    expected = _HEADER.size + 12 * count + 8 * boundary_count
    if size in (expected, expected + count):  # megatron-core may append a mode byte for each sequence
        return Layout(_TOKEN_TYPES[code], count, _HEADER.size, boundary_count)
    if size == _FAIRSEQ_HEADER.size + 12 * count:
        return Layout(_TOKEN_TYPES[code], count, _FAIRSEQ_HEADER.size, None)
    raise _wrong_size(path, size, count, "cut short" if size < expected else "damaged")


def _wrong_size(path: object, size: int, count: int, state: str) -> DataError:
    return DataError(f"{path} is {state}: its {size:,} bytes do not fit a header of {count:,} sequences. {RECOPY}")


def check_index(index: Index, path: Path) -> str:
    """Raise DataError if the index is inconsistent. Return the hash of its lengths, computed in the same pass."""
    digest = hashlib.sha256()
    position = 0
    for first in range(0, len(index.lengths), _CHUNK):
        chunk = index.lengths[first : first + _CHUNK]
        digest.update(chunk.view(np.uint8).data)
        starts, position = _lay_out(chunk, index.dtype, position)
        wrong = (chunk < 0) | (starts != index.byte_starts[first : first + _CHUNK])
        if wrong.any():
            document = first + int(wrong.argmax())
            raise DataError(f"{path} is damaged: lengths and positions disagree at document {document:,}. {RECOPY}")
    previous = 0
    for chunk in _chunks(index.boundaries if index.boundaries is not None else []):
        if chunk[0] < previous or (chunk[1:] < chunk[:-1]).any() or chunk[-1] > len(index.lengths):
            raise DataError(f"{path} is damaged: its document boundaries are out of order. {RECOPY}")
        previous = chunk[-1]
    return digest.hexdigest()


def write_index(
    file: BinaryIO, runs: Sequence[np.ndarray], dtype: np.dtype, boundaries: Sequence[np.ndarray | None] = ()
) -> None:
    """Write the index of runs of lengths, joined. In a run with no `boundaries`, each sequence is a document."""
    code = next(code for code, known in _TOKEN_TYPES.items() if known == dtype)
    ends: list[np.ndarray | range] = [
        own[1:] if own is not None and len(own) and own[-1] == len(run) else range(1, len(run) + 1)
        for run, own in zip(runs, boundaries or [None] * len(runs), strict=True)
    ]
    file.write(_HEADER.pack(_MAGIC, _VERSION, code, sum(map(len, runs)), sum(map(len, ends)) + 1))
    for run in runs:
        for chunk in _chunks(run):
            file.write(chunk.astype("<i4").data)
    position = 0
    for run in runs:
        for chunk in _chunks(run):
            starts, position = _lay_out(chunk, dtype, position)
            file.write(starts.astype("<i8").data)
    file.write(bytes(8))
    before = 0
    for run, own_ends in zip(runs, ends, strict=True):
        for chunk in _chunks(own_ends):
            file.write((chunk + before).astype("<i8").data)
        before += len(run)


def _chunks(values: np.ndarray | Sequence[int]) -> Iterator[np.ndarray]:
    for first in range(0, len(values), _CHUNK):
        chunk = values[first : first + _CHUNK]
        yield np.arange(chunk.start, chunk.stop) if isinstance(chunk, range) else np.asarray(chunk)


def _lay_out(lengths: np.ndarray, dtype: np.dtype, position: int) -> tuple[np.ndarray, int]:
    """The byte at which each sequence starts when the first starts at `position`, and the byte after the last."""
    sizes = lengths.astype(np.int64) * dtype.itemsize
    ends = np.cumsum(sizes) + position
    return ends - sizes, int(ends[-1])
