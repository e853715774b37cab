"""BMTrain's native kernels where they work, and torch versions with the same arguments elsewhere."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trainer_backends.bmtrain.library import bmt, extension_fault

_CHUNK = 1 << 24  # bounds the fp32 temporaries


def _adam(scaled_moments: bool, *arguments: Any) -> None:
    *tensors, beta1, beta2, eps, lr, scale, decay, step = arguments
    held_at = scale if scaled_moments else 1.0
    for master, weight, gradient, first, second in zip(*(t.view(-1).split(_CHUNK) for t in tensors), strict=True):
        gradient = gradient.float().mul_(held_at / scale)
        mean = first.float().lerp_(gradient, 1 - beta1)
        second.mul_(beta2).addcmul_(gradient, gradient, value=(1 - beta2) / held_at)
        spread = torch.sqrt(second, out=gradient).mul_(math.sqrt(held_at / (1 - beta2**step))).add_(eps * held_at)
        master.mul_(1 - lr * decay).addcdiv_(mean, spread, value=-lr / (1 - beta1**step))
        first.copy_(mean)
        weight.copy_(master)


def _adam_on_host(master: Tensor, weight: Tensor, _statistics: None, *arguments: Any) -> None:
    _adam(False, master, weight, *arguments)


def _has_inf_nan(gradient: Tensor, out: Tensor) -> None:
    out |= ~torch.stack(gradient.aminmax()).isfinite().all()


_PORTABLE: dict[tuple[Any, str], Callable[..., None]] = {
    (bmt.optim._function, "adam_fp16"): partial(_adam, True),
    (bmt.optim._function, "adam_bf16"): partial(_adam, False),
    (bmt.optim._function, "adam_cpu"): _adam_on_host,
    (bmt.optim.optim_manager, "has_inf_nan"): _has_inf_nan,
}
_NATIVE = {(module, name): getattr(module, name) for module, name in _PORTABLE}


def choose_kernels(device: torch.device) -> str:
    """Returns a few words on which are in use."""
    fault = "no GPU" if device.type != "cuda" else extension_fault or _native_fault(device)
    for (module, name), kernel in (_PORTABLE if fault else _NATIVE).items():
        setattr(module, name, kernel)
    return f"torch kernels (native extension not used: {fault})" if fault else "native extension"


def _native_fault(device: torch.device) -> str | None:
    """A kernel built for other GPUs does nothing and says nothing, so each is tried against its torch version."""
    try:
        for module, name in _PORTABLE:
            ours, theirs = (_trial(kernels[module, name], name, device) for kernels in (_PORTABLE, _NATIVE))
            if not all(torch.allclose(a.float(), b.float(), 1e-2, 1e-4) for a, b in zip(ours, theirs, strict=True)):
                return f"its {name} gives wrong results on this GPU"
    except Exception as error:
        return f"it fails on this GPU: {error}"
    return None


def _trial(kernel: Callable[..., None], name: str, device: torch.device) -> list[Tensor]:
    values = torch.linspace(-1, 1, 2048, device="cpu" if name == "adam_cpu" else device)
    if name == "has_inf_nan":
        found = torch.zeros(1, dtype=torch.uint8, device=device)[0]
        kernel((values * 1e9).half(), found)
        return [found]
    half = torch.bfloat16 if name == "adam_bf16" else torch.float16
    first = torch.zeros_like(values, dtype=half if name == "adam_fp16" else None)
    tensors: list[Any] = [values.clone(), values.to(half), (values * 8).to(half), first, torch.zeros_like(values)]
    statistics = [None] if name == "adam_cpu" else []
    kernel(*tensors[:2], *statistics, *tensors[2:], 0.9, 0.95, 1e-8, 0.1, 1.0 if name == "adam_bf16" else 8.0, 0.5, 1)
    return tensors
