"""Read-only memory maps that keep no file open. With numpy's, a large blend would run out of file descriptors."""

import ctypes
import mmap
import os
import weakref
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import DTypeLike

_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.restype = ctypes.c_ssize_t
_LIBC.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
_LIBC.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


class _Pages:
    def __init__(self, file: BinaryIO, size: int) -> None:
        if (address := _LIBC.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)) == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), file.name)
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, True)}
        weakref.finalize(self, _LIBC.munmap, address, size).atexit = False  # another thread may still be reading


def map_bytes(file: BinaryIO) -> np.ndarray:
    size = os.fstat(file.fileno()).st_size
    return np.asarray(_Pages(file, size)) if size else np.empty(0, np.uint8)


def map_array(path: Path, dtype: DTypeLike) -> np.ndarray:
    with path.open("rb") as file:
        return map_bytes(file).view(dtype)


def map_npy(path: Path) -> np.ndarray:
    layout = np.load(path, mmap_mode="r")
    return map_array(path, np.uint8)[layout.offset :].view(layout.dtype).reshape(layout.shape)
