"""Tunes glibc's malloc for each part of a run. It does nothing without glibc, or if the user has tuned malloc."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_MIB = 1 << 20
# glibc's dynamic thresholds cannot be turned back on, so they are reset to the values that they would have reached.
_USUAL = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 * _MIB, _TRIM_THRESHOLD: 64 * _MIB}
RETURN_FREED = _USUAL | {_MMAP_THRESHOLD: _MIB // 4}
"""The settings for loading weights, when temporary buffers would otherwise fragment the heap."""
_SMALL_MODEL = 32_000_000


def for_training(device: str, ranks: int, weights: int) -> dict[int, int]:
    """Returns the settings for training. A CPU rank keeps freed memory, to avoid page faults at every step."""
    if device != "cpu":
        return {}
    if ranks == 1:
        return {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
    # In the heap, the buffers in which blocks are gathered leave holes of twice the model's size.
    return _USUAL | {_TRIM_THRESHOLD: -1} | ({_MMAP_THRESHOLD: 4 * _MIB} if weights > _SMALL_MODEL else {})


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
