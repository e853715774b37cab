"""Checks one of BMTrain's native kernels against its torch version, in each precision that it supports."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Kernel = Callable[..., None]
_TYPES = {"adam_fp16": [torch.float16], "adam_bf16": [torch.bfloat16]}
_SIZE = 2053  # no multiple of a vector's width


def fault_of(name: str, native: Kernel, portable: Kernel, device: torch.device) -> str | None:
    for half in _TYPES.get(name, [torch.float16, torch.bfloat16]):
        if name == "has_inf_nan":
            if [_finds(native, value, half, device) for value in (1.0, -torch.inf, torch.nan)] != [False, True, True]:
                return f"misjudges an overflow in {half}"
            continue
        theirs, ours = (_stepped(kernel, name, half, device) for kernel in (native, portable))
        if not theirs.pop("weight").equal(theirs["master"].to(half)):
            return f"does not round its weights to the nearest {half}"
        for part, found in theirs.items():
            if not torch.allclose(found.float(), ours[part].float(), 2e-3 if found.dtype == half else 1e-5, 1e-6):
                return f"gives a wrong {part} in {half}"
    return None


def _finds(kernel: Kernel, last: float, half: torch.dtype, device: torch.device) -> bool:
    found, values = torch.zeros(1, dtype=torch.uint8, device=device)[0], torch.ones(_SIZE, dtype=half, device=device)
    values[-1] = last
    kernel(values, found)
    return bool(found)


def _stepped(kernel: Kernel, name: str, half: torch.dtype, device: torch.device) -> dict[str, Tensor]:
    values = torch.rand(4, _SIZE, generator=torch.Generator().manual_seed(0)).to(
        "cpu" if name == "adam_cpu" else device
    )
    scale = 8.0 if half == torch.float16 else 1.0
    held = {"master": values[0] - 0.5, "weight": torch.zeros_like(values[0], dtype=half)}
    held["gradient"] = ((values[1] - 0.5) * scale).to(half)
    held["first moment"] = (values[2] - 0.5).to(half if name == "adam_fp16" else torch.float32)
    held["second moment"] = values[3] + 0.1
    tensors: list[Any] = list(held.values())
    statistics = [None] if name == "adam_cpu" else []
    kernel(*tensors[:2], *statistics, *tensors[2:], 0.9, 0.95, 1e-8, 0.1, scale, 0.5, 3)
    return held
