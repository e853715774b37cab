"""TensorBoard scalars, each step once."""

import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer_core.api import Observer, Record, Run, hookimpl
from trainer_core.errors import RunError


class TensorBoard(Observer):
    on_by_default = True
    _writer: Any = None

    @hookimpl
    def trainer_run_started(self, run: Run) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._folder = run.folder / "tensorboard"
        self._folder.mkdir(exist_ok=True)
        for path in self._folder.glob("events.out.tfevents.*"):
            _cut_void_events(path, run)
        self._writer = RecordWriter((self._folder / f"events.out.tfevents.{time.time():.6f}").open("wb"))
        self._write(file_version="brain.Event:2")
        # A TensorBoard that is already showing the void steps drops them on this.
        self._write(step=run.start_step + bool(run.start_step), session_log=SessionLog(status=SessionLog.START))

    @hookimpl
    def trainer_step_finished(self, record: Record, logged: bool) -> None:
        if logged:
            self._add("train", record)

    @hookimpl
    def trainer_eval_finished(self, record: Record) -> None:
        self._add(record["split"], record)

    def close(self) -> None:
        if self._writer is not None:
            with suppress(OSError):
                self._writer.close()

    def _add(self, section: str, record: Record) -> None:
        numbers = {name: v for name, v in record.items() if isinstance(v, int | float) and name != "step"}
        values = [{"tag": f"{section}/{name}", "simple_value": float(value)} for name, value in numbers.items()]
        self._write(step=record["step"], summary={"value": values})

    def _write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        try:
            self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
            self._writer.flush()
        except OSError as error:
            raise RunError(f"cannot write in {self._folder}: {error.strerror}; make room, and launch again") from None


def _cut_void_events(path: Path, run: Run) -> None:
    kept = 0
    for end, event in _events(path.read_bytes()):
        if event.HasField("summary") and not run.keeps(event.step):
            break
        kept = end
    with path.open("r+b") as file:
        file.truncate(kept)


def _events(data: bytes) -> Iterator[tuple[int, Any]]:
    """Each whole event and the byte at which it ends. A record is its length, a checksum, the event and a checksum."""
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    start = 0
    with suppress(struct.error, DecodeError):
        while (end := start + 16 + struct.unpack_from("<Q", data, start)[0]) <= len(data):
            yield end, Event.FromString(data[start + 12 : end - 4])
            start = end
