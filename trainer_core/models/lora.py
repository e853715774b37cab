"""LoRA: peft's layers go into the model itself, so engines, plugins and tasks meet the class that they know.

Modules that train in full are only unfrozen. peft's wrapper would hold a second copy, and untie embeddings.
"""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from trainer_core.errors import Problem, UserError, refuse
from trainer_core.models.adapter_files import ADAPTER_CONFIG, DOWN, UP, StoredAdapter
from trainer_core.models.groups import matching, unmatched
from trainer_core.models.location import revision_of
from trainer_core.models.weights.meta import parameters_on_meta
from trainer_core.models.weights.slices import Box, Region, Shape, cut
from trainer_core.recipe.model import Lora, Model
from trainer_core.recipe.values import expand_path
from trainer_core.seeds import derive_seed

Readers = dict[torch.Tensor, Callable[[Region], torch.Tensor]]
_TASK_TYPES = {"ForCausalLM": "CAUSAL_LM", "LMHeadModel": "CAUSAL_LM", "ForSequenceClassification": "SEQ_CLS"}


class Adapter:
    """Adds the adapter to a model that has no storage yet, and freezes the rest."""

    def __init__(self, model: Any, section: Model, heads: Sequence[str], seed: int) -> None:
        from peft import LoraConfig, inject_adapter_in_model

        assert section.lora is not None and section.path is not None
        lora = section.lora
        self.start = start = None if lora.adapter is None else StoredAdapter(section)
        refuse(_differences(start, model, lora) if start else ())
        self.in_full = _trained_in_full(model, section, heads, start)
        targets = start.targets if start else _targets(model, lora, heads, self.in_full)
        first = start.config if start else {"r": lora.rank, "lora_alpha": lora.alpha}
        base = Path(expand_path(section.path))
        self._config = {
            "peft_type": "LORA",
            "task_type": next((kind for end, kind in _TASK_TYPES.items() if type(model).__name__.endswith(end)), None),
            "base_model_name_or_path": str(base.resolve()) if base.is_dir() else section.path,
            "revision": revision_of(section, section.path),
            "r": first["r"],
            "lora_alpha": first["lora_alpha"],
            "use_rslora": first.get("use_rslora", False),
            "lora_dropout": lora.dropout,
            "fan_in_fan_out": any(isinstance(model.get_submodule(name), Conv1D) for name in targets),
            "target_modules": targets,
            "modules_to_save": self.in_full or None,
        }
        shaping = ("r", "lora_alpha", "use_rslora", "lora_dropout", "fan_in_fan_out", "target_modules")
        with parameters_on_meta():
            inject_adapter_in_model(LoraConfig(**{key: self._config[key] for key in shaping}), model)
        self.dropouts = [model.get_submodule(name).lora_dropout.train() for name in targets]
        self.modules = [*self.in_full, *(name + end.removesuffix(".weight") for name in targets for end in (DOWN, UP))]
        """All that the adapter consists of."""
        model.requires_grad_(False)
        self.readers: Readers = {}
        for name in self.modules:
            for key, parameter in model.get_submodule(name).named_parameters(name):
                parameter.requires_grad_(True)
                if start and key in start.tensors:
                    refuse(_misfit(start, key, tuple(parameter.shape)))
                    self.readers[parameter] = partial(start.read, key)
                elif key.endswith((DOWN, UP)):
                    self.readers[parameter] = partial(_first_values, key, tuple(parameter.shape), seed)

    def save_config(self, folder: Path) -> None:
        (folder / ADAPTER_CONFIG).write_text(json.dumps(self._config | {"inference_mode": True}, indent=2) + "\n")


def _first_values(name: str, shape: Shape, seed: int, region: Region) -> torch.Tensor:
    """peft's distribution, seeded by the name. B is zero, so the model starts as its base."""
    values = torch.zeros(shape)
    if name.endswith(DOWN):
        bound = 1 / math.sqrt(shape[1])
        values.uniform_(-bound, bound, generator=torch.Generator().manual_seed(derive_seed(seed, name)))
    return cut(values, region)


