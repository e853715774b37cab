"""Packs and pads token sequences into a batch's tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from trainer_core.data.examples.tokens import Tokens
from trainer_core.model.labels import NO_LABEL

if TYPE_CHECKING:
    import torch


def labels_of(side: Tokens) -> list[int]:
    """Returns each token that carries loss, and `NO_LABEL` for the others. Ids play no part, so any id may pad."""
    return [token if kept else NO_LABEL for token, kept in zip(side.ids.tolist(), side.in_answer.tolist(), strict=True)]


def padded(rows: Sequence[Sequence[int]], width: int, filling: int = 0) -> torch.Tensor:
    """Pads the rows on the right, where a causal model never looks."""
    import torch

    return torch.tensor([[*row, *[filling] * (width - len(row))] for row in rows])


def sequence_batch(rows: Sequence[Sequence[Tokens]], width_for: Callable[[int], int]) -> dict[str, torch.Tensor]:
    """Packs each row's sequences into `input_ids`, with `lengths`, and with each position's next token in `labels`."""
    import torch

    from trainer_core.model.losses.next_token import with_places

    ids = [[token for side in row for token in side.ids.tolist()] for row in rows]
    labels = [[label for side in row for label in (*labels_of(side)[1:], NO_LABEL)] for row in rows]
    lengths = list(map(len, ids))
    width = width_for(max(lengths))
    batch = {"input_ids": padded(ids, width), "labels": padded(labels, width, NO_LABEL)}
    if any(len(row) > 1 for row in rows):
        # Positions that restart keep the examples apart. The padding counts as one more.
        runs = ([*(len(side.ids) for side in row), width - n] for row, n in zip(rows, lengths, strict=True))
        batch["position_ids"] = torch.stack([torch.cat([torch.arange(size) for size in run]) for run in runs])
    return with_places(batch) | {"lengths": torch.tensor(lengths)}
