"""Turns rows into examples, and counts those that are dropped or truncated. Workers run it too, without torch."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from indexed_data.readers.records import BadRow
from trainer_core.data.examples.columns import UNUSED, OnlyForChats, is_switched_on, unread
from trainer_core.data.examples.fields import Fields
from trainer_core.data.examples.fitting import Fitter
from trainer_core.data.examples.framed import template_of
from trainer_core.data.examples.keys import key_of
from trainer_core.data.examples.messages import Chat, Completion
from trainer_core.data.examples.row_format import Example, Parsed, RowFormat
from trainer_core.data.examples.settings import Settings
from trainer_core.data.examples.shortening import PromptTooLong
from trainer_core.data.examples.tokens import Tokens, open_marker
from trainer_core.errors import UserError
from trainer_core.model.prompt_format import BARE, CHAT

_LONGEST_ARGUMENT = 100
"""A template argument with more characters than this is treated as row content, and not as part of the prompt
format."""


@dataclass
class Encoded:
    examples: list[tuple[int, Example]] = field(default_factory=list)
    """The examples, each with the index of its row."""
    keys: list[tuple[int, int]] = field(default_factory=list)
    """For each row, the hashes of its content and of its prompt."""
    bad: list[tuple[int, str]] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    stops: set[int] = field(default_factory=set)
    """The tokens that end the answers in these rows."""
    needed: list[int] = field(default_factory=list)
    """For each training row, the `seq_len` that would avoid truncation. For a prompt-only row, the prompt's length."""
    templates: Counter[str] = field(default_factory=Counter)
    """How many rows use each prompt template. Chats are counted under `chat`."""
    arguments: Counter[str] = field(default_factory=Counter)
    """How many chats pass each argument to the chat template. The key is the JSON of its name and value."""

    def count_format(self, example: object) -> None:
        if isinstance(example, Completion):
            self.templates[template_of(example.prompt)] += 1
        elif isinstance(example, Chat):
            self.templates[CHAT] += 1
            given = (json.dumps(item, default=str) for item in example.arguments.items())
            self.arguments.update(text for text in given if len(text) <= _LONGEST_ARGUMENT)


@dataclass(frozen=True)
class Encoder:
    row_format: RowFormat
    settings: Settings
    tokenizer_folder: Path

    def __reduce__(self) -> tuple[Any, ...]:
        return Encoder, (self.row_format, self.settings, self.tokenizer_folder)

    def with_settings(self, **changes: Any) -> "Encoder":
        return replace(self, settings=replace(self.settings, **changes))

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> Encoded:
        result, fitter = Encoded(), self.fitter
        for number, row in enumerate(rows):
            notes: set[str] = set()
            fitter.needed.clear()
            result.keys.append((0, 0))
            try:
                fields = Fields(row, self.settings, fitter.marker.has_chat_template, notes)
                result.examples += [(number, example) for example in self._examples(fields, result)]
            except PromptTooLong:
                result.counts["dropped since the template alone is over the prompt's limit"] += 1
            except BadRow as fault:
                result.bad.append((number, str(fault)))
                result.keys[-1] = 0, 0
                if isinstance(fault, OnlyForChats):
                    result.templates[BARE] += 1
                continue
            result.counts.update(notes)
            if fitter.needed:
                result.needed.append(max(fitter.needed))
        result.stops = fitter.last_tokens & fitter.marker.stops
        return result

    @cached_property
    def fitter(self) -> Fitter:
        return Fitter(self.settings, open_marker(self.tokenizer_folder), self.row_format.scores_last_token)

    def parse(self, row: Fields) -> tuple[Parsed, bool]:
        """Returns the parsed row and whether to train on it. Refuses an unread column that should affect training."""
        parsed = self.row_format.read(row)
        if not _is_well_formed(parsed):
            raise UserError(
                f"{type(self.row_format).__name__}.read returns {parsed!r:.80}; return api.Parsed with a list of one "
                "or more texts, a number as `target` and a string as `extra`"
            )
        if self.row_format.keeps_columns:
            row.notes.update(UNUSED + str(name) for name in row.source)
            return parsed, True
        is_wanted, text = is_switched_on(row), parsed.texts[0]
        row.notes |= unread(row, isinstance(text, Tokens), isinstance(text, Chat), bool(row.named or row.template))
        return parsed, is_wanted

    def _examples(self, row: Fields, result: Encoded) -> Iterator[Example]:
        parsed, is_wanted = self.parse(row)
        if not is_wanted:
            result.counts["dropped as marked not to train on"] += 1
            return
        content, prompt = self.row_format.identity(parsed, row)
        result.keys[-1] = key_of(content), key_of(prompt)
        made = self.row_format.encode(parsed, self.fitter, row.notes)
        result.count_format(parsed.texts[0])
        for sequences, is_cut in made:
            if is_cut and self.settings.too_long == "drop":
                result.counts["dropped as too long"] += 1
            elif cause := self.row_format.why_dropped(sequences):
                result.counts[cause] += 1
            else:
                result.counts["truncated"] += is_cut
                yield Example(sequences, parsed.target, parsed.extra)


def _is_well_formed(parsed: Any) -> bool:
    if not isinstance(parsed, Parsed) or type(parsed.texts) not in (list, tuple):
        return False
    return bool(parsed.texts) and isinstance(parsed.target, Real | np.bool_) and isinstance(parsed.extra, str)
