"""A task's model as an engine receives it: patched, frozen where asked, and with no storage."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from trainer_core.interfaces.task import Task
from trainer_core.models.fresh import FreshWeights
from trainer_core.models.groups import freeze
from trainer_core.models.pretrained import PretrainedWeights
from trainer_core.models.storage import materialize, parameters_on_meta
from trainer_core.state.slices import Region, Shape, cut
from trainer_core.state.source import StateLayout


class Blueprint:
    """The model, and a reader of the weights that it starts from."""

    def __init__(self, task: Task, hook: Any, continued: bool) -> None:
        recipe = task.recipe
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(recipe.seed)
            with parameters_on_meta() as constructed:
                self.model = task.model().train()
            self._published: PretrainedWeights | None = None
            # A checkpoint holds every weight, so a continued run neither downloads nor needs the first ones.
            readers = {} if continued else self._first_readers(constructed, recipe.model.path, recipe.seed)
            hook.trainer_model_built(model=self.model, recipe=recipe)
        # Matched by identity, since a patch may rename what it wraps.
        self._readers: dict[str, Callable[[Region], torch.Tensor]] = {}
        added = None
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            if tensor in readers:
                self._readers[name] = readers[tensor]
            elif not tensor.is_meta:
                self._readers[name] = partial(cut, tensor.detach())
            else:
                added = added or FreshWeights(self.model, {}, recipe.seed)
                self._readers[name] = partial(added.read, name)
        materialize(self.model, lambda _, old: nn.Parameter(old.to("meta", torch.float32), old.requires_grad))
        freeze(self.model, recipe.model.freeze)
        self.shapes: dict[str, Shape] = {name: tuple(p.shape) for name, p in self.model.named_parameters()}
        self.trained = [name for name, p in self.model.named_parameters() if p.requires_grad]
        stored = self.model.state_dict().keys()
        self._buffers = {
            name: (self.model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2])
            for name, _ in self.model.named_buffers()
            if name in stored
        }

    def _first_readers(
        self, constructed: dict[nn.Parameter, torch.Tensor], path: str | None, seed: int
    ) -> dict[torch.Tensor, Callable[[Region], torch.Tensor]]:
        if path is None:
            fresh = FreshWeights(self.model, constructed, seed)
            return {p: partial(fresh.read, name) for name, p in self.model.named_parameters() if p.is_meta}
        self._published = published = PretrainedWeights(self.model, path)
        tensors = reversed(self.model.state_dict(keep_vars=True).items())  # so that a tied weight's first name wins
        return {tensor: partial(published.read, name) for name, tensor in tensors if published.has(name)}

    def buffers(self) -> dict[str, torch.Tensor]:
        """The buffers that are saved with the weights, as they are now."""
        return {name: getattr(module, key) for name, (module, key) in self._buffers.items()}

    def read(self, name: str, kind: str, region: Region) -> torch.Tensor:
        return self._readers[name](region)

    def optimizer_state(self, name: str) -> StateLayout:
        return {}

    def release(self) -> None:
        if self._published is not None:
            self._published.release()
