"""Hashes that identify settings and files. Stored fingerprints rest on them, so their results must never change."""

import hashlib
import json
import os
from pathlib import Path
from typing import BinaryIO

HASH_WHOLE_UP_TO = 64 << 20
"""The most bytes that are hashed in full. Changes to larger files are detected by their timestamps."""
_BLOCKS = 64
_BLOCK_BYTES = 1 << 16


def digest_of(*values: object) -> str:
    """Hash values that JSON can hold."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def whole_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sampled_spans(size: int) -> list[slice]:
    """Byte ranges that cover a file of up to 4 MiB, or 4 MiB spread from the start to the end of a larger one."""
    if size <= _BLOCKS * _BLOCK_BYTES:
        return [slice(0, size)]
    starts = (block * (size - _BLOCK_BYTES) // (_BLOCKS - 1) for block in range(_BLOCKS))
    return [slice(start, start + _BLOCK_BYTES) for start in starts]


def sampled_digest(file: BinaryIO) -> str:
    """Hash an open file's size and sampled blocks."""
    size = file.seek(0, os.SEEK_END)
    digest = hashlib.sha256(str(size).encode())
    for span in sampled_spans(size):
        file.seek(span.start)
        digest.update(file.read(span.stop - span.start))
    return digest.hexdigest()
