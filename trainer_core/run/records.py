"""A run's `metrics.jsonl`, which may be read while it is being written."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from indexed_data.streams import tell
from trainer_core.files import publish, scratch_beside
from trainer_core.plugins.progress import is_lowest
from trainer_core.run import answers
from trainer_core.run.mirror import open_record
from trainer_core.stores import Location, store_path

_NUMBERS = ("loss", "lr", "grad_norm", "tokens", "tokens_per_s", "peak_memory", "exact_match", "score")
_TYPES: dict[str, Any] = {"kind": str, "split": str, "skipped": bool} | dict.fromkeys(_NUMBERS, int | float | None)


def record_in(line: bytes) -> dict[str, Any] | None:
    with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
        record: dict[str, Any] = json.loads(line)
        typed = all(isinstance(record[name], kind) for name, kind in _TYPES.items() if name in record)
        whole = "split" in record if record.get("kind") == "benchmark" else "loss" in record
        if typed and whole and type(record["step"]) is int and 0 <= record["step"] < 2**53:
            return record
    return None


def read_records(folder: Location, notice: Callable[[str], None] = lambda _: None) -> Iterator[dict[str, Any]]:
    path, bad = store_path(folder) / "metrics.jsonl", []
    with open_record(path.parent, path.name) as file:
        for number, line in enumerate(file, 1):
            if (record := record_in(line)) is not None:
                yield record
            elif line.endswith(b"\n") and line.strip():
                bad.append(number)
    if bad:
        more = f", along with {len(bad) - 1:,} more" if len(bad) > 1 else ""
        notice(f"note: line {bad[0]} of {path} is not a valid record, and is left out{more}")


def cut_void_records(folder: Path, keeps: Callable[[int], bool]) -> None:
    """Moves the records of steps that will be repeated, and any invalid lines, to files in `logs/`."""
    _cut(folder / "metrics.jsonl", record_in, keeps)
    _cut(folder / answers.FILE, answers.answer_in, keeps)


def _cut(path: Path, read: Callable[[bytes], dict[str, Any] | None], keeps: Callable[[int], bool]) -> None:
    if not path.exists():
        return
    scratch, void_path = scratch_beside(path), path.parent / "logs" / f"void-{path.name}"
    void, garbled = [], []
    with path.open("rb") as file, scratch.open("wb") as kept:
        for number, line in enumerate(file, 1):
            if (record := read(line)) and keeps(record["step"]):
                kept.write(line.rstrip() + b"\n")
            else:
                void.append(line.rstrip() + b"\n")
                if record is None and line.endswith(b"\n"):
                    garbled.append(number)
    if void:
        with void_path.open("ab") as file:
            file.writelines(void)
    publish(scratch, path)
    if garbled:
        tell(f"note: line {garbled[0]} of {path} was not a valid record, and is now in {void_path}")


def new_best(best: Mapping[str, float], record: Mapping[str, Any]) -> dict[str, float]:
    """The scores of a validation, under names such as `best/valid/loss`, if its loss is the lowest so far."""
    split = record.get("split", "")
    if not split.startswith("valid") or not is_lowest(record.get("loss"), best.get(f"best/{split}/loss")):
        return {}
    return {f"best/{split}/{name}": value for name, value in record.items() if isinstance(value, int | float)}
