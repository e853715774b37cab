"""Opening a file, a pipe or standard input as unpacked bytes, and those as text."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from indexed_data.errors import DataError
from indexed_data.read_options import setting
from indexed_data.readers import records
from indexed_data.sources import STDIN, name_of

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Advance = Callable[[int], object]

_HEAD_BYTES = 1 << 16
# Large dumps are packed with `zstd --long=31`.
_LONGEST_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda file: zstd.open(file, options=_LONGEST_WINDOW),
    rb"\xfd7zXZ\x00": lambda file: io.BufferedReader(_EveryStream(file, lzma.LZMADecompressor)),
    rb"BZh[1-9](1AY&SY|\x17rE8P)": lambda file: io.BufferedReader(_EveryStream(file, bz2.BZ2Decompressor)),
}
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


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
    """`advance` is told of the file's own bytes as they are read. `span` picks bytes of a file that is not packed."""
    name = name_of(path)
    try:
        with ExitStack() as stack:
            file = sys.stdin.buffer if path == STDIN else stack.enter_context(path.open("rb"))
            head = file.read(_HEAD_BYTES)
            if span is None:
                body = io.BufferedReader(_Rejoined(head, file, advance))
            else:
                file.seek(span.start)
                body = io.BufferedReader(_Rejoined(b"", file, advance, len(span)))
            unpack = next((unpack for magic, unpack in _UNPACKERS.items() if re.match(magic, head)), None)
            if unpack:
                unpacked = stack.enter_context(unpack(body))
                head = unpacked.read(_HEAD_BYTES)
                body = io.BufferedReader(_Rejoined(head, unpacked, lambda count: None))
            marked = next((marked for mark, marked in _MARKS.items() if head.startswith(mark)), None)
            yield Stream(path, head, body, unpack is not None, marked or encoding or "utf-8")
    except UnicodeError as error:
        raise DataError(
            f"{name} is cut short or in another encoding ({error}). Copy it again, or set {setting('encoding')}."
        ) from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        if reason := getattr(error, "strerror", None):
            raise DataError(f"Cannot read {name}: {reason}. Make it readable, or leave it out.") from error
        raise DataError(f"{name} is cut short or damaged ({error}). Copy it again, or leave it out.") from error


def numbered_lines(text: TextIO) -> Iterator[tuple[int, str | None]]:
    """Each line, or None in place of one that is too long to hold."""
    limit = records.MAX_ROW_CHARACTERS
    number = 0
    while line := text.readline(limit + 1):
        number += 1
        if len(line) <= limit:
            yield number, line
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
        count = self._head.readinto(view) or self._rest.readinto(view)
        self._left -= count
        self._advance(count)
        return count


class _EveryStream(io.RawIOBase):
    """A file of bz2 or xz streams, unpacked. Python's own readers stop without a word at a damaged later stream."""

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
