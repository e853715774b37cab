"""Opening a file, a pipe or standard input as unpacked bytes, and those as text."""

import bz2
import io
import lzma
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from xopen import xopen

from indexed_data.errors import DataError
from indexed_data.read_options import setting
from indexed_data.readers import records
from indexed_data.sources import STDIN, name_of
from indexed_data.text import BYTE_ORDER_MARK, encoding_of

Advance = Callable[[int], object]

_HEAD_BYTES = 1 << 16
_DECOMPRESSORS: dict[type, type] = {bz2.BZ2File: bz2.BZ2Decompressor, lzma.LZMAFile: lzma.LZMADecompressor}


@dataclass(frozen=True)
class Stream:
    path: Path
    head: bytes  # the first bytes of the whole file, unpacked
    body: BinaryIO
    packed: bool
    encoding: str

    def text(self, newline: str | None = None) -> TextIO:
        # Bad bytes are let through the decoder, which works ahead of us, so that we can name their row.
        return io.TextIOWrapper(self.body, self.encoding, "surrogateescape", newline)


@contextmanager
def open_stream(path: Path, encoding: str | None, advance: Advance, span: range | None = None) -> Iterator[Stream]:
    """Open a file, decompressing it if needed.

    `advance` is called with the number of raw bytes read. `span` selects a byte range of an uncompressed file.
    """
    name = name_of(path)
    try:
        with ExitStack() as stack:
            file = sys.stdin.buffer if path == STDIN else stack.enter_context(path.open("rb"))
            head = file.read(_HEAD_BYTES)
            unpacked = None
            if span is None:
                body = io.BufferedReader(_Rejoined(head, file, advance))
                unpacked = _decompressed(body, head)
            else:
                file.seek(span.start)
                body = io.BufferedReader(_Rejoined(b"", file, advance, len(span)))
            if unpacked is not None:
                body = io.BufferedReader(_Rejoined(b"", stack.enter_context(unpacked), lambda count: None), _HEAD_BYTES)
                head = body.peek()
            yield Stream(path, head, body, unpacked is not None, encoding_of(head, encoding))
    except UnicodeError as error:
        raise DataError(
            f"{name} is cut short or in another encoding ({error}). Copy it again, or set {setting('encoding')}."
        ) from error
    except OSError as error:
        if error.strerror:
            raise DataError(f"Cannot read {name}: {error.strerror}. Make it readable, or leave it out.") from error
        raise DataError(f"{name} is cut short or damaged ({error}). Copy it again, or leave it out.") from error


def _decompressed(file: Any, head: bytes) -> Any:
    """Return a decompressing reader, or None if the file is not compressed."""
    if head.startswith(b"BZh") and not re.match(rb"BZh[1-9](1AY&SY|\x17rE8P)", head):  # a text that starts like bz2
        return None
    # pzstd begins with a skippable frame, which xopen does not recognise.
    opened = xopen(file, "rb", threads=0, format="zst" if head[1:4] == b"*M\x18" else None)
    if decompressor := _DECOMPRESSORS.get(type(opened)):
        return io.BufferedReader(_EveryStream(file, decompressor))
    return None if opened is file else opened


def numbered_lines(text: TextIO, keep_marks: bool = False) -> Iterator[tuple[int, str | None]]:
    """Each line, or None in place of one that is too long to hold.

    Files that were joined with `cat` have their byte-order marks at the starts of lines.
    """
    limit = records.MAX_ROW_CHARACTERS
    number = 0
    while line := text.readline(limit + 1):
        number += 1
        if len(line) <= limit:
            yield number, line if keep_marks else line.lstrip(BYTE_ORDER_MARK)
            continue
        yield number, None
        while line and not line.endswith(("\n", "\r")):
            line = text.readline(_HEAD_BYTES)


class _Rejoined(io.RawIOBase):
    """`head` and then `rest`: a pipe cannot be rewound after a look at its start, nor asked for its position."""

    def __init__(self, head: bytes, rest: Any, advance: Advance, limit: int = sys.maxsize) -> None:
        self._head = io.BytesIO(head)
        self._rest = rest
        self._advance = advance
        self._left = limit

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: self._left]
        try:
            count = self._head.readinto(view) or self._rest.readinto(view)
        except Exception as error:  # each decompressor that xopen may choose has error classes of its own
            raise OSError(*error.args) from error
        self._left -= count
        self._advance(count)
        return count


class _EveryStream(io.RawIOBase):
    """A file of bz2 or xz streams, unpacked. Python's own readers stop silently at a damaged later stream."""

    def __init__(self, file: BinaryIO, new_decompressor: Callable[[], Any]) -> None:
        self._file = file
        self._new_decompressor = new_decompressor
        self._decompressor = new_decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        unpacked = b""
        while not unpacked:
            packed = b""
            if self._decompressor.eof:
                packed = self._decompressor.unused_data
                while not (packed := packed.lstrip(b"\0")):  # streams may be padded
                    if not (packed := self._file.read(_HEAD_BYTES)):
                        return 0
                self._decompressor = self._new_decompressor()
            elif self._decompressor.needs_input and not (packed := self._file.read(_HEAD_BYTES)):
                raise EOFError("it ends inside the compressed data")
            unpacked = self._decompressor.decompress(packed, len(buffer))
        buffer[: len(unpacked)] = unpacked
        return len(unpacked)
