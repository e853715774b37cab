"""`metrics.jsonl`: one object a line, and each step once."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from trainer_core.api import Observer, Record, Run, hookimpl
from trainer_core.errors import RunError


class MetricsFile(Observer):
    on_by_default = True
    _file: BinaryIO | None = None

    @hookimpl
    def trainer_run_started(self, run: Run) -> None:
        path = run.folder / "metrics.jsonl"
        if path.exists():
            _cut_void_records(path, run)
        self._file = path.open("ab")

    @hookimpl
    def trainer_step_finished(self, record: Record, logged: bool) -> None:
        if logged:
            self.trainer_eval_finished(record)

    @hookimpl
    def trainer_eval_finished(self, record: Record) -> None:
        assert self._file is not None
        try:
            self._file.write(json.dumps(dict(record)).encode() + b"\n")
            self._file.flush()
        except OSError as error:
            raise RunError(f"cannot write {self._file.name}: {error.strerror}; make room, and launch again") from None

    def close(self) -> None:
        if self._file is not None:
            with suppress(OSError):
                self._file.close()


def _cut_void_records(path: Path, run: Run) -> None:
    """Records of steps that will be taken again move to the logs."""
    with path.open("r+b") as file:
        end = position = 0
        for line in file:
            position += len(line)
            with suppress(ValueError, KeyError, TypeError):
                if not run.keeps(json.loads(line)["step"]) or not line.endswith(b"\n"):
                    break
                end = position
        file.seek(end)
        if void := file.read():
            with (run.folder / "logs" / "void-metrics.jsonl").open("ab") as kept:
                kept.write(void.rstrip(b"\n") + b"\n")
            os.ftruncate(file.fileno(), end)
