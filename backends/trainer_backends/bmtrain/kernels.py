"""BMTrain's native kernels where they work, and torch versions with the same arguments elsewhere."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trainer_backends.bmtrain.kernel_trials import fault_of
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
_SHIPPED = {(module, name): getattr(module, name) for module, name in _PORTABLE}


def _native_adam_on_host(master: Tensor, weight: Tensor, *arguments: Any) -> None:
    _SHIPPED[bmt.optim._function, "adam_cpu"](master, weight, *arguments)
    weight.copy_(master)  # it truncates to bf16, where every other engine, and a resume, rounds


_NATIVE = _SHIPPED | {(bmt.optim._function, "adam_cpu"): _native_adam_on_host}


def choose_kernels(device: torch.device) -> str:
    """Install the native kernels if they work, or else the torch versions, and return a description of the choice."""
    fault = "no GPU" if device.type != "cuda" else extension_fault or _native_fault(device)
    for (module, name), kernel in (_PORTABLE if fault else _NATIVE).items():
        setattr(module, name, kernel)
    return f"torch kernels (native extension not used: {fault})" if fault else "native extension"


def _native_fault(device: torch.device) -> str | None:
    """Test each native kernel against its torch version, because one built for another GPU silently does nothing."""
    try:
        for module, name in _PORTABLE:
            if fault := fault_of(name, _NATIVE[module, name], _PORTABLE[module, name], device):
                return f"its {name} {fault}"
    except Exception as error:
        return f"it fails on this GPU: {error}"
    return None
