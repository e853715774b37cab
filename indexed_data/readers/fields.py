"""Taking a field, and the text in it, out of a row."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from indexed_data.read_options import setting
from indexed_data.readers import records
from indexed_data.readers.records import BadRow, too_long

_SURROGATE = re.compile("[\ud800-\udfff]")


def loosely(name: str) -> str:
    return name.strip().casefold()


def names_for(name: str, names: Collection[str]) -> list[str]:
    """`name` if it is among `names`, or else those that differ from it only in case and padding."""
    return [name] if name in names else [other for other in names if loosely(other) == loosely(name)]


def pick(row: Mapping[str, Any], field: str) -> Any:
    """The value of `field`. Dots lead into objects and lists (`turns.0.text`), unless a name holds them itself."""
    value: Any = row
    rest = field
    while True:
        step, dot, after = rest.partition(".")
        if isinstance(value, Mapping):
            if len(found := names_for(rest, value)) == 1:
                return value[found[0]]
            if len(found := names_for(step, value)) != 1:
                break
            value = value[found[0]]
        elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            break
        if not dot or value is None:
            return value
        rest = after
    raise missing_field(field, row)


def document_of(row: Mapping[str, Any], fields: Sequence[str]) -> str:
    """The fields' texts in order, with a blank line between them. Blank ones are left out."""
    texts = (text_of(row, field) for field in fields)
    document = "\n\n".join(text for text in texts if text and not text.isspace())
    if len(document) > records.MAX_ROW_CHARACTERS:
        raise too_long()
    return document


def text_of(row: Mapping[str, Any], field: str) -> str:
    """A null is empty text: that is how an empty cell comes out of most tools."""
    text = pick(row, field)
    if text is None:
        return ""
    if isinstance(text, bytes):  # older Parquet writers do not mark their strings as such
        text = text.decode(errors="surrogateescape")
    if not isinstance(text, str):
        inner = _field_names({field: text})[1:]
        fix = f"Name a field inside it, such as {inner[-1]!r}." if inner else "Fix or remove the row."
        raise BadRow(f"the field {field!r} holds {str(text)[:40]}, not a string. {fix}")
    check_characters(text)
    return text


def check_characters(value: object) -> None:
    """Refuse a string, at any depth, with bytes that did not decode or with half of an escaped pair."""
    if isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            check_characters(member)
    elif isinstance(value, str) and not value.isascii() and (found := _SURROGATE.search(value)):
        code, near = ord(found.group()), value[max(0, found.start() - 20) : found.start()]
        line = value.count("\n", 0, found.start()) + 1
        where = f"after {near!r}" + (f", in line {line} of the text" if line > 1 else "")
        if 0xDC80 <= code <= 0xDCFF:
            raise BadRow(
                f"the byte 0x{code - 0xDC00:02x} ({where}) is not UTF-8, or not in the encoding given. "
                f"Save the file as UTF-8, or set {setting('encoding')} to its encoding, such as cp1252."
            )
        raise BadRow(f"\\u{code:04x} ({where}) is half of a surrogate pair, which is no character. Fix or remove it.")


def missing_field(field: str, row: Mapping[str, Any]) -> BadRow:
    names = _field_names(row)
    listed = ", ".join(repr(name[:60]) for name in names[:30]) + (", ..." if len(names) > 30 else "")
    return BadRow(
        f"there is no field {field!r}. The fields here are: {listed or 'none'}. "
        "Name the right one with --field (in a recipe, data.fields)."
    )


def _field_names(row: Mapping[str, Any], levels: int = 3) -> list[str]:
    names = []
    for name, value in row.items():
        names.append(name)
        inner = {"0": value[0]} if isinstance(value, list) and value else value
        if isinstance(inner, Mapping) and levels > 1:
            names += [f"{name}.{below}" for below in _field_names(inner, levels - 1)]
    return names
