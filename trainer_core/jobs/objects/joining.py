"""Combines a user's Python objects with the remaining recipe keys into one recipe."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from trainer_core.data.randomness import kept_generators, seed_generators
from trainer_core.errors import Problem, UserError, locating, refuse
from trainer_core.jobs.objects.batches import collated
from trainer_core.jobs.objects.metrics import Metrics
from trainer_core.jobs.objects.models import check_model, digest_of
from trainer_core.jobs.objects.optimizer import OwnOptimizer
from trainer_core.jobs.objects.order import Shuffled
from trainer_core.jobs.objects.parts import Parts
from trainer_core.jobs.objects.task import NAME, LiveOptions, LivePlugin
from trainer_core.jobs.objects.weighing import choose_weight
from trainer_core.parallel.world import from_every_rank
from trainer_core.plugins.code_objects import digest_of_class, digest_of_object
from trainer_core.recipe.changes import covers, flattened
from trainer_core.recipe.explain import validated
from trainer_core.recipe.schema import Recipe, from_layers, layers_of


def join(source: Any, parts: Parts) -> tuple[Recipe, LivePlugin]:
    _check_parts(parts)
    optimizer = None if parts.optimizer is None else OwnOptimizer.of(parts.optimizer, parts.model)
    data = parts.train_data
    code = _code_of(parts)  # before any of it has run
    with kept_generators():
        seed_generators(0)  # rows may be augmented at random, and these samples must be the same in every launch
        samples = [collated(parts, [data[index]]) for index in (0, len(data) // 2, len(data) - 1)]
        weigh, about_loss = choose_weight(parts)
    own = max(1, *(one.tokens for one in samples)), digest_of(tensor for one in samples for tensor in one.tensors)
    lengths, digests = zip(*(from_every_rank(own) if parts.ranks_differ else [own]), strict=True)
    recipe = _recipe(source, parts, optimizer, seq_len=max(lengths))
    options = validated(LiveOptions, recipe.tasks.get(NAME), f"tasks.{NAME}")
    order = parts.order or Shuffled(len(data), options.shuffle)
    valid = "" if parts.valid_data is None else f", and {len(parts.valid_data):,} for validation"
    return recipe, LivePlugin(
        parts=replace(parts, optimizer=None),
        order=order,
        optimizer=optimizer,
        weigh=weigh,
        metrics=Metrics(parts.metrics),
        fingerprint=f"{order.rows_per_epoch}/{'+'.join(digests)}",
        summary=[f"{type(data).__name__}: {order.rows_per_epoch:,} rows per epoch{valid}", about_loss],
        code_digests=code,
    )


def check_dataset(data: Any, name: str) -> None:
    if isinstance(data, DataLoader):
        raise UserError(f"{name} is a DataLoader, whose order cannot be resumed; pass its dataset and collate function")
    if isinstance(data, IterableDataset | str | Mapping) or not hasattr(data, "__getitem__"):
        raise UserError(f"{name} is of type {type(data).__name__}; pass a list, or a dataset with a length and indices")
    if not hasattr(data, "__len__") or not len(data):
        raise UserError(f"{name} has no rows, or no __len__; pass a dataset that has both")


def _code_of(parts: Parts) -> dict[str, str]:
    """Returns a digest of each object that affects the trained weights, which excludes validation and metrics."""
    data = parts.train_data
    rows = data.tensors if isinstance(data, TensorDataset) else data
    # Any other dataset holds paths and caches, and reading its rows may be slow.
    in_memory = isinstance(rows, list | tuple | torch.Tensor | np.ndarray)
    of_data = digest_of_object(rows) if in_memory else digest_of_class(data)
    given = {"the model": parts.model, "the loss": parts.loss, "collate": parts.collate, "weight": parts.weight}
    return {name: digest_of_object(part) for name, part in given.items()} | {
        "the optimizer": digest_of_class(parts.optimizer),
        "train_data": "+".join(from_every_rank(of_data)) if parts.ranks_differ else of_data,
    }


def _check_parts(parts: Parts) -> None:
    if parts.train_data is None:
        raise UserError("a model, loss or optimizer of your own needs its rows too; pass train_data")
    check_dataset(parts.train_data, "train_data")
    if parts.valid_data is not None:
        check_dataset(parts.valid_data, "valid_data")
    elif parts.metrics:
        raise UserError("metrics are computed on validation rows; pass valid_data")
    if parts.model is not None:
        check_model(parts.model)


def _recipe(source: Any, parts: Parts, optimizer: OwnOptimizer | None, seq_len: int) -> Recipe:
    values, places = layers_of(source)
    # Each key that the objects decide, with the argument that decides it.
    decided = {"data": "train_data"} | ({} if values.get("task") == NAME else {"task": "train_data"})
    filled: dict[str, Any] = {"data": {"train": "given in Python", "seq_len": seq_len}}
    if parts.model is not None:
        decided |= dict.fromkeys(("model.path", "model.config", "model.lora"), "model")
        size = sum(parameter.numel() for parameter in parts.model.parameters())
        filled["model"] = {"config": {"model_type": type(parts.model).__name__, "parameters": size}}
    if optimizer is not None:
        decided |= {f"optimizer.{key}": "optimizer" for key in ("name", "lr", "betas", "eps", "weight_decay")}
        decided |= {"optimizer.args": "optimizer", "optimizer.groups": "optimizer"}
        filled["optimizer"] = optimizer.recipe_keys()
        filled["tasks"] = {NAME: {**(values.get("tasks") or {}).get(NAME, {}), "optimizer": optimizer.description()}}
    given = [key for key, value in flattened(values) if value is not None and key != "data.seq_len"]
    with locating(places):
        refuse(
            Problem(f"is decided by the {argument} that you passed; remove one of the two", key)
            for key, argument in decided.items()
            if any(covers([key], other) for other in given)
        )
        joined = copy.deepcopy(values) | {"task": NAME}
        for section, keys in filled.items():
            own = joined.get(section) or {}
            joined[section] = keys | own if section == "data" else own | keys
    return from_layers(joined, places)
