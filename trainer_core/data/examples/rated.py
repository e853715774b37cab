"""The base class for tasks whose examples are single answers, each rated as desirable or undesirable."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from indexed_data.readers.records import BadRow
from trainer_core.data.examples.columns import as_switch
from trainer_core.data.examples.fields import Fields
from trainer_core.data.examples.fitting import Fitted, Fitter
from trainer_core.data.examples.packing import sequence_batch
from trainer_core.data.examples.row_format import Example, Parsed, RowFormat
from trainer_core.data.examples.task import RowFormatTask
from trainer_core.data.examples.tokens import Tokens
from trainer_core.model.labels import Batch
from trainer_core.plugins.datasets import Datasets
from trainer_core.plugins.task import Question

_MISMATCHED = "mismatched_"


class RatedFormat(RowFormat):
    """Rated answers. An example's `target` is 1 if it is desirable, and else 0. A chat's last answer is rated."""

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
    """The base class for tasks that train on single answers that are rated as desirable or undesirable, as in KTO.

    A row is a group of `group` examples, which always stay in one micro-batch. A batch has one example in each row of
    `input_ids` and `labels`, for `row_losses`. It also has each example's `lengths`, `desirable` and `group` number.
    """

    Format = RatedFormat
    group: int = 1
    """The number of examples in a row. `train.global_batch` and `train.micro_batch` count these groups."""

    def ratings(self) -> tuple[int, int]:
        """Returns how many training examples are desirable, and how many are undesirable."""
        targets = np.concatenate([part.store.targets[part.examples] for part in self._splits["train"]])
        return int(targets.sum()), int((targets == 0).sum())

    def datasets(self) -> Datasets:
        """Opens the data, and adds the count of each rating to the run's summary."""
        datasets = super().datasets()
        line = "answers: {:,} desirable, {:,} undesirable, batched in groups of {}".format(*self.ratings(), self.group)
        return replace(datasets, summary=[*datasets.summary, line])

    def collate(self, rows: Sequence[Any]) -> Batch:
        """Builds a batch from groups of examples. It includes the tensors that `mismatched` returns."""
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
        """Returns a batch in which each prompt is followed by the previous answer in its group, instead of its own."""
        return {name.removeprefix(_MISMATCHED): one for name, one in batch.items() if name.startswith(_MISMATCHED)}

    def full_row(self) -> Any:
        """Returns a dummy group of full-length examples, for `trainer plan`."""
        return [Example((Tokens.after(1, [0] * self.recipe.data.seq_len),))] * self.group

    def questions(self, split: str, most: int) -> Sequence[Question]:
        """Returns the prompts and answers of the desirable held-out examples, for `eval.generate`."""
        return self._last_answers(split, most)

    def _mismatched(self, asked: Tokens, answered: Tokens) -> Tokens:
        prompt, answer = asked.part(slice(asked.prompt_length)), answered.part(slice(answered.prompt_length, None))
        joined = Tokens(np.r_[prompt.ids, answer.ids], np.r_[prompt.in_answer, answer.in_answer])
        return joined.part(slice(self.recipe.data.seq_len))
