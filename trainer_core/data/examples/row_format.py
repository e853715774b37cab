"""The shape of a task's rows. The cache, the splits, the blends and the reports of bad rows work for any shape."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from trainer_core.data.examples.fields import Fields
from trainer_core.data.examples.fitting import Fitted, Fitter
from trainer_core.data.examples.keys import turns_of
from trainer_core.data.examples.tokens import Tokens


class Parsed(NamedTuple):
    """What a row holds, before it is tokenised."""

    texts: Sequence[Any]
    """Each is a string, or a prompt with its answer as `Fields.answer` gives it."""
    target: float = 1.0
    """A number that the loss needs, such as a class or a rating."""
    extra: str = ""
    """Anything else that the task needs, as text."""


class Example(NamedTuple):
    sequences: tuple[Tokens, ...]
    target: float = 1.0
    extra: str = ""
    place: str = ""
    """The file and line of an example that has an `extra`."""


class RowFormat(ABC):
    """Only `fields` and `read` are required. Its attributes and its code are part of the cache's key."""

    fields: ClassVar[Sequence[str]]
    """The columns that it reads, to which `data.fields` may map a file's own."""
    unit: ClassVar[str] = "examples"
    """What a run's summary calls its examples."""
    version: ClassVar[int] = 1
    """Raise it when a new release of an installed plugin reads or encodes rows in another way."""
    uses_workers: ClassVar[bool] = False
    """Whether other processes may encode a large file. They must be able to import the class, and have no torch."""
    needs_chat_template: bool = True
    """Whether it encodes chats with the tokenizer's template."""
    keeps_columns: ClassVar[bool] = False
    """Whether the task is given the columns that it does not read, so that they are not reported as unused."""
    scores_last_token: bool = False
    """If so, a chat ends where its template ends it, as it will for whoever loads the model."""

    @abstractmethod
    def read(self, row: Fields) -> Parsed:
        """Raise `api.BadRow`, with the cause and its fix, for a row that cannot be used."""

    def identity(self, parsed: Parsed, row: Fields) -> tuple[Any, Any]:
        """Two JSON values. Rows are the same if the first is equal, and stay in one split if the second is.

        Checkpoints hold their hashes, so a released format must never change them.
        """
        content: list[Any] = [turns_of(text) for text in parsed.texts]
        prompt = content[0][:-1]
        if parsed.extra:
            content.append(parsed.extra)
        return content, prompt or content

    def encode(self, parsed: Parsed, fitter: Fitter, notes: set[str]) -> list[Fitted]:
        """The examples that a row gives. The summary counts the rows that add each text to `notes`."""
        return [fitter.together(parsed.texts, notes)]

    def why_dropped(self, sequences: Sequence[Tokens]) -> str | None:
        """Why an example teaches nothing, as the summary says it after a count."""
        first, *others = sequences
        if not all(one.in_answer.any() for one in sequences):
            return "dropped with no label left"
        if others and all(np.array_equal(first.ids, other.ids) for other in others):
            return "dropped with identical answers"
        return None

    def show(self, examples: Sequence[Example]) -> dict[str, Any]:
        """What `trainer batch --json` gives beside a row's tokens. A `caption` is also printed above the row."""
        return {}
