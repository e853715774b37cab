"""Turns rows into examples that keep to the recipe's limits. It runs in worker processes too, without torch."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal, NamedTuple

import numpy as np

from indexed_data.readers.records import BadRow
from trainer_core.rows.examples.columns import SWITCHES
from trainer_core.rows.examples.layouts import Completion, Layouts, Pair
from trainer_core.rows.examples.messages import Chat
from trainer_core.rows.examples.prompt_layouts import PromptLayouts, as_json
from trainer_core.rows.examples.tokenised import Tokenised
from trainer_core.rows.examples.tokens import Marked, Marker, open_marker

Kind = Literal["single", "rated", "prompt", "pair", "encoder-decoder pair"]


class Example(NamedTuple):
    sides: tuple[Marked, ...]
    """One sequence, or the chosen and the rejected one."""
    p_chosen: float = 1.0
    """Of a rated answer: 1 if it is desirable, and else 0."""
    record: str = ""
    """Of a prompt, as JSON: its text or messages, and its row's columns. A store puts its place on a line before."""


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
    row_version: int = 1
    template_args: dict[str, Any] = field(default_factory=dict)
    unscored_end: int | None = None
    """A token that a pair's sides must not end with, since whoever loads the model takes it for padding."""
    scores_last_token: bool = False
    """A pair's sides then end where the chat template ends them, as they will for whoever loads the model."""
    row_check: str | None = None
    """Of prompts: `module:function`, which is given a row's columns and returns why the task cannot use it, or None."""
    row_check_version: str = ""
    """Changes whenever that function's verdicts may."""


@dataclass
class Encoded:
    examples: list[tuple[int, Example]] = field(default_factory=list)
    """Each with the number of its row."""
    bad: list[tuple[int, str]] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    stops: set[int] = field(default_factory=set)
    """The tokens that end its answers."""
    needed: list[int] = field(default_factory=list)
    """For each row that is to be trained on, the `seq_len` that would not cut it; or the length of a whole prompt."""


