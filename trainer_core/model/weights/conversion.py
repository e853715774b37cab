"""Applies transformers' renaming and merging of tensors between files and memory, a few tensors at a time."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from trainer_core.model.weights.slices import Shape
from trainer_core.model.weights.tensor_files import Derived, Readable, rows_of, whole

Sources = Mapping[str, Sequence[Readable]]
"""The stored tensors that a converter reads, by its source pattern."""


def is_converted_on_load(model: Any) -> bool:
    return bool(get_model_conversion_mapping(model, add_legacy=False))


def as_in_memory(model: Any, stored: Mapping[str, Readable]) -> dict[str, Readable]:
    """Returns the stored tensors under the model's names. Tensors that the model does not have keep their names."""
    empty = {name: tensor.to("meta") for name, tensor in model.state_dict().items()}
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    found: dict[str, Readable] = {}
    joined: dict[str, dict[str, list[Readable]]] = defaultdict(lambda: defaultdict(list))
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, empty)
        if name in empty and pattern is not None:
            joined[name][pattern].append(stored[key])
        else:
            found[name if name in empty else key] = stored[key]
    # An engine will have taken the model apart by the time that they are read.
    skeleton = SimpleNamespace(get_parameter=empty.__getitem__, config=model.config)
    for name, sources in joined.items():
        with suppress(RuntimeError, ValueError):  # parts that do not fit together: the tensor is then reported missing
            found |= _converted(by_pattern[next(iter(sources))], name, sources, skeleton)
    return found


def _converted(converter: Any, name: str, sources: Sources, skeleton: Any) -> dict[str, Readable]:
    def convert(read: Callable[[Readable], torch.Tensor], chosen: slice = slice(None)) -> dict[str, torch.Tensor]:
        own = copy.deepcopy(converter)
        for pattern, tensors in sources.items():
            for tensor in tensors[chosen]:
                own.add_tensor(name, pattern, pattern, read(tensor))
        made = own.convert(name, model=skeleton, config=skeleton.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}

    first, steps = next(iter(sources.values()))[0], converter.operations
    stacks = isinstance(steps[0], loading.MergeModulelist) and steps[0].dim == 0
    keeps_rows = all(map(_keeps_rows, steps[stacks:]))
    if getattr(steps[0], "check_dims", False) and len(steps) == 1 and first.shape == skeleton.get_parameter(name).shape:
        return {name: first}

    def rows(target: str, start: int, stop: int) -> torch.Tensor:
        if not keeps_rows:
            return convert(whole)[target][start:stop]
        made = convert(whole, slice(start, stop)) if stacks else convert(lambda one: rows_of(one, start, stop))
        return made[target]

    blanks = convert(lambda one: torch.empty(one.shape, dtype=one.dtype, device="meta"))
    return {key: Derived(first.path, one.dtype, tuple(one.shape), partial(rows, key)) for key, one in blanks.items()}


def _keeps_rows(step: Any) -> bool:
    if isinstance(step, loading.Transpose):
        return bool(min(step.dim0, step.dim1) > 0)
    return isinstance(step, loading.Concatenate) and step.dim > 0


def as_in_files(
    model: Any, shapes: Mapping[str, Shape], read: Callable[[str], torch.Tensor]
) -> tuple[dict[str, Shape], Callable[[str], torch.Tensor]]:
    """Returns the shapes of the tensors that `save_pretrained` would write, and a function that reads one.

    If they are read in order, each weight is read only once.
    """

    def blanks(names: Sequence[str]) -> dict[str, Shape]:
        made = loading.revert_weight_conversion(
            model, {name: torch.empty(shapes[name], device="meta") for name in names}
        )
        return {key: tuple(tensor.shape) for key, tensor in made.items()}

    wanted, groups = blanks(list(shapes)), {}
    # The smallest groups that give the same tensors: each weight alone, each layer's, or all of them.
    for shared_start in (r".*", r".*?\.\d+\.|", r""):
        members = defaultdict(list)
        for name in shapes:
            members[re.findall(shared_start, name)[0]].append(name)
        with suppress(RuntimeError, ValueError, KeyError):
            groups = {tuple(names): blanks(names) for names in members.values()}
            if sorted(entry for made in groups.values() for entry in made.items()) == sorted(wanted.items()):
                break
    group_of = {key: names for names, made in groups.items() for key in made}

    @lru_cache(maxsize=1)
    def converted(names: tuple[str, ...]) -> Any:
        return loading.revert_weight_conversion(model, {name: read(name) for name in names})

    def tensor(key: str) -> torch.Tensor:  # a copy, since a view would keep all the experts in memory
        copied: torch.Tensor = converted(group_of[key])[key].clone(memory_format=torch.contiguous_format)
        return copied

    return {key: wanted[key] for key in group_of}, tensor
