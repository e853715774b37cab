"""Reading a run's `metrics.jsonl`, also while it is being written."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any


def read_records(folder: Path) -> Iterator[dict[str, Any]]:
    with suppress(FileNotFoundError), (folder / "metrics.jsonl").open("rb") as file:
        for line in file:
            with suppress(ValueError):
                yield json.loads(line)
