"""One raw file of any format, open for reading."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from indexed_data.read_options import ReadOptions
from indexed_data.readers.formats import detect_format
from indexed_data.readers.json_rows import line_records, parse_line, stream_records
from indexed_data.readers.plain import text_records
from indexed_data.readers.records import BadRow, Content, Records
from indexed_data.readers.streams import Advance, Stream, open_stream
from indexed_data.readers.tables import table_records


class SourceFile:
    def __init__(self, stream: Stream, options: ReadOptions, advance: Advance) -> None:
        self._stream = stream
        self._options = options
        self._advance = advance
        self.format = detect_format(stream, options)
        self.unit = "row" if self.format in ("parquet", "arrow") else "line"

    @property
    def cuts_at_line_feeds(self) -> bool:
        """Whether reading may start after any line-feed byte."""
        by_line = self.format == "jsonl" or (self.format == "text" and self._options.text_unit == "line")
        return by_line and not self._stream.packed and self._stream.encoding in ("utf-8", "utf-8-sig")

    def records(self, columns: Sequence[str] | None = None) -> Records:
        """Return the file's records. `columns` helps to find a table's header.

        If `columns` is None, only `options.fields` are guaranteed to be read.
        """
        stream, options = self._stream, self._options
        if self.unit == "row":
            from indexed_data.readers.columnar import columnar_records  # pyarrow is slow to import

            fields = options.fields if columns is None else None
            return columnar_records(stream, self.format, fields, self._advance)
        if self.format == "jsonl":
            return line_records(stream.text())
        if self.format == "json":
            return stream_records(stream.text(), stream.path)
        if self.format == "text":
            return text_records(stream.text(), options)
        names = options.fields if columns is None else columns
        return table_records(stream.text(newline=""), stream.path, options, names, tabs=self.format == "tsv")


@contextmanager
def open_source(
    path: Path, options: ReadOptions, advance: Advance = lambda count: None, span: range | None = None
) -> Iterator[SourceFile]:
    with open_stream(path, options.encoding, advance, span) as stream:
        yield SourceFile(stream, options, advance)


def fields_of(content: Content) -> dict[str, Any]:
    if isinstance(content, BadRow):
        raise content
    return parse_line(content) if isinstance(content, str) else content
