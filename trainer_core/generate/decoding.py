"""The decoding loop. Each prompt is computed once for all its answers, and an answer that ends leaves the batch."""

import inspect
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trainer_core.generate.caches import can_move_rows, is_recurrent, shrink_cache, spread_cache
from trainer_core.model.kernels.attention import without_cudnn_attention
from trainer_core.model.kernels.cpu_products import fast_decoding
from trainer_core.model.rotary import own_frequencies, switching_lengths
from trainer_core.model.vocabulary import Vocabulary

# A model takes its cache back under the name by which it gave it, which depends on the family and on transformers.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")

Forward = Callable[[Callable[[Any], Tensor]], Tensor]
"""Calls a function with the model, as `Engine.evaluate` does."""
Request = tuple[Sequence[int], Sequence[int | None]]
"""A prompt's ids, and a seed for each of its answers. With a seed of None, a sampled answer is not reproducible."""


@dataclass(frozen=True, kw_only=True)
class Decoding:
    max_new_tokens: int
    stops: Collection[int]
    max_length: int | None = None
    """The most tokens in a prompt and its answer together."""
    temperature: float = 0.0
    """At 0, the likeliest token is taken."""
    vocabulary: Vocabulary | None = None
    """If this is set, only the ids in it can be generated."""
    is_complete: Callable[[Sequence[int]], bool] = lambda _: False
    """Given an answer's ids so far, whether to end it without a stop token."""

    def room_after(self, prompt: Sequence[int]) -> int:
        return min(self.max_new_tokens, self.max_length - len(prompt)) if self.max_length else self.max_new_tokens


@dataclass
class Completion:
    """An answer that is being generated, with random numbers of its own."""

    rng: random.Random
    room: int
    ids: list[int] = field(default_factory=list)
    stopped: bool = False
    entropy: float = 0.0


def positions_of(model: Any) -> int | None:
    """Returns the most tokens that a prompt and its answer may have together, or None if the model sets no limit."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return positions if isinstance(positions, int) and positions > 0 else None


@torch.no_grad()
def decode(
    forward: Forward, device: torch.device, requests: Sequence[Request], decoding: Decoding
) -> Iterator[list[list[Completion]]]:
    """After each token, yields every request's answers so far. The model must be in evaluation mode."""
    groups = [[Completion(random.Random(seed), decoding.room_after(ids)) for seed in seeds] for ids, seeds in requests]
    active = [answer for group in groups for answer in group]
    batch = Sequences([ids for ids, _ in requests], device)
    owners = torch.tensor([number for number, group in enumerate(groups) for _ in group]).to(device)
    logits = forward(batch.next_logits).index_select(0, owners)
    batch.spread(owners, max(answer.room for answer in active) - 1)
    while True:
        tokens, entropies = _next_tokens(logits, active, decoding)
        for answer, (token, entropy) in zip(active, torch.stack([tokens, entropies], 1).tolist(), strict=True):
            answer.ids.append(int(token))
            answer.stopped = int(token) in decoding.stops
            answer.entropy += entropy
        yield groups
        has_ended = (one.stopped or decoding.is_complete(one.ids) or len(one.ids) >= one.room for one in active)
        if not (kept := _compacted([not ended for ended in has_ended])):
            return
        batch.append(tokens)
        if len(kept) < len(active):
            batch.shrink(kept)
            active = [active[row] for row in kept]
        logits = forward(batch.next_logits)


def _next_tokens(logits: Tensor, answers: Sequence[Completion], decoding: Decoding) -> tuple[Tensor, Tensor]:
    """Returns each row's next token, and the entropy of the distribution that it came from."""
    ids = decoding.vocabulary.ids_below(logits.shape[1], logits.device) if decoding.vocabulary else None
    if ids is not None:
        logits = logits.index_select(1, ids)
    if decoding.temperature:
        chances = torch.tensor([answer.rng.random() for answer in answers], dtype=torch.float64)
        chosen, entropies = drawn(logits, chances.to(logits.device), decoding.temperature)
    else:
        chosen, entropies = logits.argmax(-1), logits.new_zeros(len(logits), dtype=torch.float64)
    return chosen if ids is None else ids[chosen], entropies


