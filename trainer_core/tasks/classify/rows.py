"""Reads rows with a text, or a pair of texts, and a label."""

import json
import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainer_core import api

Label = str | int | float | tuple[str | int, ...]
_TEXTS = (
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("sentence", "text_pair"),
)
_NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9]\d{0,17})(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?")


class Numbered(str):
    """A label's name, with the number that its dataset gives it."""

    number: int

    def __new__(cls, name: str, number: int) -> "Numbered":
        made = super().__new__(cls, name)
        made.number = number
        return made


@dataclass(frozen=True)
class LabelledFormat(api.RowFormat):
    """An example has a sequence for each of the tokenizer's token types, and its `extra` is the label as JSON."""

    fields = ("text", "text_pair", "label", "labels")
    uses_workers = True
    needs_chat_template = False

    unscored_end: int | None = None
    """A token to strip from the end, because transformers will treat it as padding when a decoder classifies."""

    def read(self, row: api.Fields) -> api.Parsed:
        names = next((pair for pair in _TEXTS if pair[0] in row), None)
        if names == ("sentence", "text_pair") and "question" in row and "text_pair" not in row:  # as in QNLI
            names = ("question", "sentence")
        key = row.first_of(*sorted(("label", "labels"), key=lambda name: name not in row.named))
        if names is None or key is None:
            raise row.lacks("`text`, and `label` or `labels`", "{text: COLUMN, label: COLUMN}")
        texts = [row.text(name) for name in names if name in row]
        if not texts[0].strip():
            raise api.BadRow(f"`{names[0]}` is empty. Write it, or remove the row.")
        return api.Parsed(texts, extra=json.dumps(_label(row[key], key)))

    def identity(self, parsed: api.Parsed, row: api.Fields) -> tuple[Any, Any]:
        return [*parsed.texts, parsed.extra], list(parsed.texts)

    def encode(self, parsed: api.Parsed, fitter: api.Fitter, notes: set[str]) -> list[api.Fitted]:
        (*others, last), is_cut = fitter.note_unknown(fitter.for_classifier(parsed.texts), notes)
        kept = np.flatnonzero(last.ids != self.unscored_end)
        return [api.Fitted((*others, last.part(slice(kept[-1] + 1)) if len(kept) else last), is_cut)]

    def why_dropped(self, sequences: Sequence[api.Tokens]) -> None:
        """Keeps every example, because its label is not among its tokens."""

    def show(self, examples: Sequence[api.Example]) -> dict[str, Any]:
        return {"label": (label := label_in(examples[0].extra)), "caption": f"label {label}"}


def as_name(value: object) -> str:
    """Spells a name in one way, however a keyboard or a spreadsheet wrote its letters, spaces or truth value."""
    text = unicodedata.normalize("NFKC", str(value)).strip()
    return text.lower() if text.lower() in ("true", "false") else text


def label_in(extra: str) -> Label:
    label = json.loads(extra, object_hook=lambda fields: Numbered(**fields))
    return tuple(label) if isinstance(label, list) else label


def _label(value: Any, key: str) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = json.loads(value)
        except ValueError:
            raise api.BadRow(f'`{key}` is {value[:40]}, which is not JSON. Write a list as ["a", "b"].') from None
    if isinstance(value, list | tuple):
        items = [_single(item, key) for item in value]
        if odd := [item for item in items if isinstance(item, float)]:
            raise api.BadRow(f"`{key}` holds {odd[0]}. List the names or numbers of the labels, or 0 or 1 for each.")
        return [
            int(item == "true") if isinstance(given, bool) else item for item, given in zip(items, value, strict=True)
        ]
    if key == "labels" and isinstance(value, str) and re.search("[,;|]", value):
        fix = 'Write several labels as ["a", "b"], or call the column `label` if this is one.'
        raise api.BadRow(f"`labels` is {value[:40]!r}, which may be one label or several. {fix}")
    return _single(value, key)


def _single(value: Any, key: str) -> Any:
    """Returns a label alike from any format, since a table gives every value as text."""
    if isinstance(value, int) and (name := getattr(value, "name", None)):  # from a dataset's ClassLabel column
        return {"name": named, "number": value} if isinstance(named := _single(name, key), str) else named
    if isinstance(value, str | bool):
        value = as_name(value)
        if _NUMBER.fullmatch(value):
            value = float(value)
        elif value:
            return value
    if isinstance(value, int | float) and abs(value) < 1e30 and math.isfinite(value):
        return int(value) if value == int(value) else value
    raise api.BadRow(f"`{key}` is {str(value)[:40]!r}. Give a name or a finite number, or remove the row.")
