"""Turns rows into examples, and counts what becomes of them. It runs in worker processes too, without torch."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

import numpy as np

from indexed_data.readers.records import BadRow
from trainer_core.data.examples.columns import SWITCHES, OnlyForChats
from trainer_core.data.examples.fitting import Fitted, Fitter
from trainer_core.data.examples.framed import template_of
from trainer_core.data.examples.keys import keys_of, keys_of_prompt
from trainer_core.data.examples.layouts import Completion, Layouts, Pair
from trainer_core.data.examples.messages import Chat
from trainer_core.data.examples.prompt_layouts import PromptLayouts, as_json
from trainer_core.data.examples.settings import Kind as Kind
from trainer_core.data.examples.settings import Settings as Settings
from trainer_core.data.examples.shortening import NoRoom
from trainer_core.data.examples.tokenised import Tokenised
from trainer_core.data.examples.tokens import Marked, Marker, open_marker
from trainer_core.model.prompt_format import BARE, CHAT

_LONGEST_ARGUMENT = 100
"""A longer one is its row's content, and no part of a format."""


class Example(NamedTuple):
    sides: tuple[Marked, ...]
    """One sequence, or the chosen and the rejected one."""
    p_chosen: float = 1.0
    """Of a rated answer: 1 if it is desirable, and else 0."""
    record: str = ""
    """Of a prompt, as JSON: its text or messages, and its row's columns. A store puts its place on a line before."""


@dataclass
class Encoded:
    examples: list[tuple[int, Example]] = field(default_factory=list)
    """Each with the number of its row."""
    keys: list[tuple[int, int]] = field(default_factory=list)
    """For each row, those of its content and its prompt."""
    bad: list[tuple[int, str]] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    stops: set[int] = field(default_factory=set)
    """The tokens that end its answers."""
    needed: list[int] = field(default_factory=list)
    """For each row that is to be trained on, the `seq_len` that would not cut it; or the length of a whole prompt."""
    templates: Counter[str] = field(default_factory=Counter)
    """The rows whose prompts are in each text template, or in `chat`."""
    arguments: Counter[str] = field(default_factory=Counter)
    """The chats that give their template each argument, as the JSON of its name and value."""

    def count_format(self, example: object) -> None:
        if isinstance(example, Completion):
            self.templates[template_of(example.prompt)] += 1
        elif isinstance(example, Chat):
            self.templates[CHAT] += 1
            given = (json.dumps(item, default=str) for item in example.arguments.items())
            self.arguments.update(text for text in given if len(text) <= _LONGEST_ARGUMENT)


class Encoder:
    def __init__(self, settings: Settings, tokenizer_folder: Path) -> None:
        self._settings, self._folder = settings, tokenizer_folder

    def __reduce__(self) -> tuple[Any, ...]:
        return Encoder, (self._settings, self._folder)

    def __call__(self, rows: Sequence[tuple[int, Mapping[str, Any]]]) -> Encoded:
        result, fitter = Encoded(), self._fitter
        for number, row in rows:
            notes: set[str] = set()
            fitter.needed.clear()
            result.keys.append((0, 0))
            try:
                result.examples += [(number, example) for example in self._examples(row, result, notes)]
            except NoRoom:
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
        result.stops = fitter.last_tokens & self._marker.stops
        return result

    def pair(self, row: Mapping[str, Any], as_text: bool = False) -> Example:
        """Within the limits, whatever the row says of training on it. `as_text` writes chats in the prompt template."""
        row = {name: value for name, value in row.items() if name not in SWITCHES}
        pair = self._layouts.pair(row)
        if as_text and pair is not None and isinstance(pair.chosen, Chat):
            pair = self._layouts.as_text(row, replace(self._layouts, prompt_template=CHAT).pair(row) or pair)
        assert pair is not None
        self._fitter.needed.clear()
        return Example(self._fitter.pair((pair.chosen, pair.rejected), set()).sides, pair.p_chosen)

    @cached_property
    def _marker(self) -> Marker:
        return open_marker(self._folder)

    @cached_property
    def _fitter(self) -> Fitter:
        return Fitter(self._settings, self._marker)

    @cached_property
    def _layouts(self) -> Layouts:
        settings = self._settings
        return Layouts(settings.fields, settings.prompt_template, self._marker.has_chat_template, settings.among_others)

    def _examples(self, row: Mapping[str, Any], result: Encoded, notes: set[str]) -> list[Example]:
        layouts, kind, counts = self._layouts, self._settings.kind, result.counts
        read: Chat | Completion | Tokenised | Pair | str | None
        if kind == "prompt":
            return self._prompt(row, result, notes)
        if kind == "rated":
            read, desirable = layouts.rated(row, notes) or (None, True)
        else:
            read, desirable = layouts.example(row, notes) if kind == "single" else layouts.pair(row, notes), True
        if read is None:
            counts["dropped as marked not to train on"] += 1
            return []
        result.keys[-1] = keys_of(read)
        if isinstance(read, str):
            counts["dropped as empty"] += not read.strip()
            return [Example((piece,)) for piece in self._fitter.pieces(read)] if read.strip() else []
        if isinstance(read, Pair):
            made, p_chosen = [self._fitter.pair((read.chosen, read.rejected), notes)], read.p_chosen
        else:
            made, p_chosen = self._fitter.single(read, notes), float(desirable)
        result.count_format(read.chosen if isinstance(read, Pair) else read)
        return [Example(fitted.sides, p_chosen) for fitted in made if self._is_kept(fitted, counts)]

    def _prompt(self, row: Mapping[str, Any], result: Encoded, notes: set[str]) -> list[Example]:
        settings = self._settings
        read = PromptLayouts(**vars(self._layouts)).prompt(row, notes)
        if settings.row_check and (fault := resolve_name(settings.row_check)(row)):
            raise BadRow(fault)
        result.keys[-1] = keys_of_prompt(read, row)
        fitted, record = self._fitter.prompt(read), as_json(read, row)
        result.count_format(Completion(read, "") if isinstance(read, str) else read)
        return [Example(fitted.sides, record=record)] if self._is_kept(fitted, result.counts) else []

    def _is_kept(self, fitted: Fitted, counts: Counter[str]) -> bool:
        sides = fitted.sides
        if fitted.is_cut and self._settings.too_long == "drop":
            counts["dropped as too long"] += 1
        elif self._settings.kind != "prompt" and not all(side.in_answer.any() for side in sides):
            counts["dropped with no label left"] += 1
        elif len(sides) == 2 and np.array_equal(sides[0].ids, sides[1].ids):
            counts["dropped with identical answers"] += 1
        else:
            counts["truncated"] += fitted.is_cut
            return True
        return False
