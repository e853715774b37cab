"""The base of the tasks whose rows are chats, prompts with responses, or texts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from trainer_core.data.examples.layouts import SFT_FIELDS
from trainer_core.data.examples.task import ExampleRows, next_labels, padded
from trainer_core.errors import Problem, UserError
from trainer_core.model.families import separates
from trainer_core.model.labels import NO_LABEL, Batch, count_labels
from trainer_core.plugins.datasets import Datasets
from trainer_core.plugins.task import BatchSize, Question


class ExampleTask(ExampleRows):
    """Examples, packed if the recipe says so. A batch has `input_ids` and `labels`, for `next_token_loss`."""

    fields = SFT_FIELDS

    def datasets(self) -> Datasets:

        if self.packs and not separates(self.config):
            raise UserError(Problem(f"{self._why_not_packed}; set it to false, or remove it", "data.pack"))
        for companion in self.companions().values():
            companion.check_rows(self.recipe, "data.pack" if self.packs else None)
        if self.recipe.data.pack == "auto" and not self.packs:
            self.length_of = lambda row: len(row[0].sides[0].ids)
        return super().datasets()

    def notices(self) -> Iterator[str]:
        yield from super().notices()
        if self.length_of is not None:
            yield f"{self._why_not_packed}, so each row is one example, and a step's rows are batched by length"

    @property
    def _why_not_packed(self) -> str:
        return f"{self.config.model_type}, with this attention, is not known to keep a row's examples apart"

    def collate(self, rows: Sequence[Any]) -> Batch:
        import torch

        from trainer_core.model.losses.next_token import with_places

        rows = [[example.sides[0] for example in row] for row in rows]
        ids = [[token for side in row for token in side.ids.tolist()] for row in rows]
        labels = [[label for side in row for label in next_labels(side)] for row in rows]
        lengths = list(map(len, ids))
        width = self.width_for(max(lengths))
        batch = {"input_ids": padded(ids, width), "labels": padded(labels, width, NO_LABEL)}
        if any(len(row) > 1 for row in rows):
            # Positions that restart keep the examples apart. The padding counts as one more.
            runs = ([*(len(side.ids) for side in row), width - n] for row, n in zip(rows, lengths, strict=True))
            batch["position_ids"] = torch.stack([torch.cat([torch.arange(size) for size in run]) for run in runs])
        return with_places(batch) | {"lengths": torch.tensor(lengths)}

    def measure(self, batch: Batch) -> BatchSize:
        labelled = count_labels(batch)
        return BatchSize(labelled, int(batch["lengths"].sum()), labelled)

    def questions(self, split: str, most: int) -> Sequence[Question]:
        from trainer_core.data.examples.answers import questions_of

        return questions_of(self, split, most)
