"""fp32 matrix products through oneDNN, on processors where torch's default, MKL, leaves AVX-512 unused.

The choice rests on the processor and the shapes alone, never on a timing, so that a resume keeps its bits.
"""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

# Below these, rearranging the operands costs more than the product gains.
_LEAST_SIDE, _LEAST_WORK = 64, 1 << 23


@cache
def prefers_onednn() -> bool:
    libraries = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    if not libraries or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    held_back = not os.environ.get("MKL_ENABLE_INSTRUCTIONS", "AVX512").startswith(("AVX512", "AVX10"))
    return held_back or "GenuineIntel" not in Path("/proc/cpuinfo").read_text()


def onednn_product(left: Tensor, right: Tensor) -> Tensor:
    # With a third dimension, torch transposes on all threads.
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left[None].contiguous()[0], right.T, None, "none", [], "")
    return product


@contextmanager
def fast_products(device: torch.device) -> Iterator[None]:
    """In place of torch's own kernels, so that they serve backward passes and compiled blocks too."""
    if device.type != "cpu" or not prefers_onednn():
        yield
        return
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # about overriding a kernel
            for name in ("mm", "mm.out", "addmm", "addmm.out", "addmm_"):
                kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
                library.impl(name, partial(_product, name, kernel), "CPU", with_keyset=True)
        yield


def _product(name: str, usual: Any, keys: Any, *args: Tensor, **kwargs: Any) -> Any:
    *added, left, right = args
    out = kwargs.get("out")
    if not _suits(left, right, *added) or kwargs.get("alpha", 1) != 1 or kwargs.get("beta", 1) != 1:
        return usual.call_boxed(keys, *args, **kwargs)
    if out is not None and (out.shape, out.dtype) != ((len(left), right.shape[1]), torch.float32):
        return usual.call_boxed(keys, *args, **kwargs)
    product = onednn_product(left, right)
    if name == "addmm_":
        return added[0].add_(product)
    if added:
        return torch.add(product, added[0], out=product if out is None else out)
    return product if out is None else out.copy_(product)


def _suits(left: Tensor, right: Tensor, *added: Tensor) -> bool:
    if any(tensor.dtype != torch.float32 for tensor in (left, right, *added)) or not left.ndim == right.ndim == 2:
        return False
    (rows, inner), (also_inner, columns) = left.shape, right.shape
    is_dense = right.is_contiguous() or right.T.is_contiguous()
    is_large = min(rows, inner, columns) >= _LEAST_SIDE and rows * inner * columns >= _LEAST_WORK
    return inner == also_inner and is_dense and is_large
