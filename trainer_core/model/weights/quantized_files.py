"""Dequantises published weights in nf4, fp8 or mxfp4 as they are read."""

import json
import math
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from typing import Any

import torch

from trainer_core.errors import Problem, UserError, how_to_install
from trainer_core.model.quiet import import_bitsandbytes
from trainer_core.model.weights.tensor_files import Derived, Readable, rows_of, whole

_NF4_STATE = ".quant_state.bitsandbytes__nf4"
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


class FromNF4(Derived):
    """A tensor dequantised from NF4. Quantising it again gives the same codes and scales as the file."""


def format_problems(settings: Mapping[str, Any], with_lora: bool) -> Iterator[Problem]:
    """`settings` is the `quantization_config` of a published model."""
    kind = settings.get("quant_method", "bitsandbytes")
    if kind == "bitsandbytes":
        kind = settings.get("bnb_4bit_quant_type", "fp4") if settings.get("load_in_4bit") else "bitsandbytes' int8"
    if kind not in ("nf4", "fp8", "mxfp4"):
        message = f"its weights are quantised with {kind}, and only nf4, fp8 and mxfp4 can be read"
        yield Problem(f"{message}; use the unquantised model", "model.path")
    elif kind == "nf4" and not with_lora:
        yield Problem(
            "its weights are in nf4 and cannot train; add model.lora, or use the unquantised model", "model.path"
        )
    elif kind == "nf4" and find_spec("bitsandbytes") is None:
        yield Problem(
            f"its weights are in nf4, which needs bitsandbytes; {how_to_install('bitsandbytes')}", "model.path"
        )


def expanded(stored: Mapping[str, Readable], settings: Mapping[str, Any]) -> dict[str, Readable]:
    found = dict(stored)
    for name, tensor in stored.items():
        if name.endswith(_NF4_STATE):
            weight = name.removesuffix(_NF4_STATE)
            keys = (f"{weight}.{part}" for part in ("absmax", "quant_map", "nested_absmax", "nested_quant_map"))
            parts = {key.removeprefix(f"{weight}."): found.pop(key) for key in (name, *keys) if key in found}
            found[weight] = _from_nf4(stored[weight], parts)
        elif tensor.dtype in _FP8 and f"{name}_scale_inv" in stored:
            found[name] = _from_fp8(name, tensor, found.pop(f"{name}_scale_inv"), settings.get("weight_block_size"))
        elif name.endswith("_blocks") and settings.get("quant_method") == "mxfp4":
            weight = name.removesuffix("_blocks")
            found[weight] = _from_mxfp4(found.pop(name), found.pop(f"{weight}_scales"))
        elif tensor.dtype in _FP8 and tensor.shape[1:]:
            raise _unreadable(name, tensor, "is in fp8, with no scale beside it")
    return found


def _from_nf4(codes: Readable, parts: Mapping[str, Readable]) -> Derived:
    import_bitsandbytes(is_used=True)
    from bitsandbytes import functional

    facts = json.loads(whole(parts[_NF4_STATE[1:]]).numpy().tobytes())
    if facts["blocksize"] != 64:
        raise _unreadable("a weight", codes, f"has nf4 blocks of {facts['blocksize']}, not 64")

    def rows(start: int, stop: int) -> torch.Tensor:
        state = functional.QuantState.from_dict({key: whole(part) for key, part in parts.items()}, torch.device("cpu"))
        state.dtype = torch.float32
        values: torch.Tensor = functional.dequantize_4bit(whole(codes).view(torch.uint8).view(-1, 1), state)
        return values[start:stop]

    return FromNF4(codes.path, torch.float32, tuple(facts["shape"]), rows)


def _from_fp8(name: str, codes: Readable, scales: Readable, block: list[int] | None) -> Derived:
    """Dequantises fp8 that has one scale for each matrix or for each block. The last blocks may be smaller."""
    *stack, height, width = codes.shape
    tall, wide = block if block and math.prod(scales.shape) > math.prod(stack) else (height, width)
    grid = (*stack, math.ceil(height / tall), math.ceil(width / wide))
    if math.prod(grid) != math.prod(scales.shape):
        raise _unreadable(name, codes, f"has scales of shape {list(scales.shape)}, which do not fit weight_block_size")

    def rows(start: int, stop: int) -> torch.Tensor:
        factors = whole(scales).view(grid)
        factors = (factors.view(torch.float8_e8m0fnu) if factors.dtype == torch.uint8 else factors).float()
        lines = torch.arange(height) // tall
        factors = factors[start:stop, ..., lines, :] if stack else factors[lines[start:stop]]
        return rows_of(codes, start, stop).float() * factors[..., torch.arange(width) // wide]

    return Derived(codes.path, torch.float32, codes.shape, rows)


def _from_mxfp4(blocks: Readable, scales: Readable) -> Derived:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def rows(start: int, stop: int) -> torch.Tensor:  # bf16 holds every value exactly
        values: torch.Tensor = convert_moe_packed_tensors(rows_of(blocks, start, stop), rows_of(scales, start, stop))
        return values

    experts, outputs, groups, packed = blocks.shape
    return Derived(blocks.path, torch.bfloat16, (experts, groups * packed * 2, outputs), rows)


def _unreadable(name: str, tensor: Readable, fault: str) -> UserError:
    return UserError(Problem(f"{name} in {tensor.path} {fault}; use the unquantised model", "model.path"))
