"""Telling a file's format from its name and first bytes."""

import re
from pathlib import Path

from indexed_data.errors import DataError
from indexed_data.read_options import ReadOptions, setting
from indexed_data.readers.streams import Stream
from indexed_data.sources import PACKED_ENDINGS, format_by_name, name_of
from indexed_data.text import BYTE_ORDER_MARK

_COLUMNAR_MAGIC = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow"}
_REFUSED_ENDINGS = {
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z", ".rar"), "is an archive. Unpack it first"),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "is a spreadsheet. Save it as CSV in UTF-8"),
    **dict.fromkeys((".bin", ".idx"), "is not raw text. Leave it out, or name an indexed dataset by its prefix alone"),
}
_JSON_ROWS = re.compile(r'\s*\[?\s*\{\s*"')
_ARRAY_OR_INDENTED = re.compile(r'\s*(\[\s*[\]{"]|\{[ \t]*[\r\n])')
_UNFINISHED_FIRST_LINE = re.compile(r"\s*\{[^\r\n]*[,\[{][ \t]*[\r\n]")
_LFS_POINTER = b"version https://git-lfs."


def check_name(path: Path) -> None:
    """Reject a file by its extension, so that the error does not come after hours of work on other files."""
    endings = [ending for ending in map(str.lower, path.suffixes) if ending not in PACKED_ENDINGS]
    if endings and (reason := _REFUSED_ENDINGS.get(endings[-1])):
        raise DataError(f"{path} {reason}.")


def detect_format(stream: Stream, options: ReadOptions) -> str:
    """One of FORMATS, where "jsonl" is a row to a line and "json" is any other layout."""
    path, head = stream.path, stream.head
    name = name_of(path)
    if not options.format:
        check_name(path)
    named = options.format or format_by_name(path)
    if head.startswith(_LFS_POINTER):
        raise DataError(f"{name} is a Git LFS pointer, not the data. Fetch that with `git lfs pull`.")
    if not head and not stream.packed and path.suffix.lower() in PACKED_ENDINGS:
        raise DataError(f"{name} has no bytes, so it is not a valid compressed file. Copy it again, or leave it out.")

    columnar = next((kind for magic, kind in _COLUMNAR_MAGIC.items() if head.startswith(magic)), None)
    if columnar and (b"\0" in head or named in ("parquet", "arrow")):
        return columnar
    if named in ("parquet", "arrow"):
        return named
    text = head.decode(stream.encoding, "replace").lstrip(BYTE_ORDER_MARK)
    # Scraped text holds the odd NUL too. The last character may be one that the head's end has cut.
    if (nuls := text.count("\0")) and (nuls > 1 + len(text) // 100 or text.count("\ufffd") > 1 + len(text) // 100):
        raise DataError(
            f"{name} is a binary file, or UTF-16 without a byte-order mark. "
            f"Leave it out, save it as UTF-8, or set {setting('encoding')}."
        )

    if options.format == "jsonl":
        return "jsonl"
    # Rows under another name, read as plain text, would have the model learn their syntax.
    if named in ("json", "jsonl") or (named is None and _JSON_ROWS.match(text)):
        spread = _ARRAY_OR_INDENTED.match(text) or (named == "json" and _UNFINISHED_FIRST_LINE.match(text))
        return "json" if spread else "jsonl"
    if named is None and _starts_with_header(text, options.fields[0]):
        return "csv"
    return named or "text"


def _starts_with_header(text: str, field: str) -> bool:
    cells = re.split("[,;\t|]", re.split("[\r\n]", text.lstrip(), maxsplit=1)[0].casefold())
    return len(cells) > 1 and field.casefold() in (cell.strip('"') for cell in cells)
