"""What reward and DPO training share: batches of pairs, and the loss of preferring one side."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from trainer_core.api import Batch, BatchSize, Output
from trainer_core.interfaces.task import NO_LABEL
from trainer_core.tasks.examples.layouts import PAIR_FIELDS
from trainer_core.tasks.examples.task import ExampleTask, next_labels, padded

if TYPE_CHECKING:
    import torch

    from trainer_core.tasks.examples.encoder import Example, Kind


class PairTask(ExampleTask):
    fields = PAIR_FIELDS

    @property
    def kind(self) -> Kind:
        return "pair"

    def collate(self, rows: Sequence[Any]) -> Batch:
        return pair_batch([pair for (pair,) in rows], self.kind, self.width_for)

    def measure(self, batch: Batch) -> BatchSize:
        pairs, tokens = len(batch["p_chosen"]), int(batch["lengths"].sum())
        if "prompt_ids" in batch:
            return BatchSize(pairs, tokens + int(batch["prompt_lengths"].sum()), tokens)
        return BatchSize(pairs, tokens, len(batch["labelled"]))


def pair_batch(pairs: Sequence[Example], kind: Kind, width_for: Callable[[int], int] = int) -> Batch:
    """Every chosen side, then every rejected one."""
    import torch

    from trainer_core.tasks.next_token import with_places

    def filled(rows: Sequence[Sequence[int]], filling: int = 0) -> torch.Tensor:
        return padded(rows, width_for(max(map(len, rows))), filling)

    sides = [pair.sides[index] for index in (0, 1) for pair in pairs]
    batch = {"p_chosen": torch.tensor([pair.p_chosen for pair in pairs])}
    if kind == "pair":
        ids = [side.ids.tolist() for side in sides]
        batch |= with_places({"labels": filled([next_labels(side) for side in sides], NO_LABEL)})
    else:
        ids = [side.ids[side.prompt_length :].tolist() for side in sides]
        prompts = [side.ids[: side.prompt_length].tolist() for side in sides[: len(pairs)]]
        batch |= {"prompt_ids": filled(prompts), "prompt_lengths": torch.tensor(list(map(len, prompts)))}
    return batch | {"input_ids": filled(ids), "lengths": torch.tensor(list(map(len, ids)))}


def preference_loss(scores: torch.Tensor, p_chosen: torch.Tensor) -> Output:
    """Bradley and Terry's. A tie, in the scores or in the label, counts as half right."""
    from torch.nn import functional

    chosen, rejected = scores.float().chunk(2)
    margin = chosen - rejected
    loss = -(p_chosen * functional.logsigmoid(margin) + (1 - p_chosen) * functional.logsigmoid(-margin))
    ahead = margin.detach() * (p_chosen - 0.5).sign()
    metrics = {
        "accuracy": (ahead.sign() + 1) / 2,
        "margin": ahead,
        "chosen_reward": chosen,
        "rejected_reward": rejected,
    }
    return Output(loss.sum(), {name: values.detach().sum() for name, values in metrics.items()})
