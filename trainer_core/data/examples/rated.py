"""The base of the tasks whose examples are single answers, each rated as desirable or not."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from indexed_data.digests import digest_of
from trainer_core.data.examples.layouts import RATED_FIELDS
from trainer_core.data.examples.task import ExampleRows, next_labels, padded
from trainer_core.model.labels import NO_LABEL, Batch, count_labels
from trainer_core.plugins.datasets import Datasets, Rows, RowsBy, Stretch
from trainer_core.plugins.task import BatchSize, Question

if TYPE_CHECKING:
    from trainer_core.data.examples.encoder import Kind
    from trainer_core.data.examples.tokens import Marked

_MISMATCHED = "mismatched_"


class RatedTask(ExampleRows):
    """A row is a `group` of examples, which no layout parts. A batch has an example in each row of `input_ids` and
    `labels`, for `row_losses`, with `lengths`, `desirable`, and the number of its `group`."""

    fields = RATED_FIELDS
    group = 1

    @property
    def kind(self) -> Kind:
        return "rated"

    def ratings(self) -> tuple[int, int]:
        """How many of the training examples are desirable, and how many are not."""
        parts = self._splits["train"]
        desirable = sum(part.store.chosen_in(part.examples) for part in parts)
        return desirable, sum(len(part.examples) for part in parts) - desirable

    def datasets(self) -> Datasets:
        from trainer_core.data.examples.splits import as_datasets

        train = self.recipe.train.model_copy(update={"global_batch": self.recipe.train.global_batch * self.group})
        recipe = self.recipe.model_copy(update={"train": train})
        singles = as_datasets(recipe, self._division, self.earlier.arrays, packed=False, in_pairs=True)
        line = "{:,} desirable and {:,} undesirable answers, in rows of {}".format(*self.ratings(), self.group)
        return _in_groups(singles, self.group, line)

    def collate(self, rows: Sequence[Any]) -> Batch:
        import torch

        examples = [example for row in rows for example in row]
        others = [_mismatched(row[at].sides[0], row[at - 1].sides[0]) for row in rows for at in range(len(row))]
        return {
            **self._batch_of([example.sides[0] for example in examples]),
            **{_MISMATCHED + name: tensor for name, tensor in self._batch_of(others).items()},
            "desirable": torch.tensor([bool(example.p_chosen) for example in examples]),
            "group": torch.tensor([number for number, row in enumerate(rows) for _ in row]),
        }

    @staticmethod
    def mismatched(batch: Batch) -> Batch:
        """A batch in which each prompt has the answer before it in its group."""
        return {name.removeprefix(_MISMATCHED): one for name, one in batch.items() if name.startswith(_MISMATCHED)}

    def measure(self, batch: Batch) -> BatchSize:
        return BatchSize(len(batch["desirable"]), int(batch["lengths"].sum()), count_labels(batch))

    def show(self, row: Any) -> Mapping[str, Any]:
        shown = {name: values for name, values in super().show(row).items() if name != "p_chosen"}
        return shown | {"desirable": [bool(example.p_chosen) for example in row]}

    def questions(self, split: str, most: int) -> Sequence[Question]:
        """Of the desirable examples."""
        from trainer_core.data.examples.answers import questions_of

        return questions_of(self, split, most)

    def _batch_of(self, sides: Sequence[Marked]) -> Batch:
        import torch

        from trainer_core.model.losses.next_token import with_places

        sides = [side.part(slice(self.recipe.data.seq_len)) for side in sides]
        width = self.width_for(max(lengths := [len(side.ids) for side in sides]))
        ids, labels = [side.ids.tolist() for side in sides], list(map(next_labels, sides))
        batch = {"input_ids": padded(ids, width), "labels": padded(labels, width, NO_LABEL)}
        return with_places(batch) | {"lengths": torch.tensor(lengths)}


def _mismatched(asked: Marked, answered: Marked) -> Marked:
    import numpy as np

    prompt, answer = asked.part(slice(asked.prompt_length)), answered.part(slice(answered.prompt_length, None))
    return asked._replace(ids=np.r_[prompt.ids, answer.ids], in_answer=np.r_[prompt.in_answer, answer.in_answer])


def _in_groups(singles: Datasets, group: int, line: str) -> Datasets:
    """Row k is the examples from k * group on."""

    def in_examples(stretches: Sequence[Stretch]) -> list[Stretch]:
        sized = ((one, one.makeup.get("group", 1)) for one in stretches)
        return [replace(one, count=one.count * size, rows=one.rows * size) for one, size in sized]

    def train(count: int, seed: int, cursor: Sequence[Stretch] = ()) -> Rows:
        rows = singles.train(count * group, seed, in_examples(cursor))
        return RowsBy(count, lambda number: [rows[number * group + place][0] for place in range(group)])

    def held_out(rows: Rows) -> Rows:
        """Neighbours in a file often share their prompt, so a group's examples are taken far apart."""
        count = max(1, len(rows) // group)
        return RowsBy(count, lambda number: [rows[place][0] for place in range(number, len(rows), count)])

    def rows_unseen_again(stretches: Sequence[Stretch], seed: int) -> float | None:
        assert singles.rows_unseen_again is not None
        examples = singles.rows_unseen_again(in_examples(stretches), seed)
        return None if examples is None or stretches[-1].makeup.get("group") != group else examples / group

    def corpus_of(stretches: Sequence[Stretch], row: int) -> str:
        assert singles.corpus_of is not None
        names = {singles.corpus_of(in_examples(stretches), row * group + place) for place in range(group)}
        return " and ".join(sorted(names))

    return replace(
        singles,
        train=train,
        rows_in=lambda epochs: math.ceil(singles.rows_in(epochs) / group),
        fingerprint=digest_of(singles.fingerprint, group),
        valid=singles.valid and held_out(singles.valid),
        valid_parts={name: held_out(rows) for name, rows in singles.valid_parts.items()},
        test=singles.test and held_out(singles.test),
        summary=[*singles.summary, line],
        makeup=singles.makeup | {"group": group},
        sources=[replace(source, rows=source.rows / group) for source in singles.sources],
        rows_unseen_again=rows_unseen_again,
        corpus_of=corpus_of,
    )
