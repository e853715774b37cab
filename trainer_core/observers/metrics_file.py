"""`metrics.jsonl`: one object a line, and each step once."""

import json
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from indexed_data.streams import tell
from trainer_core.api import Observer, Record, Run, hookimpl
from trainer_core.errors import RunError
from trainer_core.files import publish, scratch_beside
from trainer_core.run_folder.records import record_in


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
    """Records of steps that will be taken again move to the logs, and so do lines that are no records."""
    scratch, void_path = scratch_beside(path), run.folder / "logs" / "void-metrics.jsonl"
    void, garbled = [], []
    with path.open("rb") as file, scratch.open("wb") as kept:
        for number, line in enumerate(file, 1):
            if (record := record_in(line)) and run.keeps(record["step"]):
                kept.write(line.rstrip() + b"\n")
            else:
                void.append(line.rstrip() + b"\n")
                garbled += [number] * (record is None and line.endswith(b"\n"))
    if void:
        with void_path.open("ab") as file:
            file.writelines(void)
    publish(scratch, path)
    if garbled:
        tell(f"note: line {garbled[0]} of {path} was no record, and is now in {void_path}")
