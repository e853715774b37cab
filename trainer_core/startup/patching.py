"""Finds what a plugin does to a model that could have no effect, since its weights are not there yet."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainer_core.errors import Problem


class _Following(TorchDispatchMode):
    """Notes each storage that is written to, and each whose values come from the weights."""

    def __init__(self, weights: list[torch.UntypedStorage]) -> None:
        super().__init__()
        self.derived = {storage._cdata: storage for storage in weights}  # held, so that no address is used again
        self.written: dict[int, torch.UntypedStorage] = {}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, arguments = kwargs or {}, operator._schema.arguments
        result = operator(*args, **kwargs)
        given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
        changed = [given.get(one.name) for one in arguments if one.alias_info and one.alias_info.is_write]
        self.written |= _storages(changed)
        name = operator._opname
        if not name.endswith("_like") and not name.startswith("new_") and _storages(given).keys() & self.derived.keys():
            self.derived |= _storages([result, changed])
        return result


def _storages(values: Any) -> dict[int, torch.UntypedStorage]:
    tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor) and not leaf.is_sparse)
    return {tensor.untyped_storage()._cdata: tensor.untyped_storage() for tensor in tensors}


class Patching:
    """Runs `patch` on the model."""

    def __init__(self, model: nn.Module, patch: Callable[[], object]) -> None:
        self._model, self._loss = model, _loss_of(model)
        self._before = {tensor: tensor.untyped_storage() for tensor in (*model.parameters(), *model.buffers())}
        self._following = _Following([storage for tensor, storage in self._before.items() if tensor.is_meta])
        with self._following:
            patch()

    def has_changed(self, tensor: torch.Tensor) -> bool:
        storage = tensor.untyped_storage()._cdata
        if tensor not in self._before:
            return storage in self._following.derived
        return storage != self._before[tensor]._cdata or storage in self._following.written

    def lost_changes(self, uses_model_loss: bool) -> Iterator[Problem]:
        unloaded = {name: weight for name, weight in self._model.named_parameters() if weight.is_meta}
        if changed := [name for name, weight in unloaded.items() if self.has_changed(weight)]:
            yield Problem(
                f"trainer_model_built sets {changed[0]}, whose values are loaded after it. Put a new nn.Parameter with "
                "values of its own in that place, or change a copy of the model and name that in model.path",
                "plugins",
            )
        if not uses_model_loss and _loss_of(self._model) != self._loss:
            yield Problem(
                "trainer_model_built sets the model's loss_function, and this task computes its loss itself. "
                "Register a task with that loss; docs/guides/tasks.md shows how",
                "plugins",
            )


def _loss_of(model: nn.Module) -> list[Any]:
    named = ("_loss_function", "loss_function", "loss_type")
    return [vars(model).get(name) for name in named] + [getattr(type(model), "loss_function", None)]
