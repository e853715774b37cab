"""Measures how far a quantised model's answers are from those of the trained model."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trainer_core.files import counted

ANSWER_ROWS = 8
_PLACES = 64


class Answers:
    """A model's next-token distributions at the first tokens that carry loss in each row."""

    def __init__(self, model: Any, rows: Sequence[Mapping[str, Any]], context: int | None, source: str) -> None:
        """`rows` are as `Task.show` gives them, and `source` says in words where they come from."""
        self._source, self._rows = source, []
        for row in rows:
            ids = list(row["input_ids"])[:context]
            labels = row.get("labels", ids)
            answer = [place for place in range(1, len(ids)) if labels[place] >= 0]
            # A row with no answer, such as a prompt for reinforcement learning, is compared on its own text.
            if places := (answer or list(range(1, len(ids))))[:_PLACES]:
                self._rows.append((torch.tensor(ids[: places[-1] + 1]), torch.tensor(places)))
        self._right = self._log_probabilities(model)

    def moved_in(self, model: Any) -> str | None:
        """Says how this model's answers differ, or returns None if they are not finite."""
        right, found = self._right, self._log_probabilities(model)
        if not found.isfinite().all():
            return None
        tokens = torch.cat([ids[places] for ids, places in self._rows])[:, None]
        changed = (right.argmax(-1) != found.argmax(-1)).float().mean()
        divergence = (right.exp() * (right - found)).sum(-1).mean()
        before, after = (-one.gather(1, tokens).mean() for one in (right, found))
        return (
            f"Quantising changed the likeliest next token at {changed:.1%} of {counted(len(tokens), 'position')} in "
            f"{self._source}. The mean KL divergence is {divergence:.3g}, and their loss went from {before:.4f} "
            f"to {after:.4f}"
        )

    @torch.no_grad()
    def _log_probabilities(self, model: Any) -> Tensor:
        logits = (
            model(input_ids=ids[None], use_cache=False, logits_to_keep=places - 1).logits[0]
            for ids, places in self._rows
        )
        return torch.cat([one.log_softmax(-1) for one in logits])
