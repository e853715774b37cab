"""A trained model, whole and in this process: as the run computed with it, or as others load its export."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from trainer_core.errors import refuse
from trainer_core.models.adapter_files import ADAPTER_CONFIG, BASE_CONFIG, QUANTIZED
from trainer_core.models.nf4 import as_quantized
from trainer_core.plugins.registry import Registry
from trainer_core.recipe.schema import Recipe
from trainer_core.recipe.values import expand_path
from trainer_core.startup.blueprint import Blueprint
from trainer_core.startup.continuing import model_problems
from trainer_core.startup.loading import ContinuedReader, load_whole
from trainer_core.storage.checkpoints.manifest import Manifest
from trainer_core.storage.checkpoints.reader import CheckpointReader
from trainer_core.storage.start import Start


def recipe_of(manifest: Manifest, base: str | None = None) -> Recipe:
    """`base` is where the starting model is now."""
    moved = {"model": manifest.recipe["model"] | {"path": base, "revision": None}} if base else {}
    return Start(manifest).pinned(Recipe.load(manifest.recipe | moved))


class Trained:
    def __init__(self, recipe: Recipe, manifest: Manifest, dtype: torch.dtype = torch.float32) -> None:
        """Reads no weights yet."""
        self._manifest, self._dtype, registry = manifest, dtype, Registry(recipe.plugins)
        self.task = registry.task(recipe)
        self.task.needs_reference = False  # type: ignore[misc]  # its frozen twin would double the memory
        self.is_patched = bool(registry.hook.trainer_model_built.get_hookimpls())
        self.blueprint = Blueprint(self.task, registry.hook, continued=True, dtype=dtype)
        refuse(model_problems(self.blueprint, manifest))

    def load(self, device: str = "cpu") -> nn.Module:
        reader = ContinuedReader(CheckpointReader(self._manifest, with_optimizer=False), self.blueprint)
        return load_whole(self.blueprint, reader, device, self._dtype).eval()


@contextmanager
def quiet_transformers() -> Iterator[None]:
    logs = transformers.utils.logging
    level, had_bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield
    finally:
        logs.set_verbosity(level)
        if had_bars:
            logs.enable_progress_bar()


def exported_config(folder: Path, trust_remote_code: bool = False) -> Any:
    place = folder / BASE_CONFIG if (folder / ADAPTER_CONFIG).is_file() else folder
    return transformers.AutoConfig.from_pretrained(place, trust_remote_code=trust_remote_code)


def load_exported(folder: Path, dtype: torch.dtype = torch.float32, trust_remote_code: bool = False) -> Any:
    """By transformers, and an adapter by peft. A base that trained in four bits gets those values, expanded."""
    config = exported_config(folder, trust_remote_code)
    options: dict[str, Any] = {"config": config, "dtype": dtype}
    kind = getattr(transformers, (config.architectures or [""])[0], None)
    if kind is None or (trust_remote_code and hasattr(config, "auto_map")):
        kind, options = transformers.AutoModelForCausalLM, options | {"trust_remote_code": trust_remote_code}
    if not (folder / ADAPTER_CONFIG).is_file():
        return kind.from_pretrained(folder, **options)
    from peft import PeftModel

    adapter = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    # Sizes differ only where the vocabulary grew, and the adapter holds those weights.
    options |= {"revision": adapter.get("revision"), "ignore_mismatched_sizes": True}
    base = kind.from_pretrained(expand_path(adapter["base_model_name_or_path"]), **options)
    model = PeftModel.from_pretrained(base, str(folder)).get_base_model()
    quantized = json.loads((folder / QUANTIZED).read_bytes()) if (folder / QUANTIZED).is_file() else []
    for name, weight in model.named_parameters():
        if name.replace(".base_layer.", ".") in quantized:
            weight.data = as_quantized(weight.data).to(weight.dtype)
    return model.eval()
