"""The `torch.cuda` that BMTrain's code sees: the real module on a GPU, and no-op replacements on a CPU."""

from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch


class _InOrder:
    """A no-op CUDA stream or event. CPU operations are synchronous, so there is nothing to wait for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def _nothing(self, *args: Any) -> None: ...

    record = record_event = synchronize = wait = wait_event = wait_stream = _nothing


_STORAGES = ("Float", "Double", "Half", "BFloat16", "Char", "Byte", "Short", "Int")
_CPU = SimpleNamespace(
    **{f"{kind}Storage": getattr(torch, f"{kind}Storage") for kind in _STORAGES},
    FloatTensor=torch.FloatTensor,
    Event=_InOrder,
    Stream=_InOrder,
    current_stream=_InOrder,
    stream=nullcontext,
    current_device=lambda: "cpu",
    set_device=lambda _: None,
    synchronize=lambda: None,
    get_rng_state=torch.get_rng_state,
    set_rng_state=torch.set_rng_state,
)

device: str
cuda: Any
pin_memory: bool


def use(device_type: str) -> None:
    global device, cuda, pin_memory
    device, cuda, pin_memory = ("cuda", torch.cuda, True) if device_type == "cuda" else ("cpu", _CPU, False)


def is_cuda(tensor: Any) -> bool:
    return bool(tensor.device.type == device)


def to_cuda(tensor: Any, **kwargs: Any) -> Any:
    return tensor.cuda(**kwargs) if device == "cuda" else tensor


def record_stream(tensor: torch.Tensor, stream: Any) -> None:
    if device == "cuda":
        tensor.record_stream(stream)


use("cuda" if torch.cuda.is_available() else "cpu")
