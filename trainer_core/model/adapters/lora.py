"""LoRA. peft's layers are injected in place, so engines, plugins and tasks still see the model's own class.

Modules that train in full are simply unfrozen, because peft's wrapper would copy them and untie the embeddings.
"""

import json
import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from trainer_core.errors import Problem, UserError, refuse
from trainer_core.model.adapters.adapter_files import ADAPTER_CONFIG, DOWN, MAGNITUDE, UP, StoredAdapter, scale_of
from trainer_core.model.adapters.expert_lora import adapt_experts, wrappers_of
from trainer_core.model.adapters.nf4 import NF4Linear, Read
from trainer_core.model.experts import stacked_weights
from trainer_core.model.groups import matching, unmatched
from trainer_core.model.location import revision_of
from trainer_core.model.quiet import import_bitsandbytes
from trainer_core.model.weights.meta import parameters_on_meta
from trainer_core.model.weights.slices import Box, Region, Shape, cut
from trainer_core.recipe.model import Lora, Model
from trainer_core.recipe.values import filled_in
from trainer_core.seeds import derive_seed
from trainer_core.stores import store_path

Readers = dict[torch.Tensor, Read]
_PEFT_KEYS = {"rank": "r", "alpha": "lora_alpha", "rslora": "use_rslora", "dora": "use_dora"}
_TASK_TYPES = {"ForCausalLM": "CAUSAL_LM", "LMHeadModel": "CAUSAL_LM", "ForSequenceClassification": "SEQ_CLS"}


class Adapter:
    """Adds a LoRA adapter to a model on the meta device, and freezes the other parameters."""

    def __init__(self, model: Any, section: Model, heads: Sequence[str], unused: Sequence[str], seed: int) -> None:
        """`unused` names the modules that the task never calls."""
        import_bitsandbytes(is_used=section.quantize is not None)
        from peft import LoraConfig, inject_adapter_in_model

        assert section.lora is not None and section.path is not None
        lora = section.lora
        self.start = start = None if lora.adapter is None else StoredAdapter(section)
        refuse(_differences(start, model, lora) if start else ())
        self.in_full = _trained_in_full(model, section, heads, start)
        chosen = _stored_targets(start, model) if start else _targets(model, section, heads, self.in_full, unused)
        experts = wrappers_of(model, stacked_weights(model).keys() & chosen)
        targets = [name for name in chosen if name not in experts]
        first = start.config if start else _shape_of(lora)
        self._config = {
            "peft_type": "LORA",
            "task_type": _task_type(model),
            "base_model_name_or_path": _base_name(section.path),
            "revision": revision_of(section, section.path),
            **{key: first.get(key, False) for key in _shape_of(lora)},
            "lora_dropout": lora.dropout,
            "fan_in_fan_out": any(isinstance(model.get_submodule(name), Conv1D) for name in targets),
            "target_modules": targets,
            "modules_to_save": list(dict.fromkeys(map(_as_peft_saves, self.in_full))) or None,
        }
        shaping = (*_shape_of(lora), "lora_dropout", "fan_in_fan_out", "target_modules")
        with parameters_on_meta():
            if targets:
                inject_adapter_in_model(LoraConfig(**{key: self._config[key] for key in shaping}), model)
        if experts:  # peft cannot load an expert adapter that has dropout
            adapt_experts(model, experts, first["r"], scale_of(first))
            self._config |= {"target_parameters": sorted(experts), "lora_dropout": 0.0}
        self.dropouts = [model.get_submodule(name).lora_dropout.train() for name in targets]
        self._decomposed = {name: model.get_submodule(name) for name in targets if self._config["use_dora"]}
        own = [name + end for name in (*targets, *sorted(experts.values())) for end in (DOWN, UP)]
        own += [name + MAGNITUDE for name in self._decomposed]
        self.modules = [*self.in_full, *(name.removesuffix(".weight") for name in own)]
        """The names of all modules that belong to the adapter, including those that train in full."""
        model.requires_grad_(False)
        self.readers: Readers = {}
        for name in self.modules:
            for key, parameter in model.get_submodule(name).named_parameters(name):
                parameter.requires_grad_(not _is_within(key, unused))
                if start and key in start.tensors:
                    _check_shape(start, key, tuple(parameter.shape))
                    self.readers[parameter] = partial(start.read, key)
                elif key.endswith((DOWN, UP)):
                    self.readers[parameter] = partial(_first_values, key, tuple(parameter.shape), seed)

    def settle_dora(self, readers: Readers) -> None:
        """Sets each DoRA magnitude to start as the norm of its weight row. Call it after quantising the base."""
        for layer in self._decomposed.values():
            magnitude, base = layer.lora_magnitude_vector["default"], layer.base_layer
            layer.training = True  # or peft would leave out its dropout wherever the model's own is off
            if isinstance(base, NF4Linear):
                magnitude.register_forward_pre_hook(_with_expanded_base, with_kwargs=True)
            readers.setdefault(magnitude.weight, _norms_of(base, readers[base.weight]))

    def save_config(self, folder: Path) -> None:
        (folder / ADAPTER_CONFIG).write_text(json.dumps(self._config | {"inference_mode": True}, indent=2) + "\n")


def _base_name(path: str) -> str:
    base = store_path(filled_in(path))
    return str(base.resolve()) if not base.is_local or base.path.is_dir() else path


def _shape_of(lora: Lora) -> dict[str, Any]:
    return {theirs: getattr(lora, ours) for ours, theirs in _PEFT_KEYS.items()}


