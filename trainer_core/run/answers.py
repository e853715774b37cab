"""A run's `answers.jsonl`: the answers that the model generated at each validation, one per line."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer_core.errors import RunError
from trainer_core.run.mirror import open_record
from trainer_core.stores import Location, store_path

FILE = "answers.jsonl"
_TYPES = {"step": int} | dict.fromkeys(("split", "prompt", "expected", "answer"), str)


def as_lines(answers: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(answer, ensure_ascii=False) + "\n" for answer in answers)


def append_answers(folder: Path, step: int, answers: Iterable[Mapping[str, Any]]) -> None:
    try:
        with (folder / FILE).open("a", encoding="utf-8", errors="replace") as file:
            file.write(as_lines({"step": step, **answer} for answer in answers))
    except OSError as error:
        raise RunError(f"cannot write {folder / FILE}: {error.strerror}; make room, and launch again") from None


def answer_in(line: bytes) -> dict[str, Any] | None:
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        answer: dict[str, Any] = json.loads(line)
        has_verdict = isinstance(answer["correct"], bool | None)  # None if the row has no expected answer
        if has_verdict and all(type(answer[name]) is kind for name, kind in _TYPES.items()):
            return answer
    return None


def read_answers(folder: Location) -> Iterator[dict[str, Any]]:
    with open_record(store_path(folder), FILE) as file:
        yield from filter(None, map(answer_in, file))
