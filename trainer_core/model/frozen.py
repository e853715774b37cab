"""A task's companions are frozen submodules of the model that trains, so that any engine shards them with it.

Their weights are never saved. Each launch reads them again from their original source.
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
"""The submodule that holds a model's companions by name, or an adapter module's frozen copy of its starting state."""
_SWITCH = "_reference_switch"


def is_companion(name: str) -> bool:
    return CHILD in name.split(".")


def split_name(name: str) -> tuple[str | None, str]:
    """Returns the name of the companion that holds a tensor, or None, and the tensor's name without that prefix."""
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
    """Returns the companions that are separate models, by name. A LoRA run's reference shares the model's base weights,
    so it is not included."""
    return dict(model.get_submodule(CHILD).named_children()) if CHILD in model._modules else {}


def whole_models(model: nn.Module) -> list[nn.Module]:
    return [model, *companions_of(model).values()]


def language_companions(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the companions that have a language-model head, by name, such as a teacher or a reference.

    They read the same rows as the model, so an engine must parallelise them in the same way. A reward model is not
    included.
    """
    found: dict[str, Any] = companions_of(model)
    return {name: one for name, one in found.items() if getattr(one, "get_output_embeddings", lambda: None)()}


class _Switch:
    def __init__(self, names: Collection[str], dropouts: Sequence[nn.Module]) -> None:
        self.names, self.dropouts = names, dropouts
        self.on = False
        self.called: set[str] = set()
        self.expected: set[str] = set()


class _Reference:
    """A proxy for the model while it acts as its own reference. Using it after the `with` block raises an error."""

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
    """Sets up the references called `names` by copying only the modules at `paths`, which are all that train."""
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
    """A context manager that yields the frozen model called `name` in `Task.companions`, with gradients and dropout
    off.

    Use the model only inside the `with` block. Every rank must run it equally often, as its weights may be sharded.
    """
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
"""`with reference_of(model) as reference:` gives the model as it was before step 1, for a task that sets
`needs_reference`. It is `companion` with the name `reference`."""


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
        cause = f"the model does not call {min(bypassed)}, so the reference model cannot use its starting weights"
        message = f"{cause}; leave it out"
        raise UserError(Problem(message, "model.lora.train_in_full"))