def _as_peft_saves(module: str) -> str:
    """peft always saves a classifier's `classifier` whole, and fails if a part of it is named too."""
    return "classifier" if module.startswith("classifier.") else module


def _task_type(model: Any) -> str | None:
    if model.config.is_encoder_decoder and model.can_generate():
        return "SEQ_2_SEQ_LM"
    return next((kind for end, kind in _TASK_TYPES.items() if type(model).__name__.endswith(end)), None)


def _with_expanded_base(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    base = kwargs["base_layer"]
    if isinstance(base, NF4Linear):
        base = SimpleNamespace(weight=base.values_of(base.weight), bias=base.bias)
    return args, kwargs | {"base_layer": base}


def _norms_of(base: Any, read: Read) -> Read:
    shape = tuple(base.weight.shape)

    def norms(region: Region) -> torch.Tensor:
        weight = read(Box.whole(shape)).reshape(shape)
        weight = base.values_of(weight, torch.float32) if isinstance(base, NF4Linear) else weight
        return cut(weight.double().norm(dim=0 if isinstance(base, Conv1D) else 1).float(), region)

    return norms


def _first_values(name: str, shape: Shape, seed: int, region: Region) -> torch.Tensor:
    """Initialises a LoRA matrix as peft does, seeded by its name. B is zero, so the model starts equal to its base."""
    values = torch.zeros(shape)
    if name.endswith(DOWN):
        bound = 1 / math.sqrt(shape[1])
        values.uniform_(-bound, bound, generator=torch.Generator().manual_seed(derive_seed(seed, name)))
    return cut(values, region)


def _trained_in_full(model: Any, section: Model, heads: Sequence[str], start: StoredAdapter | None) -> list[str]:
    """Returns the names of the modules that train in full. For a tied weight, that is every module that holds it."""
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


def _targets(
    model: Any, section: Model, heads: Sequence[str], in_full: Sequence[str], unused: Sequence[str]
) -> list[str]:
    """Returns the linear layers and stacked expert weights to adapt. An unused module must be named in full."""
    lora = section.lora
    assert lora is not None
    weights = {name: layer.weight for name, layer in _adaptable(model, heads).items()}
    if not lora.dora:
        weights |= stacked_weights(model)
    left_out = [*in_full, *(name for name in unused if not any(_is_within(one, [name]) for one in lora.targets))]
    weights = {name: weight for name, weight in weights.items() if not _is_within(name, left_out)}
    chosen = set()
    for pattern in lora.targets:
        if pattern != "all-linear":
            refuse(unmatched(model, [pattern], "model.lora.targets"))
        matched = matching(model, ["*" if pattern == "all-linear" else pattern])
        if not (found := {name for name, weight in weights.items() if weight in matched}):
            message = f"{pattern} matches no linear layer that can be adapted"
            fix = "embeddings, norms and the output layer go in model.lora.train_in_full"
            if lora.dora and matched & set(stacked_weights(model).values()):
                fix = "peft has no DoRA for fused experts, so leave them out or turn model.lora.dora off"
            raise UserError(Problem(f"{message}; {fix}", "model.lora.targets"))
        chosen |= found
    return [name for name in weights if name in chosen]


def _stored_experts(start: StoredAdapter, model: Any) -> dict[str, str]:
    ends = tuple(f".{end}" for end in start.config.get("target_parameters") or ())
    return wrappers_of(model, [name for name in stacked_weights(model) if f".{name}".endswith(ends)])


def _stored_targets(start: StoredAdapter, model: Any) -> list[str]:
    weight_in = {wrapper: name for name, wrapper in _stored_experts(start, model).items()}
    return [weight_in.get(name, name) for name in start.targets]


def _differences(start: StoredAdapter, model: Any, lora: Lora) -> Iterator[Problem]:
    """Yields each way in which a stored adapter conflicts with the model or the recipe."""
    for key in (*_PEFT_KEYS, "targets"):
        if getattr(lora, key) not in (start.config.get(_PEFT_KEYS.get(key)), Lora.model_fields[key].default):
            yield Problem(f"the adapter in {start.folder} sets this; remove it", f"model.lora.{key}")
    parameters = dict(model.named_parameters(remove_duplicate=False))
    layers = {*_adaptable(model, ()), *_stored_experts(start, model).values()}
    ends = (UP, MAGNITUDE) if start.config.get("use_dora") else (UP,)
    unplaced = [
        name for name in start.targets if name not in layers or any(name + end not in start.tensors for end in ends)
    ]
    if unplaced := unplaced + [name for name in start.whole if name not in parameters]:
        message = f"{start.folder} has {unplaced[0]}, which does not match any part of this model"
        yield Problem(f"{message}; set model.path to its base, or merge it with peft", "model.lora.adapter")
        return
    for name in start.whole:
        for other in (key for key, parameter in parameters.items() if parameter is parameters[name] and key != name):
            whole = Box.whole(start.tensors[name].shape)
            if other not in start.whole or not torch.equal(start.read(name, whole), start.read(other, whole)):
                message = f"{start.folder} changes {name} separately from {other}, but this model ties them"
                yield Problem(f"{message}; merge it with peft, and name the result in model.path", "model.lora.adapter")
                return


def _check_shape(start: StoredAdapter, name: str, shape: Shape) -> None:
    if (stored := start.tensors[name].shape) != shape:
        message = f"{name} is {list(stored)} in {start.folder} and {list(shape)} in this model"
        fix = "use the model.path and model.add_tokens that it was trained with"
        raise UserError(Problem(f"{message}; {fix}", "model.lora.adapter"))
