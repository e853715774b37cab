"""Defines how a task reads its rows. Caching, splits, blends and bad-row reports work with any row format."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from trainer_core.data.examples.fields import Fields
from trainer_core.data.examples.fitting import Fitted, Fitter
from trainer_core.data.examples.keys import turns_of
from trainer_core.data.examples.tokens import Tokens


class Parsed(NamedTuple):
    """The content of a row before it is tokenised. `RowFormat.read` returns one."""

    texts: Sequence[Any]
    """One or more texts. Each is a string, or a prompt with its answer as `Fields.answer` returns it."""
    target: float = 1.0
    """A number that the loss needs, such as a class or a rating."""
    extra: str = ""
    """Anything else that the task needs, as text."""


class Example(NamedTuple):
    """One tokenised example. The rows that `RowFormatTask.collate` receives are lists of these."""

    sequences: tuple[Tokens, ...]
    """The example's token sequences. By default there is one for each of `Parsed.texts`."""
    target: float = 1.0
    """The number from `Parsed.target`, such as a class or a rating."""
    extra: str = ""
    """The text from `Parsed.extra`."""
    place: str = ""
    """The file and line that the example came from. It is set only if the example has an `extra`."""


class RowFormat(ABC):
    """Defines how the rows of a data file become examples. Set a subclass as the `Format` of a `RowFormatTask`.

    Only `fields` and `read` are required. Rows are read and encoded once and then cached. The format's attributes and
    code are part of the cache key.
    """

    fields: ClassVar[Sequence[str]]
    """The names of the fields that the format reads. `data.fields` can map a file's columns to them."""
    unit: ClassVar[str] = "examples"
    """The plural noun that the run's summary uses for the examples, such as `pairs`."""
    version: ClassVar[int] = 1
    """Raise it when a new release of an installed plugin reads or encodes rows in another way."""
    uses_workers: ClassVar[bool] = False
    """Whether worker processes may encode a large file. They must be able to import the class without torch."""
    needs_chat_template: bool = True
    """Whether the format encodes chats with the tokenizer's chat template."""
    keeps_columns: ClassVar[bool] = False
    """Whether the task uses the columns that the format does not read. They are then not reported as unused."""
    scores_last_token: bool = False
    """Whether the model scores a sequence's last token. A chat then ends exactly as its template ends it."""

    @abstractmethod
    def read(self, row: Fields) -> Parsed:
        """Returns a row's content. For a row that cannot be used, raise `api.BadRow` with the cause and its fix."""

    def identity(self, parsed: Parsed, row: Fields) -> tuple[Any, Any]:
        """Returns two JSON values: rows are the same if the first is equal, and stay in one split if the second is.

        Checkpoints hold the hashes of these values, so a released format must never change them.
        """
        content: list[Any] = [turns_of(text) for text in parsed.texts]
        prompt = content[0][:-1]
        if parsed.extra:
            content.append(parsed.extra)
        return content, prompt or content

    def encode(self, parsed: Parsed, fitter: Fitter, notes: set[str]) -> list[Fitted]:
        """Tokenises a parsed row into its examples. The summary counts the rows that add each text to `notes`."""
        return [fitter.together(parsed.texts, notes)]

    def why_dropped(self, sequences: Sequence[Tokens]) -> str | None:
        """Returns None to keep an example, or a reason to drop it, which the summary prints after a count."""
        first, *others = sequences
        if not all(one.in_answer.any() for one in sequences):
            return "dropped with no label left"
        if others and all(np.array_equal(first.ids, other.ids) for other in others):
            return "dropped with identical answers"
        return None

    def show(self, examples: Sequence[Example]) -> dict[str, Any]:
        """Returns extra values for a row in `trainer batch --json`. A `caption` is also printed above the row."""
        return {}
