"""Options for reading raw files, for what cannot be detected from their names and first bytes."""

import codecs
import io
from dataclasses import dataclass

from indexed_data.errors import DataError

FORMATS = ("jsonl", "json", "csv", "tsv", "text", "parquet", "arrow")
TEXT_UNITS = ("file", "line", "paragraph")


@dataclass(frozen=True)
class ReadOptions:
    field: str | tuple[str, ...] = "text"  # several make one document together
    text_unit: str = "file"
    format: str | None = None
    encoding: str | None = None
    separator: str | None = None
    header_line: int | None = None
    quotes: bool = True

    @property
    def fields(self) -> tuple[str, ...]:
        return (self.field,) if isinstance(self.field, str) else self.field

    def __post_init__(self) -> None:
        if self.text_unit not in TEXT_UNITS:
            raise DataError(f"The text unit {self.text_unit!r} is unknown. Use one of: {', '.join(TEXT_UNITS)}.")
        if self.format not in (None, *FORMATS):
            raise DataError(f"The format {self.format!r} is unknown. Use one of: {', '.join(FORMATS)}.")
        if self.separator in ("tab", "\\t"):  # a real tab is hard to type
            object.__setattr__(self, "separator", "\t")
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise DataError(f"{self.separator!r} cannot separate cells. Give one character, such as ';', or `tab`.")
        if self.header_line is not None and self.header_line < 1:
            raise DataError(f"There is no line {self.header_line} for the header to be on. The first line is 1.")
        if self.encoding is not None:
            try:
                io.TextIOWrapper(io.BytesIO(), self.encoding)  # unlike a look-up, this refuses `hex` and `zlib`
                object.__setattr__(self, "encoding", codecs.lookup(self.encoding).name)
            except (LookupError, ValueError):
                raise DataError(
                    f"The encoding {self.encoding!r} is unknown. Use a name such as cp1252, gb18030 or utf-16-le."
                ) from None


def setting(name: str) -> str:
    """Name an option in a message, both as a flag and as a recipe key, because the user may have set either."""
    return f"--{name.replace('_', '-')} (in a recipe, data.{name})"
