"""Faster matrix products on a CPU, in the place of torch's kernels, so that they serve backward passes and compiled
blocks too.

The choice depends only on the processor and the shapes, never on a timing, so that a resume is bit-identical.
"""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

# Below these, rearranging the operands costs more than the product gains.
_LEAST_SIDE, _LEAST_WORK = 64, 1 << 23
_ROWS_TO_TRANSPOSE, _LARGE_MATRIX = range(8, 33), 1 << 18
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
_HALF_OPERATORS = (*_PRODUCTS, *(f"{name}.out" for name in _PRODUCTS), _ATTENTION, f"{_ATTENTION}_backward")


@cache
def prefers_onednn() -> bool:
    libraries = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    if not libraries or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    held_back = not os.environ.get("MKL_ENABLE_INSTRUCTIONS", "AVX512").startswith(("AVX512", "AVX10"))
    return held_back or "GenuineIntel" not in Path("/proc/cpuinfo").read_text()


def contiguous(matrix: Tensor) -> Tensor:
    return matrix[None].contiguous()[0]  # with a third dimension, torch transposes on all threads


def onednn_product(left: Tensor, right: Tensor) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(contiguous(left), right.T, None, "none", [], "")
    return product


def fast_products(device: torch.device) -> AbstractContextManager[None]:
    """Runs fp32 products through oneDNN, on processors where MKL, which is torch's default, does not use AVX-512."""
    if device.type != "cpu" or not prefers_onednn():
        return nullcontext()
    return _overriding(("mm", "mm.out", "addmm", "addmm.out", "addmm_"), _product)


def fast_decoding(device: torch.device) -> AbstractContextManager[None]:
    """Makes the fp32 products of a few rows with a large matrix up to twice as fast, by oneDNN or by transposing."""
    if device.type != "cpu" or torch.are_deterministic_algorithms_enabled():  # an exact run keeps its rounding
        return nullcontext()
    return _overriding(("mm", "addmm"), _of_few_rows)


def usable_half(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[None]:
    """Computes half-precision products in fp32 and rounds the result, on CPUs without half-precision instructions.

    On those CPUs, torch's own half-precision products are 7 to 30 times slower than fp32.
    """
    native = dtype == torch.float32 or (dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported())
    if device.type != "cpu" or native:
        return nullcontext()
    return _overriding(_HALF_OPERATORS, partial(_in_fp32, dtype))


@contextmanager
def _overriding(operators: Sequence[str], replacement: Callable[..., Any]) -> Iterator[None]:
    """`replacement` gets the operator's name and its earlier kernel before the arguments."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # about overriding a kernel
            for name in operators:
                kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
                library.impl(name, partial(replacement, name, kernel), "CPU", with_keyset=True, allow_override=True)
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


def _of_few_rows(_: str, usual: Any, keys: Any, *args: Tensor, **kwargs: Any) -> Any:
    *added, left, right = args
    is_plain = not kwargs and left.dtype == right.dtype == torch.float32 and left.ndim == right.ndim == 2
    suited = range(2, _LEAST_SIDE) if prefers_onednn() else _ROWS_TO_TRANSPOSE
    if not (is_plain and len(left) in suited and right.numel() >= _LARGE_MATRIX and right.T.is_contiguous()):
        return usual.call_boxed(keys, *args, **kwargs)
    if prefers_onednn():
        product = onednn_product(left, right)
    else:
        product = torch.mm(right.T, left.T, out=left.new_empty(right.shape[1], len(left))).T.contiguous()
    return product.add_(added[0]) if added else product


def _suits(left: Tensor, right: Tensor, *added: Tensor) -> bool:
    if any(tensor.dtype != torch.float32 for tensor in (left, right, *added)) or not left.ndim == right.ndim == 2:
        return False
    (rows, inner), (also_inner, columns) = left.shape, right.shape
    is_dense = right.is_contiguous() or right.T.is_contiguous()
    is_large = min(rows, inner, columns) >= _LEAST_SIDE and rows * inner * columns >= _LEAST_WORK
    return inner == also_inner and is_dense and is_large


def _in_fp32(dtype: torch.dtype, name: str, kernel: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    def widened(value: Any) -> Any:
        return value.float() if isinstance(value, torch.Tensor) and value.dtype == dtype else value

    if args[0].dtype != dtype or args[1].dtype != dtype:
        return kernel.call_boxed(keys, *args, **kwargs)
    if (out := kwargs.pop("out", None)) is not None:  # as compiled blocks call them
        result = getattr(torch, name.removesuffix(".out"))(*map(widened, args), **kwargs)
        return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
    result = kernel.call_boxed(keys, *map(widened, args), **{key: widened(value) for key, value in kwargs.items()})
    if name == _ATTENTION:
        return result[0].to(dtype), result[1]  # the second is the softmax's normaliser, always fp32
    return tuple(part.to(dtype) for part in result) if isinstance(result, tuple) else result.to(dtype)
