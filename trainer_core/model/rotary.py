"""Rotary embeddings whose frequencies follow the length (`longrope`, `dynamic`), chosen for each example.

transformers chooses them once for a batch, by its longest position, which may be a neighbour's or padding.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map

from trainer_core.model.kernels.output_layer import patched_forward
from trainer_core.model.labels import NO_LABEL, Batch

_ROTARIES: WeakKeyDictionary[nn.Module, dict[str, nn.Module]] = WeakKeyDictionary()


def rotaries_by_length(model: nn.Module) -> dict[str, nn.Module]:
    if model not in _ROTARIES:
        modules = model.named_modules()
        _ROTARIES[model] = {name: one for name, one in modules if any(_rule(one, kind) for kind in _layer_types(one))}
    return _ROTARIES[model]


def switching_lengths(model: nn.Module) -> set[int]:
    """Returns the lengths past which a sequence switches frequencies, which invalidates its cached keys."""
    rules = (_rule(one, kind) for one in rotaries_by_length(model).values() for kind in _layer_types(one))
    return {rule[1] for rule in rules if rule and rule[0] == "switching"}


def example_lengths(batch: Batch) -> Tensor:
    """Returns, for each position, the length of the example that contains it."""
    if "example_lengths" in batch:  # they cannot be derived from one rank's part of the rows
        return batch["example_lengths"]
    ids = batch["input_ids"]
    places = torch.arange(width := ids.shape[1], device=ids.device)
    if (positions := batch.get("position_ids")) is not None:
        is_last = functional.pad(positions.diff() != 1, (0, 1), value=True)
        lasts = places.where(is_last, width).flip(1).cummin(1).values.flip(1)
        return positions.gather(1, lasts) + 1
    if "lengths" in batch:
        return batch["lengths"][:, None].expand_as(ids)
    if "labels" not in batch:
        return torch.full_like(ids, width)
    ends = (places + 2).where(batch["labels"] != NO_LABEL, 1).amax(1, keepdim=True)  # the last label is a token too
    return ends.clamp(max=width).expand_as(ids)


@contextmanager
def own_frequencies(model: nn.Module, lengths: Callable[[], Tensor]) -> Iterator[None]:
    """Wraps a forward pass, so that each example gets the rotary frequencies for its own length.

    `lengths` returns the example length at each position, or a single column if each row is one example.
    """
    with ExitStack() as patches:
        if rotaries := rotaries_by_length(model):
            found = lengths()
            for rotary in rotaries.values():
                patches.enter_context(patched_forward(rotary, partial(_by_example, rotary, rotary.forward, found)))
        yield


def _layer_types(module: nn.Module) -> list[str | None]:
    kinds = getattr(module, "rope_type", None)
    if not hasattr(module, "original_max_seq_len"):
        return []
    return list(kinds) if isinstance(kinds, dict) else [None]


def _rule(rotary: Any, layer_type: str | None) -> tuple[str, int] | None:
    """Returns how the frequencies depend on the length, and the length up to which they are unchanged."""
    kind = rotary.rope_type[layer_type] if layer_type else getattr(rotary, "rope_type", "default")
    if kind == "default":
        return None
    if "dynamic" in kind:
        return "growing", rotary.original_max_seq_len
    parameters = getattr(rotary.config, "rope_parameters", None) or {}
    parameters = parameters[layer_type] if layer_type else parameters
    if kind == "longrope" or "long_mscale" in parameters:
        return "switching", parameters["original_max_position_embeddings"]
    return None


def _by_example(
    rotary: Any, forward: Any, lengths: Tensor, x: Tensor, position_ids: Tensor, layer_type: str | None = None
) -> Any:
    if not isinstance(rotary.rope_type, dict):
        layer_type = None
    more = {} if layer_type is None else {"layer_type": layer_type}
    if (rule := _rule(rotary, layer_type)) is None:
        return forward(x, position_ids, **more)
    kind, usual = rule
    positions = position_ids.expand(*position_ids.shape[:-2], len(lengths), -1)

    def as_if(length: int, positions: Tensor) -> Any:
        """Returns the model's rotary embeddings for a batch of at least `length`, by appending one position."""
        extended = functional.pad(positions, (0, 1), value=length - 1)
        return tree_map(lambda one: one[..., :-1, :], forward(x, extended, **more))

    if kind == "growing":  # transformers keeps the frequencies of the longest batch, until it meets a short one
        as_if(1, positions[..., :0])
    found = as_if(usual, positions.clamp(max=usual - 1))
    if kind == "switching":
        return tree_map(partial(torch.where, lengths[..., None] > usual), as_if(usual + 1, positions), found)
    for length in lengths[lengths > usual].unique().tolist():  # from the shortest, so that each makes them grow
        own = as_if(length, positions.clamp(max=length - 1))
        found = tree_map(partial(torch.where, lengths[..., None] == length), own, found)
    return found
