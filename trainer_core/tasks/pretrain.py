"""Pretraining: every token of a row predicts the next."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from indexed_data.corpus import check_exists
from indexed_data.errors import DataError
from trainer_core.api import Batch, BatchSize, Datasets, Output, Problem, Task, UserError
from trainer_core.recipe.values import expand_path

if TYPE_CHECKING:
    from torch import nn


class Pretrain(Task):
    loss_is_log_perplexity = True

    def check(self) -> Iterator[Problem]:
        yield from super().check()
        data = self.recipe.data
        for key, path in (("data.train", data.train), ("data.valid", data.valid)):
            try:
                if path is not None:
                    check_exists(expand_path(path))
            except DataError as error:
                yield Problem(str(error), key)
        for name in data.fields.keys() - {"text"}:
            yield Problem("pretraining reads one field; write {text: COLUMN}", f"data.fields.{name}")

    def datasets(self) -> Datasets:
        from trainer_core.tasks.pretrain_data import open_datasets

        return open_datasets(self.recipe, self.tokenizer, self._vocabulary)

    def collate(self, rows: Sequence[Any]) -> Batch:
        import numpy as np
        import torch

        ids = np.stack([row["input_ids"] for row in rows])
        if ids.max() >= self._vocabulary or ids.min() < 0:
            worst = ids.min() if ids.min() < 0 else ids.max()
            message = f"holds the id {worst}, and the model's vocabulary has {self._vocabulary}"
            raise UserError(Problem(f"{message}; index it again with the model's tokenizer", "data.train"))
        return {"input_ids": torch.from_numpy(ids[:, :-1].copy()), "labels": torch.from_numpy(ids[:, 1:].copy())}

    def measure(self, batch: Batch) -> BatchSize:
        count = batch["labels"].numel()
        return BatchSize(count, count, count)

    def loss(self, model: nn.Module, batch: Batch) -> Output:
        from trainer_core.tasks.next_token import next_token_loss

        return Output(next_token_loss(model, **batch))

    def show(self, row: Any) -> Mapping[str, Any]:
        ids = row["input_ids"].tolist()
        return {"input_ids": ids, "labels": [-100, *ids[1:]]}

    @property
    def _vocabulary(self) -> int:
        return int(self.config.get_text_config().vocab_size)
