"""Builds models with their parameters on the meta device, and later gives those parameters storage."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

T = TypeVar("T")
_LARGEST_KEPT = 2**20


@contextmanager
def parameters_on_meta() -> Iterator[dict[nn.Parameter, torch.Tensor]]:
    """Move parameters to the meta device as they are made. Buffers stay real, so they are right for any model.

    Yields the constructor's values of small parameters whose module has no way to initialise them again.
    """
    kept: dict[nn.Parameter, torch.Tensor] = {}

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        if parameter.is_meta:
            return parameter
        empty = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
        if parameter.numel() <= _LARGEST_KEPT and not hasattr(module, "reset_parameters"):
            kept[empty] = parameter.detach()
        return empty

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield kept


def materialize(model: nn.Module, make: Callable[[str, nn.Parameter], nn.Parameter]) -> None:
    """Replaces each parameter with `make(name, parameter)`. An engine uses it to give a meta-device model storage.

    Tied parameters stay tied, and `make` is called once for them, with their first name.
    """
    made = {old: make(name, old) for name, old in model.named_parameters()}
    for module in model.modules():
        for key, old in module._parameters.items():
            if old is not None:
                module._parameters[key] = made[old]


class Caller(nn.Module):
    """A root module whose forward pass is `fn(model)`. Wrap it in DDP or FSDP, so that the wrapper encloses the
    loss."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, fn: Callable[[Any], T]) -> T:
        """Calls `fn` with the wrapped model, and returns its result."""
        return fn(self.model)
