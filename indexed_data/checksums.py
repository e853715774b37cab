"""A dataset's `.checksums` file, with which any part of the `.bin` can be verified as it is read."""

import zlib
from bisect import bisect_right
from pathlib import Path
from typing import Any

import numpy as np

from indexed_data.errors import DataError
from indexed_data.idx_format import RECOPY, map_index

BLOCK = 8192
ENTRY = np.dtype([("crc", "<u4"), ("document", "<u4")])
"""For each block of the `.bin`: its CRC-32, and the document in which it begins."""
_AT_ONCE = 512


def write_checksums(bin_file: Path, idx_file: Path, bin_sha256: str, target: Path) -> None:
    with bin_file.open("rb") as tokens, idx_file.open("rb") as idx, target.open("wb") as file:
        starts, first, document = map_index(idx, idx_file).byte_starts, 0, 0
        while data := tokens.read(_AT_ONCE * BLOCK):
            entries = np.empty(-(-len(data) // BLOCK), ENTRY)
            entries["crc"] = _crcs(data, first, bin_sha256)
            # The index's array is not aligned, so numpy would copy all of it for each search.
            stop = bisect_right(starts, (first + len(entries)) * BLOCK, document)
            places = (first + np.arange(len(entries))) * BLOCK
            entries["document"] = document + starts[document:stop].searchsorted(places, "right") - 1
            file.write(entries.data)
            first, document = first + len(entries), stop - 1


def blocks_of(start: int, stop: int) -> range:
    """Returns the blocks that hold the bytes from `start` up to `stop`."""
    return range(start // BLOCK, -(-stop // BLOCK))


def verify(data: Any, blocks: range, entries: np.ndarray, bin_sha256: str, name: object) -> None:
    """Raises DataError unless `data` is those blocks of the file `name`."""
    if (found := _crcs(data, blocks.start, bin_sha256)) != (expected := entries["crc"].tolist()):
        block = next(
            (at for at, one, other in zip(blocks, found, expected, strict=False) if one != other), blocks.start
        )
        raise DataError(f"{name} is damaged or has been edited, near byte {block * BLOCK:,}. {RECOPY}")


def _crcs(data: Any, first: int, bin_sha256: str) -> list[int]:
    # Seeded, so that a block from another place or another file fails although its own checksum came with it.
    view, seed = memoryview(data), int(bin_sha256[:8], 16)
    return [zlib.crc32(view[at : at + BLOCK], seed ^ (first + at // BLOCK)) for at in range(0, len(view), BLOCK)]