def drawn(logits: Tensor, chances: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Returns each row's token at the point `chances` of its cumulative distribution, and the row's entropy."""
    below_best = (logits - logits.amax(-1, keepdim=True)).div_(temperature).clamp_(min=-1e4)
    odds = below_best.exp()
    cumulative = odds.cumsum(-1, dtype=torch.float64)
    totals = cumulative[:, -1]
    tokens = torch.searchsorted(cumulative, (chances * totals)[:, None], right=True)[:, 0]
    entropies = totals.log() - odds.mul_(below_best).sum(-1) / totals
    return tokens.clamp(max=logits.shape[1] - 1), entropies  # logits that are not finite lead past the last token


def _compacted(is_kept: Sequence[bool]) -> list[int]:
    """Returns the rows to keep. The last ones fill the gaps, so that the others stay where they are."""
    count = sum(is_kept)
    last = (row for row in range(count, len(is_kept)) if is_kept[row])
    return [row if is_kept[row] else next(last) for row in range(count)]


class Sequences:
    """A left-padded batch that is being decoded. It keeps the cache out of the results, which engines' hooks search."""

    def __init__(self, prompts: Sequence[Sequence[int]], device: torch.device) -> None:
        width = max(map(len, prompts))
        self._ids = torch.tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in prompts]).to(device)
        self._mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]).to(device)
        self._cache: dict[str, Any] = {}

    def next_logits(self, model: Any) -> Tensor:
        switches = switching_lengths(model) if self._cache else set()
        if switches and switches & set((self._mask.sum(1) - 1).tolist()):
            self._cache = {}  # a row has just outgrown its rotary frequencies, and so its cached keys
        new = slice(-1 if self._cache else 0, None)
        offered = {"position_ids": (self._mask.cumsum(1) - 1).clamp(min=0)[:, new], "logits_to_keep": 1}
        taken = inspect.signature(type(model).forward).parameters
        inputs = {name: value for name, value in offered.items() if name in taken}
        # Mamba multiplies its input by the mask, which must then be as wide.
        mask = self._mask[:, new] if any(map(is_recurrent, self._cache.values())) else self._mask
        inputs |= {"input_ids": self._ids[:, new], "attention_mask": mask, "use_cache": True}
        frequencies = own_frequencies(model, lambda: self._mask.sum(1, keepdim=True))
        with frequencies, without_cudnn_attention(), fast_decoding(self._ids.device):
            output = model(**inputs, **self._cache)
        self._cache = next(({name: output[name]} for name in _CACHE_NAMES if name in output), {})
        logits: Tensor = output.logits[:, -1].float()
        return logits

    def append(self, tokens: Tensor) -> None:
        self._ids = torch.cat([self._ids, tokens[:, None]], 1)
        self._mask = torch.cat([self._mask, torch.ones_like(tokens[:, None])], 1)

    def spread(self, rows: Tensor, more: int) -> None:
        """Replaces the batch with copies of these rows, with space for up to `more` tokens."""
        self._ids, self._mask = self._ids[rows], self._mask[rows]
        for cache in self._movable_caches():
            spread_cache(cache, rows, more)

    def shrink(self, rows: list[int]) -> None:
        index = torch.tensor(rows).to(self._ids.device)
        self._ids, self._mask = self._ids[index], self._mask[index]
        for cache in self._movable_caches():
            shrink_cache(cache, rows, index.device)

    def _movable_caches(self) -> list[Any]:
        """Returns the caches whose rows can be moved, and drops any other, so that the next pass recomputes it."""
        self._cache = {name: cache for name, cache in self._cache.items() if can_move_rows(cache)}
        return list(self._cache.values())
