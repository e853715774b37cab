"""Streaming the documents out of raw files: JSONL, and plain text by file, line or paragraph."""

import codecs
import io
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from indexed_data.errors import DataError

TEXT_UNITS = ("file", "line", "paragraph")
# A tokenizer needs over a hundred bytes of memory for each character of the document that it is working on.
MAX_DOCUMENT_CHARACTERS = 64_000_000

_JSONL_ENDINGS = {".jsonl", ".ndjson", ".jsonlines", ".json"}
# Reading these as plain text would train on their syntax, or fail with a message that misleads.
_REFUSED_ENDINGS = {
    **dict.fromkeys((".gz", ".zst", ".xz", ".bz2", ".zip", ".tar"), "is compressed or an archive. Unpack it first"),
    **dict.fromkeys((".csv", ".tsv", ".parquet", ".arrow"), "is a table. Convert it to JSONL first"),
    **dict.fromkeys((".bin", ".idx"), "is not raw text. Leave it out, or name an indexed dataset by its prefix alone"),
}

Lines = Iterator[tuple[int, str]]


@dataclass(frozen=True)
class ReadOptions:
    field: str = "text"
    text_unit: str = "file"

    def __post_init__(self) -> None:
        if self.text_unit not in TEXT_UNITS:
            raise DataError(f"The text unit {self.text_unit!r} is unknown. Use one of: {', '.join(TEXT_UNITS)}.")


def format_of(path: Path) -> str:
    """Choose "jsonl" or "text" by the file's name."""
    if reason := _REFUSED_ENDINGS.get(path.suffix.lower()):
        raise DataError(f"{path} {reason}.")
    # Any of the endings counts, because `split` and editors add their own: train.jsonl.01, train.jsonl.txt.
    return "jsonl" if _JSONL_ENDINGS.intersection(map(str.lower, path.suffixes)) else "text"


def read_documents(path: Path, options: ReadOptions, advance: Callable[[int], object]) -> Iterator[str]:
    """Yield the text of each document, empty ones too. `advance` is told how many bytes each read consumed."""
    lines = _lines(path, advance)
    if format_of(path) == "jsonl":
        return (_row_text(line, options.field, path, number) for number, line in lines if not line.isspace())
    if options.text_unit == "line":
        return (line.removesuffix("\n") for _, line in lines if not line.isspace())
    return _text_blocks(lines, path, by_paragraph=options.text_unit == "paragraph")


class _CountedFile(io.FileIO):
    """Reports progress as it is read, which asking for the position cannot do for a pipe."""

    def __init__(self, path: Path, advance: Callable[[int], object]) -> None:
        super().__init__(path)
        self._advance = advance

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        count = super().readinto(buffer) or 0
        self._advance(count)
        return count


def _lines(path: Path, advance: Callable[[int], object]) -> Lines:
    number = 0
    try:
        with io.BufferedReader(_CountedFile(path, advance), 1 << 16) as raw:
            head = raw.peek()
            encoding = "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
            if "\0" in head.decode(encoding, "ignore"):
                raise DataError(
                    f"{path} is a binary file, or text that is not UTF-8. Leave it out, or save it as UTF-8."
                )
            # Bad bytes are let through the decoder, which works ahead of us, so that we can name their line.
            with io.TextIOWrapper(raw, encoding, errors="surrogateescape") as text:
                for number, line in enumerate(iter(partial(text.readline, MAX_DOCUMENT_CHARACTERS + 1), ""), 1):
                    if len(line) > MAX_DOCUMENT_CHARACTERS:
                        raise _too_long(path, number, "Break it into shorter lines.")
                    if not _is_unicode(line):
                        raise _not_utf8(path, number)
                    yield number, line
    except UnicodeDecodeError as error:
        raise _not_utf8(path, number + 1) from error
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Make it readable, or leave it out.") from error


def _text_blocks(lines: Lines, path: Path, by_paragraph: bool) -> Iterator[str]:
    block = io.StringIO()
    for number, line in lines:
        if by_paragraph and line.isspace():
            if block.tell():
                yield block.getvalue().removesuffix("\n")
                block = io.StringIO()
            continue
        block.write(line)
        if block.tell() > MAX_DOCUMENT_CHARACTERS:
            smaller = "line" if by_paragraph else "paragraph or line"
            raise _too_long(path, number, f"Cut the text smaller with `trainer index --text-unit`: {smaller}.")
    if not by_paragraph:
        yield block.getvalue()
    elif block.tell():
        yield block.getvalue().removesuffix("\n")


def _row_text(line: str, field: str, path: Path, number: int) -> str:
    def refusal(problem: str) -> DataError:
        return DataError(f"{path}, line {number}: {problem}")

    one_per_line = "JSONL needs one whole JSON object on each line"
    try:
        row = json.loads(line.removeprefix("\ufeff"))  # joining files with `cat` leaves their marks inside
    except json.JSONDecodeError as error:
        if line.strip() in ("[", "{") or line.lstrip().startswith("[{"):
            raise refusal(f"this is an array or indented JSON. {one_per_line}; convert it, as with `jq -c`.") from None
        raise refusal(f"not valid JSON ({error.msg}: column {error.colno}). {one_per_line}; fix this one.") from None
    except (RecursionError, ValueError):
        raise refusal("the row is nested too deeply or holds a huge number. Fix or remove it.") from None
    if not isinstance(row, dict):
        raise refusal(f"the row is not an object. {one_per_line}; `jq -c '.[]'` converts an array.")
    if field not in row:
        present = ", ".join(map(repr, list(row)[:20])) or "none"
        raise refusal(f"there is no field {field!r}. The row's fields are: {present}. Name the one with the text.")
    text = row[field]
    if not isinstance(text, str):
        raise refusal(f"the field {field!r} holds {json.dumps(text)[:40]}, not a string. Fix or remove the row.")
    if not _is_unicode(text):
        raise refusal(
            f"the field {field!r} holds half of a \\u surrogate pair, which is no character. Fix or remove it."
        )
    return text


def _is_unicode(text: str) -> bool:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            return False
    return True


def _not_utf8(path: Path, number: int) -> DataError:
    return DataError(
        f"{path}, line {number}: this is not UTF-8. Convert the file, as with `iconv -t UTF-8 -f ENCODING`."
    )


def _too_long(path: Path, number: int, fix: str) -> DataError:
    return DataError(f"{path}, line {number}: one document has over {MAX_DOCUMENT_CHARACTERS:,} characters. {fix}")
