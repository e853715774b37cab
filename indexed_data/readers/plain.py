"""Plain text, split into documents by file, line or paragraph."""

import io
from itertools import groupby
from typing import TextIO

from indexed_data.read_options import ReadOptions, setting
from indexed_data.readers import records
from indexed_data.readers.records import BadRow, Records, too_long
from indexed_data.readers.streams import numbered_lines


def text_records(text: TextIO, options: ReadOptions) -> Records:
    first, *others = options.fields
    cut = {"file": _whole, "line": _lines, "paragraph": _paragraphs}[options.text_unit]
    for number, content in cut(text, first):
        # Plain text has no fields, so it is the whole document however many are asked for.
        yield number, dict.fromkeys(others) | content if others and isinstance(content, dict) else content


def _whole(text: TextIO, field: str) -> Records:
    document = io.StringIO()
    while piece := text.read(1 << 16):
        document.write(piece)
        if document.tell() > records.MAX_ROW_CHARACTERS:
            yield 1, _smaller_unit("paragraph or line")
            return
    yield 1, {field: document.getvalue()}


def _lines(text: TextIO, field: str) -> Records:
    for number, line in numbered_lines(text):
        if line is None:
            yield number, too_long()
        elif line.strip():
            yield number, {field: line.removesuffix("\n")}


def _paragraphs(text: TextIO, field: str) -> Records:
    for is_blank, lines in groupby(numbered_lines(text), lambda pair: pair[1] is not None and not pair[1].strip()):
        if is_blank:
            continue
        first, paragraph = 0, io.StringIO()
        for number, line in lines:
            first = first or number
            if line is None or paragraph.tell() + len(line) > records.MAX_ROW_CHARACTERS:
                yield first, _smaller_unit("line")
                break
            paragraph.write(line)
        else:
            yield first, {field: paragraph.getvalue().removesuffix("\n")}


def _smaller_unit(units: str) -> BadRow:
    return too_long(f"Split the text into smaller documents: set {setting('text_unit')} to {units}.")
