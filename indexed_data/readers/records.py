"""What the reader of each format yields, and the limits on it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from indexed_data.errors import DataError
from indexed_data.sources import name_of

# A tokenizer needs over a hundred bytes of memory for each character of the document that it is working on.
MAX_ROW_CHARACTERS = 64_000_000
MAX_NESTING = 200


class BadRow(Exception):
    """Raise this for a data row that cannot be used, when the rows after it can still be read.

    Give the cause and the fix as the message. EnvTrainer adds the file and line.
    """


class ExactObject(dict[str, Any]):
    """An Arrow object whose nulls are real values. In a struct, a null may mean a key that only other rows have."""


class ClassNumber(int):
    """A value of a `ClassLabel` column, which the `datasets` package stores as a number, with the class's name."""

    name: str


# A row's fields; or a line of JSON, left for a worker process to parse; or why there is no row.
Content = dict[str, Any] | str | BadRow
# Each comes with the number of its first line or, where a format has no lines, its own.
Records = Iterator[tuple[int, Content]]


class Place(NamedTuple):
    path: Path
    number: int
    unit: str = "line"

    def __str__(self) -> str:
        return f"{name_of(self.path)}, {self.unit} {self.number}"

    def error(self, problem: object) -> DataError:
        return DataError(f"{self}: {problem}")


def too_long(fix: str = "Split it into smaller rows.") -> BadRow:
    return BadRow(f"one row has over {MAX_ROW_CHARACTERS:,} characters. {fix}")


def too_deep() -> BadRow:
    return BadRow(f"the row is nested more than {MAX_NESTING} levels deep. Flatten or remove it.")
