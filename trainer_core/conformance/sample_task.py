"""The kit's task, as a plugin: made-up rows that carry very different numbers of labels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from trainer_core.api import Batch, BatchSize, Datasets, Options, Output, Task, hookimpl

VOCABULARY, LENGTH, VALID_ROWS = 67, 12, range(10_000, 10_005)


def make_batch(numbers: Sequence[int]) -> dict[str, torch.Tensor]:
    """Each row counts upward with a fixed stride, which is a pattern that a model can learn."""
    rows = torch.tensor(list(numbers))[:, None]
    ids = (rows * 7 + torch.arange(LENGTH + 1) * (1 + rows % 3)) % VOCABULARY
    labels = ids[:, 1:].masked_fill(torch.arange(LENGTH) < rows * 5 % LENGTH, -100)
    return {"input_ids": ids[:, :-1].contiguous(), "labels": labels, "rows": rows}


class SampleTask(Task):
    class SampleOptions(Options):
        overflow_rows: list[int] = []
        """The rows that simulate an overflow: their loss is finite, but their gradient is not."""

    Options = SampleOptions

    def datasets(self) -> Datasets:
        return Datasets(
            train=lambda count, seed: range(count),
            rows_in=lambda epochs: int(epochs * 100),
            fingerprint="conformance-sample",
            valid=VALID_ROWS,
        )

    def collate(self, rows: Sequence[Any]) -> Batch:
        return make_batch(rows)

    def measure(self, batch: Batch) -> BatchSize:
        labels = int((batch["labels"] != -100).sum())
        return BatchSize(labels, batch["labels"].numel(), labels)

    def loss(self, model: nn.Module, batch: Batch) -> Output:
        logits = model(input_ids=batch["input_ids"], use_cache=False).logits.float()
        if set(batch["rows"].flatten().tolist()) & set(self.options.overflow_rows):
            logits.register_hook(lambda gradient: gradient * torch.inf)
        return Output(functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), reduction="sum"))


@hookimpl
def trainer_register_tasks() -> dict[str, type[Task]]:
    return {"conformance-sample": SampleTask}
