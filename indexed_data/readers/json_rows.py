"""JSON: a row to a line, or rows in an array or one after another, indented or not."""

import json
import re
from pathlib import Path
from typing import Any, TextIO

from indexed_data.readers import records
from indexed_data.readers.records import MAX_NESTING, BadRow, Content, Place, Records, too_deep, too_long
from indexed_data.readers.streams import numbered_lines

_READ_CHARACTERS = 1 << 18
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_HUGE_NUMBER = "the row holds a number with thousands of digits. Put it in quotes, or remove the row."


def line_records(text: TextIO) -> Records:
    for number, line in numbered_lines(text):
        if line is None:
            yield number, too_long()
        elif _NOT_SPACE.search(line):
            yield number, line


def parse_line(line: str) -> dict[str, Any]:
    try:
        row = json.loads(line)
    except json.JSONDecodeError as error:
        raise BadRow(
            f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.pos + 1}). "
            "JSONL needs one whole object on each line: fix this one."
        ) from None
    except RecursionError:
        raise too_deep() from None
    except ValueError:
        raise BadRow(_HUGE_NUMBER) from None
    if fault := fault_of(row):
        raise fault
    return row


def stream_records(text: TextIO, path: Path) -> Records:
    """Broken syntax ends the file: without a row to a line, nothing tells where the next row starts."""
    cursor = _Cursor(text, path)
    while start := cursor.peek():
        if start != "[":
            yield cursor.record()
            continue
        cursor.skip()
        while cursor.peek() != "]":
            if not cursor.peek():
                raise cursor.place.error("the file ends inside its array, so it is cut short. Copy it again.")
            yield cursor.record()
            if cursor.peek() == ",":
                cursor.skip()
            elif cursor.peek() not in ("]", ""):
                raise cursor.place.error("not valid JSON (a comma or ] must follow a row). Fix the file here.")
        cursor.skip()


class _Cursor:
    """A position in a text, of which only the row at hand is held.

    The standard library parses each row, so that an array reads as JSONL does. The streaming parsers do not: ijson
    refuses the NaN that Python writes, and json-stream a whole file for half a surrogate pair in one row.
    """

    def __init__(self, text: TextIO, path: Path) -> None:
        self._text = text
        self._path = path
        self._decoder = json.JSONDecoder()
        self._buffer = ""
        self._at = 0
        self._line = 1

    @property
    def place(self) -> Place:
        return Place(self._path, self._line)

    def peek(self) -> str:
        """Move to the next character that is not white space and return it, or "" at the end."""
        while not (found := _NOT_SPACE.search(self._buffer, self._at)):
            self._move_to(len(self._buffer))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found.group()

    def skip(self) -> None:
        self._at += 1

    def record(self) -> tuple[int, Content]:
        while True:
            try:
                row, end = self._decoder.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                # The margin is for a word or an escape that the buffer's end has cut in two.
                unfinished = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if unfinished and len(self._buffer) - self._at > records.MAX_ROW_CHARACTERS:
                    raise self.place.error(too_long("If it wraps the rows, make them a top-level array.")) from None
                if unfinished and self._read_more():
                    continue
                self._move_to(error.pos)
                raise self.place.error(
                    f"not valid JSON ({error.msg.removesuffix(' at')} here). Fix the file, or copy it again."
                ) from None
            except RecursionError:
                raise self.place.error(too_deep()) from None
            except ValueError:
                raise self.place.error(_HUGE_NUMBER) from None
            if not isinstance(row, int | float) or end < len(self._buffer) - 2 or not self._read_more():
                line = self._line
                self._move_to(end)
                return line, fault_of(row) or row

    def _move_to(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        held = len(self._buffer) - self._at
        # Doubling keeps the repeated parsing of a long row linear.
        more = self._text.read(max(_READ_CHARACTERS, min(held, records.MAX_ROW_CHARACTERS + 1 - held)))
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)


def fault_of(row: object) -> BadRow | None:
    if not isinstance(row, dict):
        kind = "an array" if isinstance(row, list) else "a bare value"
        return BadRow(f'the row is {kind}, not an object. Write it as in {{"text": "..."}}.')
    # The parser's own limit depends on the caller's stack, and so would differ between workers.
    level: list[Any] = [row]
    for _ in range(MAX_NESTING):
        members = (member for value in level for member in (value.values() if isinstance(value, dict) else value))
        if not (level := [member for member in members if isinstance(member, dict | list)]):
            return None
    return too_deep()
