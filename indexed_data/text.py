"""Turning a user's bytes into text, however the file was saved."""

import io
from pathlib import Path

from charset_normalizer.utils import identify_sig_or_bom

BYTE_ORDER_MARK = "\ufeff"
# The codecs that drop the mark. The library knows UTF-7's too, but that is ordinary text in any other encoding.
_CODECS = {"utf_8": "utf-8-sig", "utf_16": "utf-16", "utf_32": "utf-32"}


def encoding_of(head: bytes, default: str | None = None) -> str:
    """The encoding that a file's byte-order mark names. Nothing is guessed, since a wrong guess would go unnoticed."""
    return _CODECS.get(identify_sig_or_bom(head)[0] or "", default or "utf-8")


def read_text(path: Path, errors: str = "strict") -> str:
    content = path.read_bytes()
    return io.TextIOWrapper(io.BytesIO(content), encoding_of(content), errors).read()
