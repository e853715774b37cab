"""The starting model or a teacher, kept frozen inside the one that trains, so that any engine shards both.

Its weights are never saved: each launch reads them from where they first came.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from trainer_core.errors import Problem, UserError

CHILD = "frozen_reference"
_SWITCH = "_reference_switch"


def is_reference(name: str) -> bool:
    return CHILD in name.split(".")


def original_name(name: str) -> str:
    return name.replace(f"{CHILD}.", "")


def keep_whole(model: nn.Module, twin: nn.Module) -> None:
    model.add_module(CHILD, twin.requires_grad_(False).eval())


def with_twin(model: nn.Module) -> list[nn.Module]:
    """The model, and its whole frozen twin or its teacher if it has one."""
    return [model, *(child for name, child in model.named_children() if name == CHILD)]


class _Switch:
    def __init__(self, dropouts: Sequence[nn.Module]) -> None:
        self.dropouts = dropouts
        self.on = False
        self.called: set[str] = set()
        self.expected: set[str] = set()


def keep_parts(model: nn.Module, names: Sequence[str], dropouts: Sequence[nn.Module]) -> None:
    """Where only these modules train, only they need a frozen twin."""
    switch = _Switch(dropouts)
    setattr(model, _SWITCH, switch)
    modules = [model.get_submodule(name) for name in names]
    for name, module, twin in zip(names, modules, copy.deepcopy(modules), strict=True):  # one copy keeps ties
        keep_whole(module, twin)
        # A hook, since engines replace `forward`.
        module.register_forward_hook(partial(_answer_as_twin, switch, name), with_kwargs=True)
        if ".lora_" not in name:
            switch.expected.add(name)


def _answer_as_twin(switch: _Switch, name: str, module: nn.Module, args: Any, kwargs: Any, _: Any) -> Any:
    if not switch.on:
        return None
    switch.called.add(name)
    return module.get_submodule(CHILD)(*args, **kwargs)


@contextmanager
def reference_of(model: nn.Module) -> Iterator[nn.Module]:
    """In a task with `needs_reference`: the model as it was before step 1, with gradients and dropout off."""
    switch: _Switch | None = getattr(model, _SWITCH, None)
    with torch.no_grad():
        if switch is None:
            yield model.get_submodule(CHILD)
            return
        dropping = [layer for dropout in switch.dropouts for layer in dropout.modules() if layer.training]
        switch.on = True
        for layer in dropping:
            layer.training = False
        try:
            yield model
        finally:
            switch.on = False
            for layer in dropping:
                layer.training = True
    if bypassed := switch.expected - switch.called:
        message = f"the model does not call {min(bypassed)}, so its starting weights cannot stand in; leave it out"
        raise UserError(Problem(message, "model.lora.train_in_full"))
