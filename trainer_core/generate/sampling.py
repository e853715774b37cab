"""Draws groups of answers to a batch of prompts. Each prompt is computed once, and an answer that ends is dropped."""

import random
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trainer_core.generate.decoding import Sequences
from trainer_core.model.vocabulary import Vocabulary


@dataclass
class Drawing:
    """One answer, which has random numbers of its own."""

    source: random.Random
    ids: list[int] = field(default_factory=list)
    entropy: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Sampler:
    """For a model in evaluation mode."""

    run: Callable[[Callable[[Any], Tensor]], Tensor]
    """Calls a function with the model."""
    device: torch.device
    stops: Collection[int]
    max_new_tokens: int
    temperature: float
    vocabulary: Vocabulary | None = None
    """No id outside it is drawn."""

    def groups(self, prompts: Sequence[tuple[Sequence[int], Sequence[int]]]) -> list[list[Drawing]]:
        """Each prompt is given as its ids and its answers' seeds."""
        groups = [[Drawing(random.Random(seed)) for seed in seeds] for _, seeds in prompts]
        going = [answer for group in groups for answer in group]
        batch = Sequences([ids for ids, _ in prompts], self.device)
        owners = torch.tensor([number for number, group in enumerate(groups) for _ in group]).to(self.device)
        logits = self.run(batch.next_logits).index_select(0, owners)
        batch.spread(owners, self.max_new_tokens - 1)
        for count in range(1, self.max_new_tokens + 1):
            chances = torch.tensor([answer.source.random() for answer in going], dtype=torch.float64)
            tokens, entropies = self._drawn(logits, chances.to(self.device))
            for answer, (token, entropy) in zip(going, torch.stack([tokens, entropies], 1).tolist(), strict=True):
                answer.ids.append(int(token))
                answer.entropy += entropy
            kept = _closed_up([answer.ids[-1] not in self.stops for answer in going])
            if not kept or count == self.max_new_tokens:
                break
            batch.append(tokens)
            if len(kept) < len(going):
                batch.shrink(kept)
                going = [going[row] for row in kept]
            logits = self.run(batch.next_logits)
        return groups

    def _drawn(self, logits: Tensor, chances: Tensor) -> tuple[Tensor, Tensor]:
        ids = self.vocabulary.ids_below(logits.shape[1], self.device) if self.vocabulary else None
        if ids is None:
            return drawn(logits, chances, self.temperature)
        places, entropies = drawn(logits.index_select(1, ids), chances, self.temperature)
        return ids[places], entropies


def drawn(logits: Tensor, chances: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """For each row, the token at that point of the cumulative distribution, and the distribution's entropy."""
    below_best = (logits - logits.amax(-1, keepdim=True)).div_(temperature).clamp_(min=-1e4)
    odds = below_best.exp()
    cumulative = odds.cumsum(-1, dtype=torch.float64)
    totals = cumulative[:, -1]
    tokens = torch.searchsorted(cumulative, (chances * totals)[:, None], right=True)[:, 0]
    entropies = totals.log() - odds.mul_(below_best).sum(-1) / totals
    return tokens.clamp(max=logits.shape[1] - 1), entropies  # logits that are not finite lead past the last token


def _closed_up(is_kept: Sequence[bool]) -> list[int]:
    """The rows to keep. The last ones fill the gaps, so that the others stay where they are."""
    count = sum(is_kept)
    last = (row for row in range(count, len(is_kept)) if is_kept[row])
    return [row if is_kept[row] else next(last) for row in range(count)]
