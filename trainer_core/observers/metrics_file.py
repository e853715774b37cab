"""Writes `metrics.jsonl`, with one JSON object per line and each step once."""

import json
from contextlib import suppress
from typing import BinaryIO

from trainer_core.api import Observer, Record, Run, RunError, hookimpl


class MetricsFile(Observer):
    on_by_default = True
    _file: BinaryIO | None = None

    @hookimpl
    def trainer_run_started(self, run: Run) -> None:
        self._file = (run.folder / "metrics.jsonl").open("ab")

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
