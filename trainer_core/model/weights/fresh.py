"""Initialises new weights with the model's own initialiser, one tensor at a time, each seeded by its name."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from trainer_core.errors import Problem, UserError
from trainer_core.model.weights.slices import Region, cut
from trainer_core.seeds import derive_seed


class FreshWeights:
    def __init__(
        self,
        model: nn.Module,
        constructed: Mapping[nn.Parameter, torch.Tensor],
        seed: int,
        adjust: Callable[..., object],
    ) -> None:
        """`adjust` is called with each tensor's `name`, its full `values`, and the `model` without weights."""
        self._adjust = adjust
        self._constructed = {name: constructed[p] for name, p in model.named_parameters() if p in constructed}
        # A copy with no storage at all: engines take the original apart, and initialisers also write to buffers.
        empty: dict[int, Any] = {id(buffer): buffer.to("meta") for buffer in model.buffers()}
        empty |= {id(p): nn.Parameter(p.to("meta"), p.requires_grad) for p in model.parameters() if not p.is_meta}
        self._skeleton = copy.deepcopy(model, empty)
        self._seed = seed

    def read(self, name: str, region: Region) -> torch.Tensor:
        path, _, key = name.rpartition(".")
        owner: Any = self._skeleton.get_submodule(path)
        empty = owner._parameters[key]
        start = self._constructed[name].clone() if name in self._constructed else torch.full(empty.shape, torch.nan)
        owner._parameters[key] = nn.Parameter(start, requires_grad=False)
        try:
            # Only this tensor is real, so nothing else draws random numbers.
            with torch.random.fork_rng(devices=[]), torch.no_grad():
                torch.default_generator.manual_seed(derive_seed(self._seed, name))
                self._initialise(path)
                if owner.get_parameter(key).isnan().any() and hasattr(owner, "reset_parameters"):
                    owner.reset_parameters()
                    self._initialise(path)
                values = owner.get_parameter(key).detach()
                self._adjust(name=name, values=values, model=self._skeleton)
        finally:
            owner._parameters[key] = empty
        if values.is_meta or values.isnan().any():
            raise UserError(Problem(f"the model's initialiser does not fill {name}; start from model.path", "model"))
        return cut(values, region)

    def _initialise(self, path: str) -> None:
        """Runs the nearest `_init_weights` on the module at `path` and then on each parent, as transformers does."""
        module: Any = self._skeleton
        steps, initialiser = [], None
        for name in ["", *filter(None, path.split("."))]:
            module = module.get_submodule(name)
            initialiser = getattr(module, "_init_weights", initialiser)
            steps.append((initialiser, module))
        for initialiser, module in reversed(steps):
            if initialiser is not None:
                initialiser(module)
