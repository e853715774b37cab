"""Merges a LoRA checkpoint's adapter into the weights of its base model."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
import transformers

from trainer_core.errors import UserError
from trainer_core.model.adapters.adapter_files import ADAPTER_CONFIG, DOWN, MAGNITUDE, UP, scale_of
from trainer_core.model.adapters.expert_lora import change_of, wrappers_of
from trainer_core.model.adapters.nf4 import as_quantized
from trainer_core.model.config import published_config
from trainer_core.model.weights.pretrained import PretrainedWeights
from trainer_core.model.weights.slices import WEIGHT, Box, Shape
from trainer_core.recipe.model import Model
from trainer_core.run.checkpoints.manifest import Manifest
from trainer_core.run.checkpoints.reader import CheckpointReader

_FIX = "give the model that the run started from as --base"


def base_of(manifest: Manifest, path: str | None) -> Model:
    """Returns the adapter's base model, at `path` if given, or else where it was during training."""
    adapter, own = json.loads((manifest.assets / ADAPTER_CONFIG).read_bytes()), manifest.recipe["model"]
    return Model(
        path=path or adapter["base_model_name_or_path"],
        revision=None if path else adapter.get("revision"),
        trust_remote_code=own.get("trust_remote_code", False),
        config={key: value for key, value in own["config"].items() if key == "model_type"},
    )


def has_quantized_base(manifest: Manifest) -> bool:
    return bool((manifest.base or {}).get("quantized"))


def on_original_base(manifest: Manifest, path: str | None) -> Manifest:
    """Shows a QLoRA checkpoint as the same adapter on the base as it was before training quantised it."""
    assert manifest.base is not None
    section = base_of(manifest, path)
    with _opening(section):
        settings = published_config(section).get("quantization_config") or {}
    if settings.get("load_in_4bit"):
        raise UserError(
            f"--base original: {section.path} was published in four bits, so it has no original "
            "weights; remove --base original to merge into its 4-bit values"
        )
    recipe = manifest.recipe | {"model": manifest.recipe["model"] | {"quantize": None}}
    return replace(manifest, recipe=recipe, base=manifest.base | {"quantized": []})


@contextmanager
def _opening(base: Model) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"cannot open the base {base.path}: {error.problems[0].message}. Or {_FIX}") from None


def _empty_model(assets: Path, trusted: bool) -> Any:
    saved = json.loads((assets / "config.json").read_bytes())
    kind = getattr(transformers, saved["architectures"][0], None)
    has_own_code = trusted and "auto_map" in saved
    if kind is None and not has_own_code:
        raise UserError(
            f"{saved['architectures'][0]} is a plugin's class, which cannot be built outside its run for merging; "
            "use the adapter"
        )
    config = transformers.AutoConfig.from_pretrained(assets, trust_remote_code=has_own_code)
    with torch.device("meta"):
        if has_own_code and "AutoModelForCausalLM" in saved["auto_map"]:
            return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=True)
        return cast(Any, kind)(config)


class MergedWeights:
    def __init__(self, manifest: Manifest, base_path: str | None) -> None:
        assert manifest.base is not None
        assets = manifest.assets
        self._adapter = json.loads((assets / ADAPTER_CONFIG).read_bytes())
        self._reader, self._own = CheckpointReader(manifest), manifest.weight_shapes()
        self._quantized = set(manifest.base.get("quantized", ()))
        self.squares = torch.zeros(2, dtype=torch.float64)
        """The sums of squares of the quantisation error and of the original weights, over the tensors read so far."""
        section = base_of(manifest, base_path)
        model = _empty_model(assets, section.trust_remote_code)
        self._model, self._experts = model, wrappers_of(model, self._adapter.get("target_parameters") or ())
        every = model.state_dict(keep_vars=True)
        first_names = {tensor: name for name, tensor in reversed(every.items())}
        self.shapes: dict[str, Shape] = {name: tuple(t.shape) for name, t in every.items() if first_names[t] == name}
        if added := [
            name for name in self._own if name not in self.shapes and not name.endswith((DOWN, UP, MAGNITUDE))
        ]:
            raise UserError(f"{added[0]} comes from a plugin, and the base has no such weight; use the adapter")
        with _opening(section):
            self._base = PretrainedWeights(model, section, self._own, may_grow=True)
        if self._base.digest() != manifest.base["weights"]:
            raise UserError(f"the weights in {section.path} are not those that this adapter was trained on; {_FIX}")

    def read(self, name: str) -> torch.Tensor:
        if name in self._own:
            return self._saved(name)
        weight = self._base.read(name, Box.whole(self.shapes[name])).reshape(self.shapes[name])
        if name in self._quantized:  # the adapter has learned to go with these values, not with the original ones
            original, weight = weight.float(), as_quantized(weight)
            self.squares += torch.stack([(weight - original).square().sum(), original.square().sum()])
        layer = self._experts.get(name, name.removesuffix(".weight"))
        if layer + DOWN not in self._own:
            return weight
        down, up = self._saved(layer + DOWN).float(), scale_of(self._adapter) * self._saved(layer + UP).float()
        if name in self._experts:
            return change_of(self._model.get_submodule(name.rpartition(".")[0]), len(weight), down, up).add(weight)
        is_turned = self._adapter["fan_in_fan_out"]
        merged = (weight.T if is_turned else weight) + up @ down
        if layer + MAGNITUDE in self._own:
            merged *= (self._saved(layer + MAGNITUDE) / merged.norm(dim=1))[:, None]
        return merged.T if is_turned else merged

    def _saved(self, name: str) -> torch.Tensor:
        return self._reader.read(name, WEIGHT, Box.whole(self._own[name])).reshape(self._own[name])
