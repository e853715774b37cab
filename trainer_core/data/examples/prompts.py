"""The base of the tasks whose rows are prompts, to which the model writes the answers."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from trainer_core.data.examples.prompt_only_format import PromptOnlyFormat
from trainer_core.data.examples.row_format import Example
from trainer_core.data.examples.splits import in_turn
from trainer_core.data.examples.task import RowFormatTask, padded
from trainer_core.data.examples.tokens import Tokens
from trainer_core.errors import Problem
from trainer_core.model.labels import NO_LABEL, Batch, count_labels
from trainer_core.plugins.rollout import Sampling
from trainer_core.plugins.task import BatchSize, Question

if TYPE_CHECKING:
    from trainer_core.model.vocabulary import Vocabulary


def expected_answer(columns: Mapping[str, Any]) -> str | None:
    """The column `answer`, or else `solution`, which beside an answer is the working."""
    return _as_text(columns.get("answer")) or _as_text(columns.get("solution")) or None


def _as_text(value: Any) -> str:
    """Tables give an empty cell as NaN, and some sets give their answers in a list."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list):
        return ", ".join(map(_as_text, value))
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return str(value) if str(value).strip() else ""


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    given: str | list[dict[str, Any]]
    """Its text, or its messages."""
    columns: dict[str, Any]
    """All of its row's."""
    place: str
    """Its file and line."""
    unframed: str | None = None
    """Its text without `data.prompt_template` around it, where that is text."""

    @property
    def solution(self) -> str | None:
        """The column `answer`, or else `solution`."""
        return expected_answer(self.columns)


class PromptTask(RowFormatTask):
    """A subclass sets `sampling` and has a `roll_out`, which reads its rows with `prompt_of`."""

    Format = PromptOnlyFormat
    rolls_out = True
    sampling: Sampling

    @property
    def new_tokens(self) -> int:  # type: ignore[override]
        return self.sampling.max_new_tokens

    def check(self) -> Iterator[Problem]:
        yield from (problem for problem in super().check() if problem.key != "data.train_on_prompt")
        data, most = self.recipe.data, self.sampling.max_new_tokens
        unused = {
            "pack": data.pack is True,
            "train_on_prompt": data.train_on_prompt,
            "max_answer_len": data.max_answer_len,
        }
        for key in (key for key, is_set in unused.items() if is_set):
            yield Problem(
                f"the task {self.recipe.task} writes its own answers, and does not use it; remove it", f"data.{key}"
            )
        if data.seq_len < most + 2:
            fix = f"raise it, or lower tasks.{self.recipe.task}.max_new_tokens"
            yield Problem(f"{data.seq_len} leaves no room for a prompt before {most} new tokens; {fix}", "data.seq_len")

    @cached_property
    def columns(self) -> list[str]:
        """Those that any row has."""
        return sorted({name for parts in self._splits.values() for part in parts for name in part.store.unused})

    def prompt_of(self, row: Any) -> Prompt:
        (example,) = row
        given, columns, *unframed = json.loads(example.extra)
        return Prompt(example.sequences[0].ids.tolist(), given, columns, example.place, *unframed)

    def text_of(self, ids: Sequence[int]) -> str:
        """Without start, end and padding tokens. Other special ones, such as `<think>`, stay."""
        return self.vocabulary.text_of(ids)

    @property
    def vocabulary(self) -> Vocabulary:
        from trainer_core.model.vocabulary import vocabulary_of

        assert self.tokenizer is not None
        return vocabulary_of(self.tokenizer)

    def batch_of(self, pairs: Sequence[tuple[Sequence[int], Sequence[int]]]) -> Batch:
        """Given prompts and their answers: `input_ids` and `labels`, for `token_losses`, and `lengths`."""
        import torch

        from trainer_core.model.losses.next_token import with_places

        ids = [[*prompt, *answer[:-1]] for prompt, answer in pairs]
        labels = [[*[NO_LABEL] * (len(prompt) - 1), *answer] for prompt, answer in pairs]
        vocabulary = self.vocabulary  # an inference server may have sampled ids outside it
        labels = [[token if token in vocabulary else NO_LABEL for token in row] for row in labels]
        width = self.width_for(max(map(len, ids)))
        batch = with_places({"input_ids": padded(ids, width), "labels": padded(labels, width, NO_LABEL)})
        return batch | {"lengths": torch.tensor([len(row) + 1 for row in ids])}

    def measure(self, batch: Batch) -> BatchSize:
        labelled = count_labels(batch)
        return BatchSize(labelled, int(batch["lengths"].sum()), labelled)

    def show(self, row: Any) -> Mapping[str, Any]:
        return {name: value for name, value in super().show(row).items() if name != "position_ids"}

    def full_row(self) -> Any:
        length = self.encoder.settings.max_prompt_len or 1
        return [Example((Tokens.after(length, [0] * length),), extra=json.dumps(["", {}]))]

    def questions(self, split: str, most: int) -> Sequence[Question]:
        """Of the rows that have a solution."""
        rows = in_turn(self._splits[split], most)
        prompts = (self.prompt_of(rows[number]) for number in range(len(rows)))
        marker = self.encoder.fitter.marker
        return [Question(one.ids, marker.plain(one.solution)) for one in prompts if one.solution is not None]
