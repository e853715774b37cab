"""The base of the tasks whose examples are single answers, each rated as desirable or not."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from indexed_data.readers.records import BadRow
from trainer_core.data.examples.columns import as_switch
from trainer_core.data.examples.fields import Fields
from trainer_core.data.examples.fitting import Fitted, Fitter
from trainer_core.data.examples.row_format import Example, Parsed, RowFormat
from trainer_core.data.examples.task import RowFormatTask, sequence_batch
from trainer_core.data.examples.tokens import Tokens
from trainer_core.model.labels import Batch
from trainer_core.plugins.datasets import Datasets
from trainer_core.plugins.task import Question

_MISMATCHED = "mismatched_"


class RatedFormat(RowFormat):
    """An example's target is 1 if it is desirable, and else 0. In a chat, the rating is of the last answer."""

    fields = ("prompt", "response", "instruction", "input", "output", "messages", "system", "tools", "label")
    uses_workers = True

    def read(self, row: Fields) -> Parsed:
        if (key := row.first_of("label", "kto_tag")) is None:
            raise row.lacks("a `label`, true or false, beside its answer", "{label: COLUMN}")
        rating = as_switch(row[key])
        if rating is None:
            rating = {"1": True, "0": False}.get(str(row[key]).strip().removesuffix(".0"))
        if rating is None:
            raise BadRow(f"`{key}` is {str(row[key])[:40]!r}. Give true or false, or 1 or 0.")
        row.setdefault("only_last", True)
        row.read.add("only_last")
        if isinstance(made := row.example(), str):
            raise row.lacks("`prompt` and `completion`, or `messages`", "{prompt: COLUMN, response: COLUMN}")
        return Parsed([made], float(rating))

    def encode(self, parsed: Parsed, fitter: Fitter, notes: set[str]) -> list[Fitted]:
        return fitter.single(parsed.texts[0], notes)

    def show(self, examples: Sequence[Example]) -> dict[str, Any]:
        desirable = [bool(example.target) for example in examples]
        return {
            "desirable": desirable,
            "caption": ", ".join("desirable" if one else "undesirable" for one in desirable),
        }


class RatedTask(RowFormatTask):
    """A row is a `group` of examples, which no layout parts. A batch has an example in each row of `input_ids` and
    `labels`, for `row_losses`, with `lengths`, `desirable`, and the number of its `group`."""

    Format = RatedFormat
    group: int = 1

    def ratings(self) -> tuple[int, int]:
        """How many of the training examples are desirable, and how many are not."""
        targets = np.concatenate([part.store.targets[part.examples] for part in self._splits["train"]])
        return int(targets.sum()), int((targets == 0).sum())

    def datasets(self) -> Datasets:
        datasets = super().datasets()
        line = "answers: {:,} desirable, {:,} undesirable, batched in groups of {}".format(*self.ratings(), self.group)
        return replace(datasets, summary=[*datasets.summary, line])

    def collate(self, rows: Sequence[Any]) -> Batch:
        import torch

        batch = super().collate(rows)
        answers = [[example.sequences[0] for example in row] for row in rows]
        others = [[self._mismatched(row[at], row[at - 1])] for row in answers for at in range(len(row))]
        return {
            **batch,
            **{_MISMATCHED + name: tensor for name, tensor in sequence_batch(others, self.width_for).items()},
            "desirable": batch["targets"].bool(),
            "group": torch.tensor([number for number, row in enumerate(rows) for _ in row]),
        }

    @staticmethod
    def mismatched(batch: Batch) -> Batch:
        """A batch in which each prompt has the answer before it in its group."""
        return {name.removeprefix(_MISMATCHED): one for name, one in batch.items() if name.startswith(_MISMATCHED)}

    def full_row(self) -> Any:
        return [Example((Tokens.after(1, [0] * self.recipe.data.seq_len),))] * self.group

    def questions(self, split: str, most: int) -> Sequence[Question]:
        """Of the desirable examples."""
        return self._last_answers(split, most)

    def _mismatched(self, asked: Tokens, answered: Tokens) -> Tokens:
        prompt, answer = asked.part(slice(asked.prompt_length)), answered.part(slice(answered.prompt_length, None))
        joined = Tokens(np.r_[prompt.ids, answer.ids], np.r_[prompt.in_answer, answer.in_answer])
        return joined.part(slice(self.recipe.data.seq_len))
