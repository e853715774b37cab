"""Half-precision matrix products on a CPU that has no instructions for them.

torch's own are 7 to 30 times slower than fp32. These compute in fp32 and round the result, as a GPU's do.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
_OPERATORS = (*_PRODUCTS, *(f"{name}.out" for name in _PRODUCTS), _ATTENTION, f"{_ATTENTION}_backward")


@contextmanager
def usable_half(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    native = dtype == torch.float32 or (dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported())
    if device.type != "cpu" or native:
        yield
        return
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # about overriding a kernel
            for name in _OPERATORS:
                kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
                library.impl(name, partial(_in_fp32, name, kernel, dtype), "CPU", with_keyset=True, allow_override=True)
        yield


def _in_fp32(name: str, kernel: Any, dtype: torch.dtype, keys: Any, *args: Any, **kwargs: Any) -> Any:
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
