"""The stretches of input that one job reads: whole files, or its share of them under `--shard`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from indexed_data.description import LineSpan
from indexed_data.errors import DataError
from indexed_data.read_options import ReadOptions
from indexed_data.readers.records import Content, Place
from indexed_data.readers.source_file import open_source
from indexed_data.readers.streams import Advance, numbered_lines, open_stream
from indexed_data.sources import is_regular, name_of, unreadable


@dataclass(frozen=True)
class Part:
    path: Path
    size: int  # of the whole file; 0 for a pipe
    stamp: tuple[int, int] | None  # the file's times; None for a pipe
    start: int
    stop: int
    source: int = 0  # its place among the job's files


def whole_file(path: Path) -> Part:
    if not is_regular(path):
        if path.is_symlink() and not path.exists():
            raise DataError(f"{path} is a link to a file that does not exist. Restore that, or remove the link.")
        return Part(path, 0, None, 0, 0)
    try:
        stat = path.stat()
    except OSError as error:
        raise unreadable(error) from error
    # Tools can set the modification time back, but not the change time.
    return Part(path, stat.st_size, (stat.st_mtime_ns, stat.st_ctime_ns), 0, stat.st_size)


def share_of(files: Sequence[Part], index: int, count: int) -> list[Part]:
    """Return shard `index` of `count` equal byte ranges of the files. Together the shards hold each row once."""
    for file in files:
        if file.stamp is None:
            raise DataError(f"{name_of(file.path)} is a pipe, which --shard cannot divide. Save it to a file first.")
    total = sum(file.size + 1 for file in files)  # one more, so that an empty file is in exactly one share too
    first, last = total * index // count, total * (index + 1) // count
    parts = []
    offset = 0
    for file in files:
        start, stop = max(first - offset, 0), min(last - offset, file.size)
        if start < stop or (not file.size and first <= offset < last):
            parts.append(replace(file, start=start, stop=stop))
        offset += file.size + 1
    return parts


class PartReader:
    def __init__(self, part: Part, options: ReadOptions, all_fields: bool = False) -> None:
        self._part, self.source, self._columns = part, part.source, options.fields if all_fields else None
        self._options = options
        self._span: range | None = None
        self._unit = "line"
        self._lines_before: int | None = None

    def records(self, skip: int, advance: Advance) -> Iterator[tuple[int, Content]]:
        """The part's records after the first `skip`. `advance` counts only the part's own bytes."""
        part = self._part
        first, last = 0, None
        unreported = 0  # bytes that are read only to reach the part
        if part.stop - part.start < part.size:
            with open_source(part.path, self._options) as source:
                if source.cuts_at_line_feeds:
                    self._span = range(_line_start(part.path, part.start), _line_start(part.path, part.stop))
                else:  # there is no telling where a row starts, so the rows are counted and shared out
                    rows = sum(1 for _ in source.records())
                    first, last = rows * part.start // part.size, rows * part.stop // part.size
                    unreported = part.start
        left = part.stop - part.start

        def report(count: int) -> None:
            nonlocal unreported, left
            own = count if part.stamp is None else min(left, max(0, count - unreported))
            unreported, left = max(0, unreported - count), left - own
            advance(own)

        with open_source(part.path, self._options, report, self._span) as source:
            self._unit = source.unit
            yield from islice(source.records(self._columns), first + skip, last)
        now = whole_file(part.path)
        if (now.size, now.stamp) != (part.size, part.stamp):
            raise DataError(f"{part.path} changed while it was being indexed. Try again when it is complete.")

    def place(self, number: int) -> Place:
        """Where in the whole file the record with this number is."""
        if self._lines_before is None:  # counted only now: most jobs never need it
            self._lines_before = 0
            if self._span is not None:
                self._lines_before = _lines_in(self._part.path, range(self._span.start))
        return Place(self._part.path, self._lines_before + number, self._unit)


def line_span_of(parts: Sequence[Part], options: ReadOptions) -> LineSpan:
    """Only the first and the last of a job's parts can be divided."""

    def has_lines(part: Part) -> bool:
        with open_source(part.path, options) as source:
            return source.cuts_at_line_feeds

    if not parts:
        return LineSpan(is_inside_one=True)
    first, last = parts[0], parts[-1]
    continues = first.source if first.start and has_lines(first) else None
    if last.stop == last.size or not has_lines(last):
        return LineSpan(continues)
    lines = _lines_in(last.path, range(_line_start(last.path, last.start), _line_start(last.path, last.stop)))
    return LineSpan(continues, lines, is_inside_one=last.start > 0)


def _lines_in(path: Path, span: range) -> int:
    with open_stream(path, "utf-8", lambda count: None, span) as stream:
        return sum(1 for _ in numbered_lines(stream.text()))


def _line_start(path: Path, position: int) -> int:
    """The first byte at or after `position` that starts a line, or the file's size."""
    if not position:
        return 0
    with path.open("rb") as file:
        file.seek(position - 1)
        while (piece := file.readline(1 << 16)) and not piece.endswith(b"\n"):
            pass
        return file.tell()
