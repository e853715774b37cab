"""Counts the work that a GPU would be given, and leaves the large operators undone."""

import math
from collections import Counter
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from tests.harness.shadow.tensors import Operators, is_on_device, tensors_in

_LARGE = 1 << 17
_FREE = (
    "set_",
    "resize_",
    "_unsafe_view",
    "_local_scalar_dense",
    "resize_storage_bytes_",
    "record_stream",
    "is_pinned",
)
_OVERWRITING = ("copy_", "_foreach_copy_", "zero_", "_foreach_zero_", "fill_")
_LOOKING_UP = ("embedding", "gather", "index", "index_select")

counts: Counter[str] = Counter()
"""`products` and `attention` in FLOPs, and `bytes` that all other kernels read and write."""


def flops_of(name: str, args: Any) -> dict[str, float]:
    if name in ("mm", "bmm", "addmm", "addmm_"):
        left, right = tensors_in(args)[-2:]
        return {"products": 2 * left.numel() * right.shape[-1]}
    if name.startswith("_scaled_dot_product"):  # causal, so half of the square
        query = args[name.endswith("backward")]
        return {"attention": 2 * query.numel() * query.shape[2] * (2.5 if name.endswith("backward") else 1)}
    return {}


class Ledger(Operators):
    """What it returns in place of a large result is never touched, and so takes no memory."""

    def run(self, operator: Any, args: Any, kwargs: Any) -> Any:
        name, schema, given = operator.overloadpacket.__name__, operator._schema, tensors_in((args, kwargs))
        if operator.namespace == "c10d":
            counts["collectives"] += 1
            counts["bytes"] += sum(map(_size, given)) if len(given) > 1 else 0
            return operator(*tree_map_only(torch.Tensor, lambda tensor: tensor.new_zeros(1), args), **kwargs)
        if "empty" in name:
            return blank(operator(*args, **kwargs))
        sized = any(argument.name == "size" for argument in schema.arguments)
        if operator.is_view or name in _FREE or not (sized or any(map(_is_large, given))):
            return operator(*args, **kwargs)
        result = _without_values(operator, args, kwargs) if schema.returns else None
        if not any(map(_is_large, tensors_in((given, result)))):
            return operator(*args, **kwargs)
        if not given or any(map(is_on_device, given)):
            counts.update(flops_of(name, args) or {"bytes": _traffic(operator, args, kwargs, result)})
        return result


def blank(empty: torch.Tensor) -> torch.Tensor:
    """A small tensor's values are read, and must not look like an overflow."""
    return empty if _is_large(empty) else empty.zero_()


def _is_large(tensor: torch.Tensor) -> bool:
    return tensor.untyped_storage().nbytes() > _LARGE


def _size(tensor: torch.Tensor) -> int:
    """A broadcast dimension is read once."""
    return tensor.itemsize * math.prod(
        size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride
    )


def _without_values(operator: Any, args: Any, kwargs: Any) -> Any:
    originals = {}

    def as_meta(tensor: torch.Tensor) -> torch.Tensor:
        twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        originals[twin] = tensor
        return twin

    def as_real(twin: torch.Tensor) -> torch.Tensor:
        if twin in originals:
            return originals[twin]
        return blank(torch.empty_strided(twin.shape, twin.stride(), dtype=twin.dtype))

    args, kwargs = tree_map_only(torch.Tensor, as_meta, (args, kwargs))
    return tree_map_only(
        torch.Tensor, as_real, operator(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
    )


def _traffic(operator: Any, args: Any, kwargs: Any, result: Any) -> int:
    name, arguments = operator.overloadpacket.__name__, operator._schema.arguments
    made = 0 if operator._schema.is_mutable else sum(map(_size, tensors_in(result)))
    if name.endswith("_like") or name.startswith("new_"):
        return made
    if name in _LOOKING_UP:
        return 2 * made
    if name == "scatter_":
        return 2 * _size(args[2])
    values = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    for argument in arguments:
        updated = argument.alias_info and argument.alias_info.is_write and not argument.is_out
        made += sum(map(_size, tensors_in(values.get(argument.name)))) * (
            2 if updated and name not in _OVERWRITING else 1
        )
    return made
