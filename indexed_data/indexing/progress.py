"""The progress bar: bytes read, tokens written and time left."""

import io
import math
import sys
from typing import Any

from tqdm import tqdm

from indexed_data.streams import tell

_LOG_EVERY_SECONDS = 60


class _AsLines(io.StringIO):
    """Writes each update of the bar as a new line, for log files, where a bar cannot be redrawn."""

    def write(self, text: str) -> int:
        if text.strip():
            tell(text.strip())
        return len(text)


def byte_bar(label: str, total: int | None, initial: int = 0) -> tqdm:
    every = _LOG_EVERY_SECONDS
    style: dict[str, Any] = (
        {"delay": 1, "smoothing": 0.05, "dynamic_ncols": True}
        if sys.stderr.isatty()
        else {"file": _AsLines(), "ncols": 0, "delay": every, "mininterval": every, "maxinterval": math.inf}
    )
    return tqdm(desc=label, total=total, initial=initial, unit="B", unit_scale=True, leave=False, miniters=1, **style)
