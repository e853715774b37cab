"""Key-value caches that grow in place. transformers' own copies every key and value for each new token."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.cache_utils import DynamicCache, DynamicLayer

from trainer_core.model.families import layer_configs


class _PreallocatedLayer(DynamicLayer):
    keys: Tensor
    values: Tensor

    def __init__(self, filled: Any, rows: Tensor, more: int) -> None:
        super().__init__()
        self.__dict__.update(vars(filled))
        length, self.buffers = self.keys.shape[2], []
        for tensor in (self.keys, self.values):
            buffer = tensor.new_empty(len(rows), tensor.shape[1], length + more, tensor.shape[3])
            buffer[:, :, :length] = tensor.index_select(0, rows)
            self.buffers.append(buffer)
        self.show(len(rows), length)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        first = self.keys.shape[2]
        self.show(len(self.keys), first + keys.shape[2])
        self.keys[:, :, first:], self.values[:, :, first:] = keys, values
        return self.keys, self.values

    def move(self, sources: Tensor, targets: Tensor, rows: int) -> None:
        for tensor in (self.keys, self.values) if len(sources) else ():
            tensor[targets] = tensor[sources]
        self.show(rows, self.keys.shape[2])

    def show(self, rows: int, length: int) -> None:
        self.keys, self.values = (buffer[:rows, :, :length] for buffer in self.buffers)


def can_move_rows(cache: Any) -> bool:
    """Returns whether the cache's rows can be reordered. A model family's own class may hold more than its layers."""
    return type(cache) is DynamicCache


def is_recurrent(cache: Any) -> bool:
    """Returns whether the cache holds only recurrent states, and no keys of earlier tokens."""
    return can_move_rows(cache) and not any(isinstance(layer, DynamicLayer) for layer in cache.layers)


def spread_cache(cache: Any, rows: Tensor, more: int) -> None:
    """Makes row `rows[n]` the cache's row n, and reserves space for `more` tokens."""
    for number, layer in enumerate(cache.layers):
        if type(layer) is DynamicLayer and layer.get_seq_length() and layer.keys.ndim == 4:
            cache.layers[number] = _PreallocatedLayer(layer, rows, more)
        else:
            layer.reorder_cache(rows)


def is_plain(cache: Any) -> bool:
    """Returns whether `spread_cache` found every layer to hold all keys and values, and nothing else."""
    return can_move_rows(cache) and all(isinstance(layer, _PreallocatedLayer) for layer in cache.layers)


def buffers_of(cache: Any) -> list[list[Tensor]]:
    """Returns each layer's keys and values in a plain cache, including the rows and places that are not in use."""
    return [layer.buffers for layer in cache.layers]


def note_length(cache: Any, length: int) -> None:
    """Tells a plain cache that its buffers have been filled this far."""
    for layer in cache.layers:
        layer.show(len(layer.keys), length)


def join_caches(cache: Any, other: Any, length: int, more: int) -> None:
    """Adds the rows of `other` to a plain cache. All keep their last `length` places, and get space for `more`."""
    for number, layer in enumerate(cache.layers):
        theirs = other.layers[number]
        pairs = (layer.keys, theirs.keys), (layer.values, theirs.values)
        layer.keys, layer.values = (torch.cat([last_places(one, length, -2) for one in pair]) for pair in pairs)
        cache.layers[number] = _PreallocatedLayer(layer, torch.arange(len(layer.keys), device=layer.keys.device), more)


def last_places(tensor: Tensor, length: int, dimension: int) -> Tensor:
    """Cuts or pads the beginning of a dimension, which is counted from the end."""
    return functional.pad(tensor, (0, 0) * (-1 - dimension) + (length - tensor.shape[dimension], 0))


class Prefixes:
    """The keys and values of finished answers, for the prompts that continue them. The weights must not change."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], list[Tensor]] = {}

    def keep(self, ids: Sequence[int], cache: Any, row: int) -> None:
        """`ids` are the tokens that the row of a plain cache holds."""
        tensors = (tensor for layer in cache.layers for tensor in (layer.keys, layer.values))
        self._known[tuple(ids)] = [tensor[row, :, -len(ids) :].clone() for tensor in tensors]

    def take(self, prompts: Sequence[Sequence[int]]) -> Any:
        """Returns a left-padded cache that leaves equally many tokens of each prompt to compute, or None.

        Everything that was kept is forgotten.
        """
        known, self._known = self._known, {}
        lengths = sorted({*map(len, known)}, reverse=True)
        starts = ((tuple(ids[:length]) for length in lengths if length < len(ids)) for ids in prompts)
        found = [next(filter(known.__contains__, own), ()) for own in starts]
        new = max(len(ids) - len(start) for ids, start in zip(prompts, found, strict=True))
        if not (width := max(map(len, prompts)) - new):
            return None
        # A row with nothing to reuse is all padding, so any other row can lend it the shape.
        rows = [(known[start or max(found)], max(len(ids) - new, 0)) for ids, start in zip(prompts, found, strict=True)]
        cache = DynamicCache()
        for at in range(0, len(rows[0][0]), 2):
            own = ([last_places(row[place][:, :size], width, -2) for row, size in rows] for place in (at, at + 1))
            cache.update(*map(torch.stack, own), at // 2)
        return cache


def shrink_cache(cache: Any, rows: list[int], device: torch.device) -> None:
    """Keeps only these rows of the cache, in this order. Only the rows that move are copied."""
    moves = [(source, target) for target, source in enumerate(rows) if source != target]
    index, pairs = torch.tensor(rows).to(device), torch.tensor(moves, dtype=torch.long).view(-1, 2).to(device)
    for layer in cache.layers:
        if isinstance(layer, _PreallocatedLayer):
            layer.move(pairs[:, 0], pairs[:, 1], len(rows))
        else:
            layer.reorder_cache(index)


def cache_bytes_per_token(config: Any, itemsize: int) -> int:
    """As if every layer attended to the whole sequence."""
    return itemsize * sum(map(_cached_in_layer, layer_configs(config)))


def _cached_in_layer(layer: Any) -> int:
    if not (heads := getattr(layer, "num_attention_heads", 0)):
        return 0
    width = getattr(layer, "head_dim", None) or layer.hidden_size // heads
    both = layer.qk_head_dim + layer.v_head_dim if hasattr(layer, "qk_head_dim") else 2 * width
    return int((getattr(layer, "num_key_value_heads", None) or heads) * both)
