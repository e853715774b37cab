"""The batch that is being decoded: its ids, its mask and its key-value cache."""

import functools
import inspect
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor

from trainer_core.generate import caches
from trainer_core.generate.graphs import GraphedSteps
from trainer_core.model.families import separates
from trainer_core.model.images import images_of
from trainer_core.model.kernels.attention import without_cudnn_attention
from trainer_core.model.kernels.cpu_products import fast_decoding
from trainer_core.model.processor import Processor
from trainer_core.model.rotary import own_frequencies, rotaries_by_length, switching_lengths
from trainer_core.model.vision import grid_positions, has_grid_positions, image_features, token_types

# A model takes its cache back under the name by which it gave it, which depends on the family and on transformers.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class Sequences:
    """A left-padded batch that is being decoded. It keeps the cache out of the results, which engines' hooks search."""

    def __init__(
        self,
        prompts: Sequence[Sequence[int]],
        device: torch.device,
        prefixes: caches.Prefixes | None = None,
        cuda_graphs: bool = False,
        processor: Processor | None = None,
    ) -> None:
        width = max(map(len, prompts))
        self._ids = torch.tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in prompts]).to(device)
        self._mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]).to(device)
        self._cache: dict[str, Any] = {}
        self._processor, self._prompts = processor, list(prompts)
        self._shifts: Tensor | None = None
        """How far each row's positions are from its tokens' numbers, if an image takes fewer positions than tokens."""
        self._prefixes, self._earlier = prefixes, prefixes.take(prompts) if prefixes else None
        self._takes_positions, self._cuda_graphs = False, cuda_graphs
        self._graphed: GraphedSteps | None = None

    @property
    def is_plain(self) -> bool:
        """Whether a row's keys and values can be moved into another batch, with other padding."""
        return self._takes_positions and any(map(caches.is_plain, self._cache.values()))

    @property
    def encodes(self) -> bool:
        """Whether the next pass runs the vision tower."""
        return not self._cache and any(map(images_of, self._prompts))

    def next_logits(self, model: Any) -> Tensor:
        # That attribute is how transformers marks the models that can decode with a static cache.
        if self._cuda_graphs and self.is_plain and self._shifts is None and model._can_compile_fullgraph:
            return self._replayed(model)
        switches = switching_lengths(model) if self._cache else set()
        if switches and switches & set((self._mask.sum(1) - 1).tolist()):
            self._cache = {}  # a row has just outgrown its rotary frequencies, and so its cached keys
        new = slice(-1 if self._cache else 0, None)
        if self._earlier is not None:
            new = slice(self._earlier.get_seq_length(), None)
            self._cache, self._earlier = {cache_argument(model): self._earlier}, None
        self._takes_positions = separates(model.config) and not rotaries_by_length(model)
        # Mamba multiplies its input by the mask, which must then be as wide.
        mask = self._mask[:, new] if any(map(caches.is_recurrent, self._cache.values())) else self._mask
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, new]
        inputs = self._image_inputs(model, positions) if self.encodes else self._cache
        if self._shifts is not None and not self.encodes:
            positions = positions + self._shifts
        with own_frequencies(model, lambda: self._mask.sum(1, keepdim=True)):
            logits, self._cache = _forward(model, self._ids[:, new], mask, positions, inputs)
        return logits

    def _image_inputs(self, model: Any, positions: Tensor) -> dict[str, Any]:
        assert self._processor is not None
        made = self._processor.inputs([(ids, images_of(ids)) for ids in self._prompts])
        images = {name: tensor.to(self._ids.device) for name, tensor in made.items()}
        inputs = image_features(model, images)
        if not has_grid_positions(model):
            return inputs | token_types(model, self._ids)
        every_axis = grid_positions(model, images, self._ids, positions, self._mask)
        self._shifts = (every_axis[1] - positions)[:, -1:]
        return inputs | {"position_ids": every_axis}

    def _replayed(self, model: Any) -> Tensor:
        def step(ids: Tensor, mask: Tensor, static: Any) -> Tensor:
            return _forward(model, ids, mask, (mask.sum(1, keepdim=True) - 1).clamp(min=0), {name: static})[0]

        [(name, cache)] = self._cache.items()
        self._graphed = self._graphed or GraphedSteps(cache)
        logits = self._graphed.next_logits(step, self._ids[:, -1:], self._mask)
        caches.note_length(cache, self._mask.shape[1])
        return logits

    def append(self, tokens: Tensor) -> None:
        self._ids = torch.cat([self._ids, tokens[:, None]], 1)
        self._mask = torch.cat([self._mask, torch.ones_like(tokens[:, None])], 1)

    def spread(self, rows: Tensor, more: int) -> None:
        """Replaces the batch with copies of these rows, with space for up to `more` tokens."""
        self._take(rows)
        for cache in self._movable_caches():
            caches.spread_cache(cache, rows, more)

    def shrink(self, rows: list[int]) -> None:
        index = torch.tensor(rows).to(self._ids.device)
        self._take(index)
        for cache in self._movable_caches():
            caches.shrink_cache(cache, rows, index.device)

    def _take(self, rows: Tensor) -> None:
        self._ids, self._mask = self._ids[rows], self._mask[rows]
        self._shifts = None if self._shifts is None else self._shifts[rows]
        if self._processor:  # a cache that is dropped needs the images again
            self._prompts = [self._prompts[row] for row in rows.tolist()]

    def join(self, other: "Sequences", length: int, more: int) -> None:
        """Adds the rows of another plain batch. `length` is that of the longest row, and `more` as in `spread`."""
        if self._shifts is not None or other._shifts is not None:
            self._shifts = torch.cat(
                [one._ids[:, :1] * 0 if one._shifts is None else one._shifts for one in (self, other)]
            )
        self._prompts += other._prompts
        pairs = (self._ids, other._ids), (self._mask, other._mask)
        self._ids, self._mask = (torch.cat([caches.last_places(one, length, -1) for one in pair]) for pair in pairs)
        for name, cache in self._cache.items():
            caches.join_caches(cache, other._cache[name], length, more)
        self._graphed = None  # the buffers have moved

    def keep(self, row: int, ids: Sequence[int]) -> None:
        """Saves the keys and values of a row, which has these ids, for a later batch."""
        for cache in self._cache.values() if self.is_plain else ():
            assert self._prefixes is not None
            self._prefixes.keep(ids, cache, row)

    def _movable_caches(self) -> list[Any]:
        """Returns the caches whose rows can be moved, and drops any other, so that the next pass recomputes it."""
        self._cache = {name: cache for name, cache in self._cache.items() if caches.can_move_rows(cache)}
        return list(self._cache.values())


def _forward(
    model: Any, ids: Tensor, mask: Tensor, positions: Tensor, more: dict[str, Any]
) -> tuple[Tensor, dict[str, Any]]:
    """Returns the logits at the last position, and the cache under the name by which the model takes it."""
    offered, taken = {"position_ids": positions, "logits_to_keep": 1}, _arguments_of(type(model).forward)
    inputs = {name: value for name, value in offered.items() if name in taken}
    with without_cudnn_attention(), fast_decoding(ids.device):
        output = model(input_ids=ids, attention_mask=mask, use_cache=True, **inputs | more)
    return output.logits[:, -1].float(), next(({name: output[name]} for name in _CACHE_NAMES if name in output), {})


def cache_argument(model: Any) -> str:
    return next(filter(_arguments_of(type(model).forward).__contains__, _CACHE_NAMES))


@functools.cache
def _arguments_of(forward: Callable[..., Any]) -> Container[str]:
    return inspect.signature(forward).parameters
