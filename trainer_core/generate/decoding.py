"""Continues a batch of prompts a token at a time, with the model's own cache.

Sharded ranks gather weights together, so each makes as many forward passes as the one with the longest answer.
"""

import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainer_core.generate.caches import shrink_cache, spread_cache
from trainer_core.model.rotary import own_frequencies, switching_lengths
from trainer_core.model.vocabulary import Vocabulary

# A model takes its cache back under the name by which it gave it, which depends on the family and on transformers.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


def greedy(logits: Tensor) -> Tensor:
    return logits.argmax(-1)


def sampling(temperature: float, generator: torch.Generator) -> Callable[[Tensor], Tensor]:
    """The generator is on the model's device. Ranks that compute on the same rows must seed theirs alike."""

    def choose(logits: Tensor) -> Tensor:
        below_best = logits - logits.amax(-1, keepdim=True)  # so that a low temperature does not overflow
        return torch.multinomial((below_best / temperature).softmax(-1), 1, generator=generator)[:, 0]

    return choose


def positions_of(model: Any) -> int | None:
    """The most tokens in a prompt and its answer."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return positions if isinstance(positions, int) and positions > 0 else None


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """For a model in evaluation mode."""

    run: Callable[[Callable[[Any], Tensor]], Tensor]
    """Calls a function with the model, as `Engine.evaluate` does."""
    device: torch.device
    stops: Collection[int]
    max_new_tokens: int
    choose: Callable[[Tensor], Tensor] = greedy
    """From each row's fp32 logits to its next token."""
    on_any_rank: Callable[[bool], bool] = bool
    """Whether some rank is still writing, given whether this one is."""
    vocabulary: Vocabulary | None = None
    """No id outside it is chosen."""

    def answers(self, prompts: Sequence[Sequence[int]]) -> list[list[int]]:
        """Each with its stop token, if it came to one. A rank with no prompts must call this too."""
        written: list[list[int]] = [[] for _ in prompts]
        for tokens in self.steps(prompts):
            for row, token in tokens.items():
                written[row].append(token)
        return written

    def steps(self, prompts: Sequence[Sequence[int]]) -> Iterator[dict[int, int]]:
        """The next token of each row that has not stopped."""
        batch, going = Sequences(prompts or [[0]], self.device), list(range(len(prompts)))
        for _ in range(self.max_new_tokens):
            if not self.on_any_rank(bool(going)):
                return
            with torch.no_grad():
                chosen = self._chosen(self.run(batch.next_logits))
            batch.append(chosen)
            tokens = chosen.tolist()
            yield {row: tokens[row] for row in going}
            going = [row for row in going if tokens[row] not in self.stops]

    def _chosen(self, logits: Tensor) -> Tensor:
        ids = self.vocabulary.ids_below(logits.shape[1], self.device) if self.vocabulary else None
        return self.choose(logits) if ids is None else ids[self.choose(logits.index_select(1, ids))]


class Sequences:
    """Padded on the left. The cache stays here, out of the results that an engine's hooks look through."""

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
        inputs |= {"input_ids": self._ids[:, new], "attention_mask": self._mask, "use_cache": True}
        with own_frequencies(model, lambda: self._mask.sum(1, keepdim=True)):
            output = model(**inputs, **self._cache)
        self._cache = next(({name: output[name]} for name in _CACHE_NAMES if name in output), {})
        logits: Tensor = output.logits[:, -1].float()
        return logits

    def append(self, tokens: Tensor) -> None:
        self._ids = torch.cat([self._ids, tokens[:, None]], 1)
        self._mask = torch.cat([self._mask, torch.ones_like(tokens[:, None])], 1)

    def spread(self, rows: Tensor, more: int) -> None:
        """Go on with copies of these rows, for up to `more` tokens."""
        self._ids, self._mask = self._ids[rows], self._mask[rows]
        for cache in self._cache.values():
            spread_cache(cache, rows, more)

    def shrink(self, rows: list[int]) -> None:
        index = torch.tensor(rows).to(self._ids.device)
        self._ids, self._mask = self._ids[index], self._mask[index]
        for cache in self._cache.values():
            shrink_cache(cache, rows, index.device)