def _trained_in_full(model: Any, section: Model, heads: Sequence[str], start: StoredAdapter | None) -> list[str]:
    """The modules' names. A tied weight brings each module that holds it."""
    assert section.lora is not None
    refuse(unmatched(model, section.lora.train_in_full, "model.lora.train_in_full"))
    chosen = matching(model, [*section.lora.train_in_full, *heads])
    chosen |= {model.get_parameter(name) for name in (start.whole if start else ())}
    if section.add_tokens:
        tables = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
        chosen |= {parameter for table in tables for parameter in table.parameters()}
    owners = [name for name, module in model.named_modules() if chosen & set(module.parameters(recurse=False))]
    outermost = [name for name in owners if not _is_within(name.rpartition(".")[0], owners)]
    if start and (both := [name for name in start.targets if _is_within(name, outermost)]):
        raise UserError(Problem(f"{both[0]} has an adapter already; leave it out", "model.lora.train_in_full"))
    return outermost


def _is_within(name: str, modules: Sequence[str]) -> bool:
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


def _adaptable(model: Any, heads: Sequence[str]) -> dict[str, Any]:
    output = model.get_output_embeddings()
    linear = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)}
    return {name: module for name, module in linear.items() if module is not output and name not in heads}


def _targets(model: Any, lora: Lora, heads: Sequence[str], in_full: Sequence[str]) -> list[str]:
    layers = {name: layer for name, layer in _adaptable(model, heads).items() if not _is_within(name, in_full)}
    chosen = set()
    for pattern in lora.targets:
        refuse(unmatched(model, [pattern] * (pattern != "all-linear"), "model.lora.targets"))
        weights = matching(model, ["*" if pattern == "all-linear" else pattern])
        if not (found := {name for name, layer in layers.items() if layer.weight in weights}):
            message = f"{pattern} matches no linear layer that can be adapted"
            fix = "embeddings, norms and the output layer go in model.lora.train_in_full"
            raise UserError(Problem(f"{message}; {fix}", "model.lora.targets"))
        chosen |= found
    return [name for name in layers if name in chosen]


def _differences(start: StoredAdapter, model: Any, lora: Lora) -> Iterator[Problem]:
    """How an adapter fails to fit the model or the recipe."""
    for key, own in {"rank": start.config["r"], "alpha": start.config["lora_alpha"], "targets": None}.items():
        if getattr(lora, key) not in (own, Lora.model_fields[key].default):
            yield Problem(f"the adapter in {start.folder} sets this; remove it", f"model.lora.{key}")
    parameters, layers = dict(model.named_parameters(remove_duplicate=False)), _adaptable(model, ())
    strangers = [name for name in start.targets if name not in layers or name + UP not in start.tensors]
    if strangers := strangers + [name for name in start.whole if name not in parameters]:
        message = f"{start.folder} has {strangers[0]}, for which this model has no place"
        yield Problem(f"{message}; set model.path to its base, or merge it with peft", "model.lora.adapter")
        return
    for name in start.whole:
        for other in (key for key, parameter in parameters.items() if parameter is parameters[name] and key != name):
            whole = Box.whole(start.tensors[name].shape)
            if other not in start.whole or not torch.equal(start.read(name, whole), start.read(other, whole)):
                message = f"{start.folder} changes {name} apart from {other}, and this model ties them"
                yield Problem(f"{message}; merge it with peft, and name the result in model.path", "model.lora.adapter")
                return


def _misfit(start: StoredAdapter, name: str, shape: Shape) -> Iterator[Problem]:
    if (stored := start.tensors[name].shape) != shape:
        message = f"{name} is {list(stored)} in {start.folder} and {list(shape)} in this model"
        yield Problem(
            f"{message}; use the model.path and model.add_tokens that it was trained with", "model.lora.adapter"
        )
