"""Loads a checkpoint's model, unsharded, into this process."""

from collections.abc import Sequence

import torch
from torch import nn

from trainer_core.errors import refuse
from trainer_core.export.averaging import MeanReader
from trainer_core.plugins.registry import Registry
from trainer_core.recipe.schema import Recipe
from trainer_core.run.checkpoints.manifest import Manifest
from trainer_core.run.start import Start
from trainer_core.startup.blueprint import Blueprint
from trainer_core.startup.continuing import model_problems
from trainer_core.startup.loading import ContinuedReader, load_whole


def recipe_of(manifest: Manifest, base: str | None = None) -> Recipe:
    """Returns the checkpoint's recipe. `base` is the new location of the starting model, if it has moved."""
    moved = {"model": manifest.recipe["model"] | {"path": base, "revision": None}} if base else {}
    return Start(manifest).pinned(Recipe.load(manifest.recipe | moved))


class Trained:
    def __init__(self, recipe: Recipe, manifest: Manifest, dtype: torch.dtype = torch.float32) -> None:
        """Builds the model without reading its weights."""
        self._manifest, self._dtype, registry = manifest, dtype, Registry(recipe.plugins)
        self.task = registry.task(recipe)
        self.is_patched = bool(registry.hook.trainer_model_built.get_hookimpls())
        self.blueprint = Blueprint(self.task, registry.hook, continued=True, dtype=dtype, with_companions=False)
        refuse(model_problems(self.blueprint, manifest))

    def load(self, earlier: Sequence[Manifest] = ()) -> nn.Module:
        """Returns the model on the CPU in eval mode, with its weights averaged with the `earlier` checkpoints."""
        reader = ContinuedReader(MeanReader(self._manifest, earlier), self.blueprint)
        return load_whole(self.blueprint, reader, "cpu", self._dtype).eval()
