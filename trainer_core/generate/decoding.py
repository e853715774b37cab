"""The decoding loop. Each prompt is computed once for all its answers, and an answer that ends leaves the batch."""

import random
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trainer_core.generate.caches import Prefixes
from trainer_core.generate.seq2seq import EncodedSequences
from trainer_core.generate.sequences import Sequences
from trainer_core.model.processor import Processor
from trainer_core.model.vocabulary import Vocabulary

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
    at_once: int | None = None
    """The most answers in the batch, though never less than one request's. Later requests take the places that get
    free. By default, all start together."""
    prefixes: Prefixes | None = None
    """Where the answers' keys and values are kept for the next call, and those of the previous call are found."""
    cuda_graphs: bool = False
    """Whether to capture the steps where the cache allows it. They must not involve other ranks."""
    processor: Processor | None = None
    """It must be set if a prompt has images."""
    decoder_start: int | None = None
    """The token that an encoder-decoder's decoder reads first. It is None for a decoder-only model."""

    def batch_of(self, prompts: Sequence[Sequence[int]], device: torch.device) -> Any:
        if self.decoder_start is not None:
            return EncodedSequences(prompts, device, self.decoder_start)
        return Sequences(prompts, device, self.prefixes, self.cuda_graphs, self.processor)

    def room_after(self, prompt: Sequence[int]) -> int:
        return min(self.max_new_tokens, self.max_length - len(prompt)) if self.max_length else self.max_new_tokens


@dataclass
class Completion:
    """An answer that is being generated, with random numbers of its own."""

    prompt: Sequence[int]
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
    forward: Forward,
    device: torch.device,
    requests: Sequence[Request],
    decoding: Decoding,
    encoding: Forward | None = None,
) -> Iterator[list[list[Completion]]]:
    """After each token, yields every request's answers so far. The model must be in evaluation mode.

    `encoding` takes the place of `forward` for the passes that also run an encoder or a vision tower.
    """

    def next_logits(batch: Any) -> Tensor:
        return (encoding if encoding and batch.encodes else forward)(batch.next_logits)

    groups = [[Completion(ids, random.Random(one), decoding.room_after(ids)) for one in own] for ids, own in requests]
    waiting, places = deque(groups), decoding.at_once or sum(map(len, groups))
    while waiting:
        batch, active, logits = _started(
            next_logits, device, _admitted(waiting, places) or [waiting.popleft()], decoding
        )
        while True:
            tokens = _write_next(logits, active, decoding)
            yield groups
            goes_on = [not (one.stopped or decoding.is_complete(one.ids) or len(one.ids) >= one.room) for one in active]
            for row, one in enumerate(active) if decoding.prefixes else ():
                if one.stopped:
                    batch.keep(row, [*one.prompt, *one.ids[:-1]])
            if not (kept := _compacted(goes_on)):
                break
            batch.append(tokens)
            if len(kept) < len(active):
                batch.shrink(kept)
                active = [active[row] for row in kept]
            logits, free = next_logits(batch), places - len(active)
            # Joining copies the cache, so it waits for a good many free places.
            if batch.is_plain and 4 * free >= places and (admitted := _admitted(waiting, free)):
                other, more, first = _started(next_logits, device, admitted, decoding)
                active, logits = active + more, torch.cat([logits, first])
                length = max(len(one.prompt) + len(one.ids) for one in active)
                batch.join(other, length, max(one.room - len(one.ids) for one in active) - 1)


def _admitted(waiting: deque[list[Completion]], free: int) -> list[list[Completion]]:
    admitted = []
    while waiting and (free := free - len(waiting[0])) >= 0:
        admitted.append(waiting.popleft())
    return admitted


def _started(
    next_logits: Callable[[Any], Tensor],
    device: torch.device,
    groups: Sequence[Sequence[Completion]],
    decoding: Decoding,
) -> tuple[Any, list[Completion], Tensor]:
    """Computes each group's prompt. Returns a batch with a row for each answer, the answers, and their logits."""
    answers = [answer for group in groups for answer in group]
    batch = decoding.batch_of([group[0].prompt for group in groups], device)
    owners = torch.tensor([number for number, group in enumerate(groups) for _ in group]).to(device)
    logits = next_logits(batch).index_select(0, owners)
    batch.spread(owners, max(answer.room for answer in answers) - 1)
    return batch, answers, logits


def _write_next(logits: Tensor, answers: Sequence[Completion], decoding: Decoding) -> Tensor:
    """Adds a token to each answer, and returns them."""
    tokens, entropies = _next_tokens(logits, answers, decoding)
    for answer, (token, entropy) in zip(answers, torch.stack([tokens, entropies], 1).tolist(), strict=True):
        answer.ids.append(int(token))
        answer.stopped = int(token) in decoding.stops
        answer.entropy += entropy
    return tokens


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
