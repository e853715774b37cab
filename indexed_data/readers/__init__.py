"""The readers of raw files, for `trainer index` and for recipes alike.

Whoever needs whole rows, as the fine-tuning tasks do, calls `read_rows`: it yields the fields of each row of any
supported file, with the file and line to name in a message. `sources.find_files` expands folders and globs.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from indexed_data.errors import DataError
from indexed_data.read_options import ReadOptions
from indexed_data.readers.fields import check_characters
from indexed_data.readers.records import BadRow, Place
from indexed_data.readers.source_file import fields_of, open_source

__all__ = ["Place", "ReadOptions", "Row", "read_rows"]


class Row(NamedTuple):
    fields: dict[str, Any]
    place: Place  # prints as "train.jsonl, line 7"; `place.error(problem)` makes a DataError


def read_rows(
    path: str | Path,
    options: ReadOptions | None = None,
    *,
    columns: Sequence[str] = (),
    on_bad: Callable[[DataError], object] | None = None,
) -> Iterator[Row]:
    """Yield the rows of one file. A document of plain text is a row with the one field `options.field`.

    `columns` are expected column names, which distinguish a table's header from a title above it.
    A bad row raises DataError, or is skipped after passing that error to `on_bad` if that is given.
    """
    path = Path(path)
    with open_source(path, options or ReadOptions()) as source:
        for number, content in source.records(columns):
            place = Place(path, number, source.unit)
            try:
                fields = fields_of(content)
                check_characters(fields)
            except BadRow as fault:
                if on_bad is None:
                    raise place.error(fault) from None
                on_bad(place.error(fault))
            else:
                yield Row(fields, place)
