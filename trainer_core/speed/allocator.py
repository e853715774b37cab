"""Tells glibc's allocator what suits each part of a run. Elsewhere, or if the user has tuned it, this does nothing."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_MIB = 1 << 20
# It cannot be made to adapt its thresholds again, so afterwards they stand where they would have grown to.
_USUAL = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 * _MIB, _TRIM_THRESHOLD: 64 * _MIB}
RETURN_FREED = _USUAL | {_MMAP_THRESHOLD: _MIB // 4}
"""For loading, whose passing buffers would leave holes between the lasting ones."""
KEEP_FREED = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
"""For one CPU rank, which would otherwise fault its large buffers in again at every step."""
KEEP_SMALL = _USUAL | {_MMAP_THRESHOLD: 4 * _MIB, _TRIM_THRESHOLD: -1}
"""For several. In the heap, the buffers of collectives leave holes that cost sharded ranks half as much again."""


def use_huge_pages() -> None:
    """Which makes large buffers quick to map again. Call it before torch makes its first tensor."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    import torch

    torch.empty(1)  # it reads the variable once


def for_training(device: str, ranks: int) -> dict[int, int]:
    return {} if device != "cpu" else KEEP_FREED if ranks == 1 else KEEP_SMALL


@contextmanager
def allocating(settings: dict[int, int]) -> Iterator[None]:
    _apply(settings)
    try:
        yield
    finally:
        _apply(_USUAL)


def _apply(settings: dict[int, int]) -> None:
    if not any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ):
        with suppress(OSError, AttributeError):
            for option, value in settings.items():
                ctypes.CDLL(None).mallopt(option, value)
