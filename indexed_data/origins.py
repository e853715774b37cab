"""A dataset's `.origins` file, which has the source file and the line of each document."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from indexed_data.description import Description, LineSpan

ORIGIN = np.dtype([("source", "<u4"), ("line", "<u8")])
"""`source` is an index into the description's `sources`."""


def lines_before(spans: Iterable[LineSpan]) -> Iterator[int]:
    """Yields, for consecutive shards, how many lines of the file that each continues are in the earlier ones."""
    carried = 0
    for span in spans:
        yield carried if span.continues is not None else 0
        carried = span.lines + (carried if span.is_inside_one else 0)


def sources_of(
    origins: np.ndarray, described: Description, before: int | None = None, names: Sequence[str] = ()
) -> list[dict[str, Any]]:
    """Returns each document's `file` and `line`. The line is None if it counts from an unknown place in the file."""
    found = []
    for source, line in origins.tolist():
        if source == described.line_span.continues:
            line = None if before is None else before + line
        found.append({"file": names[source] if names else described.sources[source].path, "line": line})
    return found
