"""Adds the experts' grouped product to autocast. Without it, fp32 weights multiply in fp32, one expert at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

_OPERATOR = "_grouped_mm"
_ALIGNMENT = 8  # the kernel needs rows of a multiple of 16 bytes


@contextmanager
def autocast_grouped_products() -> Iterator[None]:
    with torch.library._scoped_library("aten", "IMPL") as library:
        for kind, key in (("cpu", "AutocastCPU"), ("cuda", "AutocastCUDA")):
            if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{_OPERATOR}", key):
                library.impl(_OPERATOR, partial(_product, kind), key)
        yield


def _product(kind: str, left: Tensor, right: Tensor, *args: Any, **kwargs: Any) -> Any:
    is_aligned = not any(side % _ALIGNMENT for side in right.shape[-2:])
    dtype = torch.get_autocast_dtype(kind) if is_aligned else right.dtype
    with torch.autocast(kind, enabled=False):
        return torch._grouped_mm(left.to(dtype), right.to(dtype), *args, **kwargs)
