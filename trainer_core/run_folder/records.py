"""Reading a run's `metrics.jsonl`, also while it is being written."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

_NUMBERS = ("loss", "lr", "grad_norm", "tokens", "tokens_per_s", "peak_memory")
_TYPES: dict[str, Any] = {"kind": str, "split": str, "skipped": bool} | dict.fromkeys(_NUMBERS, int | float | None)


def record_in(line: bytes) -> dict[str, Any] | None:
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        record: dict[str, Any] = json.loads(line)
        typed = all(isinstance(record[name], kind) for name, kind in _TYPES.items() if name in record)
        if typed and type(record["step"]) is int and 0 <= record["step"] < 2**53 and "loss" in record:
            return record
    return None


def read_records(folder: Path, notice: Callable[[str], None] = lambda _: None) -> Iterator[dict[str, Any]]:
    path, bad = folder / "metrics.jsonl", []
    with suppress(FileNotFoundError), path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if (record := record_in(line)) is not None:
                yield record
            elif line.endswith(b"\n") and line.strip():
                bad.append(number)
    if bad:
        more = f", and so are {len(bad) - 1:,} more" * (len(bad) > 1)
        notice(f"note: line {bad[0]} of {path} is no record, and is left out{more}")
