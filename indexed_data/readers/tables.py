"""Reads CSV and TSV files, detecting the separator and skipping any title lines above the header."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from indexed_data.read_options import ReadOptions, setting
from indexed_data.readers import records
from indexed_data.readers.fields import loosely
from indexed_data.readers.records import BadRow, Place, Records, too_long
from indexed_data.readers.streams import numbered_lines
from indexed_data.text import BYTE_ORDER_MARK

_SEPARATORS = ",;\t|"
_HEAD_LINES = 50
_HEAD_CHARACTERS = 1 << 20
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*$', re.IGNORECASE)


def table_records(text: TextIO, path: Path, options: ReadOptions, columns: Sequence[str], tabs: bool) -> Records:
    """Yield the rows of a table. Its header is recognised by any one of the names in `columns`."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * records.MAX_ROW_CHARACTERS))  # ours comes first
    lines = _Lines(text, path)
    head = lines.head(options.header_line or 1)
    separators = options.separator or ("\t" + _SEPARATORS if tabs else _SEPARATORS)
    if head and (hint := _EXCEL_HINT.match(head[0])):
        separators, head[0] = options.separator or hint[1], "\n"
    if options.header_line:
        head[: options.header_line - 1] = ["\n"] * min(options.header_line - 1, len(head))
    if not any(line.strip() for line in head):
        return
    searched = head[: options.header_line] if options.header_line else head
    named = _first_naming(searched, separators, columns)
    start, separator = named if named and _below_titles(head, *named, separators) else _regular_header(head, separators)
    start = options.header_line - 1 if options.header_line else start

    reader = csv.reader(
        chain(head[start:], lines),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if options.quotes else csv.QUOTE_NONE,
        skipinitialspace=separator != " " and head[start].count(separator + " ") == head[start].count(separator) > 0,
        strict=True,
    )
    rows = lines.rows(reader, start)
    number, header = next(rows, (0, []))
    names = [name.strip() for name in header]
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise Place(path, number).error(f"the header has two columns called {twice[0]!r}. Rename one.")
    if named and named[0] > start:
        raise Place(path, number).error(
            f"this looks like the header, with the fields {_listed(names)}, but only line {named[0] + 1} has "
            f"{' or '.join(map(repr, columns))}. Name one of these fields, or set {setting('header_line')}."
        )
    least = _width(names)
    for number, cells in rows:
        if len(names) > 1 and [cells[0].lstrip(BYTE_ORDER_MARK), *cells[1:]] == header:
            continue  # files joined with `cat` repeat it
        if least <= len(cells) and (len(cells) == least or (len(names) > 1 and _width(cells) <= len(names))):
            yield number, dict(zip(names, cells, strict=False))
        else:
            yield number, _misshapen(len(cells), names, separator)


class _Lines:
    """The lines of a table, with a limit on how many characters one row may take from them."""

    def __init__(self, text: TextIO, path: Path) -> None:
        self._lines = numbered_lines(text, keep_marks=True)  # a line may start inside a cell
        self._place = Place(path, 1)
        self._taken = 0

    def __iter__(self) -> Iterator[str]:
        for number, line in self._lines:
            if line is None:
                raise self._place._replace(number=number).error(too_long())
            self._taken += len(line)
            if self._taken > records.MAX_ROW_CHARACTERS:
                raise self._place.error(too_long("Look for a quote that is never closed."))
            yield line

    def head(self, from_line: int) -> list[str]:
        head: list[str] = []
        filled = characters = 0
        for line in self:
            head.append(line)
            filled += len(head) >= from_line and not line.isspace()
            characters += len(line)
            if filled >= _HEAD_LINES or (filled and characters > _HEAD_CHARACTERS):
                break
        return head

    def rows(self, reader: Any, lines_before: int) -> Iterator[tuple[int, list[str]]]:
        while True:
            self._place = Place(self._place.path, lines_before + reader.line_num + 1)
            self._taken = 0
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                # Not a row to skip: what follows may be the middle of a cell, and would pass for rows.
                raise self._place.error(
                    f"the quotes of this row do not match ({error}). Double each quote inside a quoted cell or, "
                    "if quotes are ordinary characters here, pass --no-quotes (in a recipe, data.quotes: false)."
                ) from None
            if any(cell.strip() for cell in cells):
                yield self._place.number, cells


def _first_naming(head: list[str], separators: str, columns: Sequence[str]) -> tuple[int, str] | None:
    """The first line with one of `columns` as a cell, and the separator that makes it one."""
    wanted = {loosely(column) for column in columns}
    for start, line in enumerate(head):
        for separator in separators:
            if not wanted.isdisjoint(map(loosely, _cells(line, separator))):
                return start, separator
    return None


def _below_titles(head: list[str], start: int, separator: str, separators: str) -> bool:
    """Whether only titles precede line `start`. If a row as wide precedes it, the line is data and not the header."""
    above = [line for line in head[:start] if line.strip() and not line.startswith("#")]
    if (width := _width(_cells(head[start], separator))) > 1:
        return all(_width(_cells(line, separator)) < width for line in above)
    narrow = all(_width(_cells(line, other)) < 2 for line in above for other in separators)
    return narrow and (len(above) < 2 or not _width(_cells(head[start - 1], separator)))


def _regular_header(head: list[str], separators: str) -> tuple[int, str]:
    """The separator that gives the most rows of one width, and the first row that fills that width."""
    best = (0, next(start for start, line in enumerate(head) if line.strip()), separators[0])
    for separator in separators:
        widths = Counter(len(cells) for cells in csv.reader(head, delimiter=separator) if _width(cells))
        for width, count in widths.most_common(1):
            rows = (_cells(line, separator) for line in head)
            start = next((at for at, cells in enumerate(rows) if len(cells) >= width and _width(cells) > 1), None)
            if width > 1 and count > best[0] and start is not None:
                best = (count, start, separator)
    return best[1:]


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=separator != " "), [])


def _width(cells: list[str]) -> int:
    """The number of cells without the empty ones at the end, which spreadsheets add."""
    return next((count for count in range(len(cells), 0, -1) if cells[count - 1].strip()), 0)


def _misshapen(cells: int, names: list[str], separator: str) -> BadRow:
    return BadRow(
        f"the row has {cells} cell{'' if cells == 1 else 's'}, but the header has {len(names)}: "
        f"{_listed(names)}. Put quotes around text that holds {separator!r} or a line break, "
        f"or set {setting('separator')} or {setting('header_line')}."
    )


def _listed(names: list[str]) -> str:
    return ", ".join(repr(name[:60]) for name in names[:30])
