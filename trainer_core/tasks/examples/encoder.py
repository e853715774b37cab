"""Turns rows into examples that keep to the recipe's limits. It runs in worker processes too, without torch."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from indexed_data.readers.records import BadRow
from trainer_core.tasks.examples.layouts import Completion, Layouts
from trainer_core.tasks.examples.messages import Chat
from trainer_core.tasks.examples.tokens import Marked, Marker, open_marker

Kind = Literal["single", "pair", "encoder-decoder pair"]


class Example(NamedTuple):
    sides: tuple[Marked, ...]
    """One sequence, or the chosen and the rejected one."""
    p_chosen: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Settings:
    """All that decides a row's tokens, besides the tokenizer."""

    kind: Kind
    seq_len: int
    max_prompt_len: int | None
    max_answer_len: int | None
    too_long: str
    prompt_template: str | None
    fields: dict[str, str]
    among_others: bool = False


@dataclass
class Encoded:
    examples: list[tuple[int, Example]] = field(default_factory=list)
    """Each with the number of its row."""
    bad: list[tuple[int, str]] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)


class Encoder:
    def __init__(self, settings: Settings, tokenizer_folder: Path) -> None:
        self._settings, self._folder = settings, tokenizer_folder

    def __reduce__(self) -> tuple[Any, ...]:
        return Encoder, (self._settings, self._folder)

    def __call__(self, rows: Sequence[tuple[int, Mapping[str, Any]]]) -> Encoded:
        result = Encoded()
        for number, row in rows:
            try:
                result.examples += [(number, example) for example in self._examples(row, result.counts)]
            except BadRow as fault:
                result.bad.append((number, str(fault)))
        return result

    def pair(self, row: Mapping[str, Any]) -> tuple[Example, bool]:
        """The pair within the limits, and whether that took a cut."""
        pair = self._layouts.pair(row)
        if self._settings.kind == "encoder-decoder pair":
            made = [self._apart(side) for side in (pair.chosen, pair.rejected)]
            return Example(tuple(side for side, _ in made), pair.p_chosen), any(cut for _, cut in made)
        sides = [self._marked(side) for side in (pair.chosen, pair.rejected)]
        # One answer's first token may take in the prompt's last space. Both must be scored from the same place.
        shared = min(side.prompt_length for side in sides)
        for side in sides:
            if side.in_answer.any():
                side.in_answer[shared : side.prompt_length] = True
        fitted = tuple(map(self._fitted, sides))
        return Example(fitted, pair.p_chosen), _tokens(fitted) < _tokens(sides)

    @cached_property
    def _marker(self) -> Marker:
        return open_marker(self._folder)

    @cached_property
    def _layouts(self) -> Layouts:
        settings = self._settings
        return Layouts(settings.fields, settings.prompt_template, self._marker.has_chat_template, settings.among_others)

    def _examples(self, row: Mapping[str, Any], counts: Counter[str]) -> list[Example]:
        if self._settings.kind != "single":
            example, cut = self.pair(row)
        elif isinstance(read := self._layouts.example(row), str):
            counts["dropped as empty"] += not read.strip()
            return self._pieces(read) if read.strip() else []
        else:
            whole = self._marked(read)
            example = Example((self._fitted(whole),))
            cut = _tokens(example.sides) < len(whole.ids)
        if cut and self._settings.too_long == "drop":
            counts["dropped as too long"] += 1
        elif not all(side.in_answer.any() for side in example.sides):
            counts["dropped with no label left"] += 1
        elif len(example.sides) == 2 and np.array_equal(example.sides[0].ids, example.sides[1].ids):
            counts["dropped with identical answers"] += 1
        else:
            counts["truncated"] += cut
            return [example]
        return []

    def _marked(self, example: Chat | Completion) -> Marked:
        return self._marker.chat(example) if isinstance(example, Chat) else self._marker.completion(example)

    def _fitted(self, whole: Marked) -> Marked:
        """A prompt loses its beginning, though not its start token, and an answer its end."""
        settings, prompt = self._settings, whole.prompt_length
        if settings.max_answer_len is not None:
            whole = whole.part(slice(prompt + settings.max_answer_len))
        if settings.max_prompt_len is not None and prompt > settings.max_prompt_len:
            kept = int(whole.ids[:1].tolist() == self._marker.start)
            whole = whole.part(np.r_[:kept, prompt - settings.max_prompt_len + kept : len(whole.ids)])
        return whole.part(slice(settings.seq_len))

    def _pieces(self, text: str) -> list[Example]:
        """Plain text is never too long. Its pieces overlap by a token, so that each token is predicted once."""
        ids, size = self._marker.completion(Completion("", text)).ids.tolist(), self._settings.seq_len
        return [Example((Marked.after(1, ids[at : at + size]),)) for at in range(0, len(ids) - 1, size - 1)]

    def _apart(self, side: Chat | Completion) -> tuple[Marked, bool]:
        """The encoder's tokens, then the decoder's. Each has the limits to itself, and keeps its end token."""
        if isinstance(side, Chat):
            first = side.trains.index(True) if any(side.trains) else len(side.trains) - 1
            if side.tools or any("tool_calls" in message for message in side.messages):
                raise BadRow("an encoder-decoder has no format for tools. Write them into the text, or use a decoder.")
            prompt = "\n".join(f"{message['role']}: {message['content']}" for message in side.messages[:first])
            side = Completion(prompt, "\n".join(message["content"] for message in side.messages[first:]))
        settings, marker, parts, cut = self._settings, self._marker, [], False
        for text, limit in ((side.prompt, settings.max_prompt_len), (side.response, settings.max_answer_len)):
            ids, room = marker.start + marker.plain(text), min(limit or settings.seq_len, settings.seq_len) - 1
            parts.append([*ids[:room], marker.end])
            cut |= len(ids) > room
        return Marked.after(len(parts[0]), parts[0] + parts[1]), cut


def _tokens(sides: Sequence[Marked]) -> int:
    return sum(len(side.ids) for side in sides)
