"""A task's companions are frozen modules inside the model that trains, so that any engine shards them with it.

Their weights are never saved: each launch reads them from where they first came.
"""

import copy
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import nn

from trainer_core.errors import Problem, UserError
from trainer_core.model.companions import REFERENCE

CHILD = "frozen_companions"
"""Under the model, it holds the companions by name. Under a module of an adapter, it is that module as it started."""
_SWITCH = "_reference_switch"


def is_companion(name: str) -> bool:
    return CHILD in name.split(".")


def split_name(name: str) -> tuple[str | None, str]:
    """The companion that holds a tensor, if any does, and the tensor's name in a model that has no companions."""
    if name.startswith(f"{CHILD}."):
        _, owner, inner = name.split(".", 2)
        return owner, inner
    return None, name.replace(f"{CHILD}.", "")


def attach(model: nn.Module, name: str, other: nn.Module) -> None:
    if CHILD not in model._modules:
        model.add_module(CHILD, nn.Module())
    holder = model.get_submodule(CHILD)
    if not name.isidentifier() or hasattr(holder, name):
        raise UserError(Problem(f"{name!r} cannot name a companion; use a name such as teacher or judge_2", "task"))
    holder.add_module(name, other.requires_grad_(False).eval())


def companions_of(model: nn.Module) -> dict[str, nn.Module]:
    """Those that are models of their own, which the reference of a LoRA run is not."""
    return dict(model.get_submodule(CHILD).named_children()) if CHILD in model._modules else {}


def whole_models(model: nn.Module) -> list[nn.Module]:
    return [model, *companions_of(model).values()]


def language_companions(model: nn.Module) -> dict[str, nn.Module]:
    """Those that predict tokens, and so read the rows that the model does. A reward model reads its own."""
    found: dict[str, Any] = companions_of(model)
    return {name: one for name, one in found.items() if getattr(one, "get_output_embeddings", lambda: None)()}


class _Switch:
    def __init__(self, names: Collection[str], dropouts: Sequence[nn.Module]) -> None:
        self.names, self.dropouts = names, dropouts
        self.on = False
        self.called: set[str] = set()
        self.expected: set[str] = set()


class _Reference:
    """The model while it stands in for its reference. Afterwards it is the training model again, so any use fails."""

    def __init__(self, model: nn.Module, switch: _Switch) -> None:
        vars(self).update(_model=model, _switch=switch)

    def _while_valid(self) -> nn.Module:
        if not self._switch.on:
            raise UserError(Problem("uses its reference model after the `with` block; move that code inside", "task"))
        model: nn.Module = self._model
        return model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._while_valid()(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._while_valid(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._while_valid(), name, value)

    # The kernels look up what they know of a model by the model itself.
    def __hash__(self) -> int:
        return hash(self._model)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._model

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._model)


def attach_starting_adapter(
    model: nn.Module, names: Collection[str], paths: Sequence[str], dropouts: Sequence[nn.Module]
) -> None:
    """Where only the modules at `paths` train, the references of these `names` need a copy of those alone."""
    switch = _Switch(names, dropouts)
    setattr(model, _SWITCH, switch)
    modules = [model.get_submodule(path) for path in paths]
    for path, module, twin in zip(paths, modules, copy.deepcopy(modules), strict=True):  # one copy keeps ties
        module.add_module(CHILD, twin.requires_grad_(False).eval())
        # A hook, since engines replace `forward`.
        module.register_forward_hook(partial(_answer_as_twin, switch, path), with_kwargs=True)
        if ".lora_" not in path:
            switch.expected.add(path)


def _answer_as_twin(switch: _Switch, path: str, module: nn.Module, args: Any, kwargs: Any, _: Any) -> Any:
    if not switch.on:
        return None
    switch.called.add(path)
    return module.get_submodule(CHILD)(*args, **kwargs)


@contextmanager
def companion(model: nn.Module, name: str) -> Iterator[nn.Module]:
    """One of `Task.companions`, with gradients and dropout off. Every rank must run it equally often."""
    switch: _Switch | None = getattr(model, _SWITCH, None)
    with torch.no_grad():
        if switch is not None and name in switch.names:
            with _as_at_the_start(switch):
                yield cast(nn.Module, _Reference(model, switch))
        elif name in companions_of(model):
            yield companions_of(model)[name]
        else:
            raise UserError(Problem(f"has no companion called {name}; return one from its `companions`", "task"))


reference_of = partial(companion, name=REFERENCE)


@contextmanager
def _as_at_the_start(switch: _Switch) -> Iterator[None]:
    dropping = [layer for dropout in switch.dropouts for layer in dropout.modules() if layer.training]
    switch.on = True
    for layer in dropping:
        layer.training = False
    try:
        yield
    finally:
        switch.on = False
        for layer in dropping:
            layer.training = True
    if bypassed := switch.expected - switch.called:
        message = f"the model does not call {min(bypassed)}, so its starting weights cannot stand in; leave it out"
        raise UserError(Problem(message, "model.lora.train_in_full"))