class Encoder:
    def __init__(self, settings: Settings, tokenizer_folder: Path) -> None:
        self._settings, self._folder = settings, tokenizer_folder
        self._last_tokens: set[int] = set()
        self._needed: list[int] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Encoder, (self._settings, self._folder)

    def __call__(self, rows: Sequence[tuple[int, Mapping[str, Any]]]) -> Encoded:
        result = Encoded()
        for number, row in rows:
            notes: set[str] = set()
            self._needed = []
            try:
                result.examples += [(number, example) for example in self._examples(row, result.counts, notes)]
                result.counts.update(notes)
                if self._needed:
                    result.needed.append(max(self._needed))
            except BadRow as fault:
                result.bad.append((number, str(fault)))
        result.stops = self._last_tokens & self._marker.stops
        return result

    def pair(self, row: Mapping[str, Any]) -> Example:
        """Within the limits, whatever the row says of training on it."""
        pair = self._layouts.pair({name: value for name, value in row.items() if name not in SWITCHES})
        assert pair is not None
        return self._pair(pair, set())[0]

    def _pair(self, pair: Pair, notes: set[str]) -> tuple[Example, bool]:
        """Within the limits, and whether that took a cut."""
        if self._settings.kind == "encoder-decoder pair":
            made = [self._apart(side) for side in (pair.chosen, pair.rejected)]
            return Example(tuple(side for side, _ in made), pair.p_chosen), any(cut for _, cut in made)
        sides = [marked for side in (pair.chosen, pair.rejected) for marked in self._marked(side, notes)]
        if len(sides) > 2:
            raise BadRow("the chat template writes an answer's earlier turns otherwise than its last. Keep one turn.")
        if self._settings.scores_last_token:
            sides = [side.part(slice(-1)) if side.ids[-1] in self._marker.added_ends else side for side in sides]
        # One answer's first token may take in the prompt's last space. Both must be scored from the same place.
        shared = min(side.prompt_length for side in sides)
        for side in sides:
            if side.in_answer.any():
                side.in_answer[shared : side.prompt_length] = True
        fitted = tuple(map(self._fitted, sides))
        return Example(tuple(map(self._scored, fitted)), pair.p_chosen), _tokens(fitted) < _tokens(sides)

    def _scored(self, side: Marked) -> Marked:
        kept = np.flatnonzero(side.ids != self._settings.unscored_end)
        return side.part(slice(kept[-1] + 1)) if len(kept) else side

    @cached_property
    def _marker(self) -> Marker:
        return open_marker(self._folder)

    @cached_property
    def _layouts(self) -> Layouts:
        settings = self._settings
        has_template = self._marker.has_chat_template
        return Layouts(
            settings.fields, settings.prompt_template, has_template, settings.among_others, settings.row_version
        )

    def _examples(self, row: Mapping[str, Any], counts: Counter[str], notes: set[str]) -> list[Example]:
        layouts, kind = self._layouts, self._settings.kind
        read: Chat | Completion | Tokenised | Pair | str | None
        if kind == "prompt":
            return self._prompt(row, counts, notes)
        if kind == "rated":
            read, desirable = layouts.rated(row, notes) or (None, True)
        else:
            read, desirable = layouts.example(row, notes) if kind == "single" else layouts.pair(row, notes), True
        if read is None:
            counts["dropped as marked not to train on"] += 1
            return []
        if isinstance(read, str):
            counts["dropped as empty"] += not read.strip()
            return self._pieces(read) if read.strip() else []
        if isinstance(read, Pair):
            return self._kept(*self._pair(read, notes), counts)
        examples = []
        for whole in self._marked(read, notes):
            fitted = self._fitted(whole)
            examples += self._kept(Example((fitted,), float(desirable)), len(fitted.ids) < len(whole.ids), counts)
        return examples

    def _prompt(self, row: Mapping[str, Any], counts: Counter[str], notes: set[str]) -> list[Example]:
        settings, marker = self._settings, self._marker
        read = PromptLayouts(**vars(self._layouts)).prompt(row, notes)
        if settings.row_check and (fault := resolve_name(settings.row_check)(row)):
            raise BadRow(fault)
        if isinstance(read, str):
            ids = marker.plain(read)
            ids = ids if ids[:1] == marker.start else marker.start + ids
        else:
            ids = marker.prompt(replace(read, arguments=settings.template_args | dict(read.arguments)))
        self._last_tokens |= {marker.end} if isinstance(read, str) else marker.stops
        self._needed.append(len(ids))
        fitted = self._fitted(Marked.after(len(ids), ids))
        if (cut := len(fitted.ids) < len(ids)) and settings.too_long == "drop":
            counts["dropped as too long"] += 1
            return []
        counts["truncated"] += cut
        return [Example((fitted,), record=as_json(read, row))]

    def _kept(self, example: Example, cut: bool, counts: Counter[str]) -> list[Example]:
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

    def _marked(self, example: Chat | Completion | Tokenised, notes: set[str]) -> list[Marked]:
        settings, marker = self._settings, self._marker
        if isinstance(example, Tokenised):
            example.check_ids(marker.vocabulary)
            # Other tools' labels may go on past a turn's end token, to the line break after it.
            stops = marker.all_stops.intersection(example.ids[example.trains].tolist())
            self._last_tokens |= stops
            notes.update(["with no end token among the labels"] * (bool(example.trains.any()) and not stops))
            return [Marked(example.ids.astype(np.int32), example.trains)]
        if isinstance(example, Completion):
            made = [marker.completion(example, settings.row_version)]
        else:
            chat = replace(example, arguments=settings.template_args | dict(example.arguments))
            made = marker.served(chat, notes) if settings.row_version > 1 else [marker.chat(chat)]
        for marked in made:
            self._last_tokens.update(marked.ids[marked.in_answer > np.r_[marked.in_answer[1:], False]].tolist())
        return made

    def _fitted(self, whole: Marked) -> Marked:
        """A prompt loses its beginning, though not its start token, and an answer its end."""
        settings, prompt = self._settings, whole.prompt_length
        if settings.max_answer_len is not None:
            whole = whole.part(slice(prompt + settings.max_answer_len))
        if settings.max_prompt_len is not None and prompt > settings.max_prompt_len:
            kept = int(whole.ids[:1].tolist() == self._marker.start)
            whole = whole.part(np.r_[:kept, prompt - settings.max_prompt_len + kept : len(whole.ids)])
        self._needed.append(len(whole.ids))
        return whole.part(slice(settings.seq_len))

    def _pieces(self, text: str) -> list[Example]:
        """Plain text is never too long. Its pieces overlap by a token, so that each token is predicted once."""
        self._needed.append(0)
        ids, size = self._marked(Completion("", text), set())[0].ids.tolist(), self._settings.seq_len
        return [Example((Marked.after(1, ids[at : at + size]),)) for at in range(0, len(ids) - 1, size - 1)]

    def _apart(self, side: Chat | Completion) -> tuple[Marked, bool]:
        """The encoder's tokens, then the decoder's. Each has the limits to itself, and keeps its end token."""
        if isinstance(side, Chat):
            first = side.trains.index(True) if any(side.trains) else len(side.trains) - 1
            if side.tools or any("tool_calls" in message for message in side.messages):
                raise BadRow("an encoder-decoder has no format for tools. Write them into the text, or use a decoder.")
            if self._settings.row_version > 1 and any("reasoning_content" in turn for turn in side.messages):
                raise BadRow("an encoder-decoder has no format for reasoning. Write it into the text, or remove it.")
            prompt = "\n".join(f"{message['role']}: {message['content']}" for message in side.messages[:first])
            side = Completion(prompt, "\n".join(message["content"] for message in side.messages[first:]))
        settings, marker, parts, cut = self._settings, self._marker, [], False
        for text, limit in ((side.prompt, settings.max_prompt_len), (side.response, settings.max_answer_len)):
            ids, room = marker.start + marker.plain(text), min(limit or settings.seq_len, settings.seq_len) - 1
            if settings.row_version > 1:  # the text may have its own start and end tokens
                ids = marker.completion(Completion("", text)).ids[:-1].tolist()
            parts.append([*ids[:room], marker.end])
            cut |= len(ids) > room
            self._needed.append(min(len(ids) + 1, limit or len(ids) + 1))
        return Marked.after(len(parts[0]), parts[0] + parts[1]), cut


def _tokens(sides: Sequence[Marked]) -> int:
    return sum(len(side.ids) for side in sides)
