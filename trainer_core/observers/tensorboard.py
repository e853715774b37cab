"""TensorBoard scalars, each step once, and the recipe as text."""

import struct
import textwrap
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import Field

from trainer_core.api import Observer, Options, Record, Run, hookimpl, warn
from trainer_core.observers.tracker import scalars

# A name becomes one folder.
_Name = Annotated[str, Field(pattern=r"^[^/.][^/]*$")]


class TensorBoardOptions(Options):
    project: _Name | None = None
    """The name of a folder inside the run's `tensorboard/` folder to write the events to. TensorBoard names a run by
    its folder, so this becomes part of the name that it shows."""
    run_name: _Name | None = None
    """The run's name in TensorBoard. It becomes a folder inside `tensorboard/`, or inside the folder of `project` if
    that is set."""


class TensorBoard(Observer):
    Options = TensorBoardOptions
    options: TensorBoardOptions
    on_by_default = True
    _writer: Any = None

    @hookimpl
    def trainer_run_started(self, run: Run) -> None:
        self._best = run.best
        with self._giving_up_on_failure():
            self._open(run)
            settings = textwrap.indent(yaml.safe_dump(dict(run.settings), sort_keys=False), "    ")
            text = {"dtype": "DT_STRING", "string_val": [settings.encode()]}
            value = {"tag": "recipe", "tensor": text, "metadata": {"plugin_data": {"plugin_name": "text"}}}
            self._write(step=run.start_step + bool(run.start_step), summary={"value": [value]})

    @hookimpl
    def trainer_step_finished(self, record: Record, logged: bool) -> None:
        if logged:
            self.trainer_eval_finished(record)

    @hookimpl
    def trainer_eval_finished(self, record: Record) -> None:
        if self._writer is not None:
            own = f"best/{record.get('split')}/"
            is_best = self._best.get(f"{own}step") == record["step"]
            better = {name: v for name, v in self._best.items() if is_best and name.rpartition("/")[0] == own[:-1]}
            values = [{"tag": tag, "simple_value": value} for tag, value in (scalars(record) | better).items()]
            with self._giving_up_on_failure():
                self._write(step=record["step"], summary={"value": values})

    def close(self) -> None:
        if self._writer is not None:
            with suppress(OSError):
                self._writer.close()
            self._writer = None

    def _open(self, run: Run) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder = Path(run.folder, "tensorboard", self.options.project or "", self.options.run_name or "")
        folder.mkdir(parents=True, exist_ok=True)
        for path in run.folder.glob("tensorboard/**/events.out.tfevents.*"):
            _cut_void_events(path, run)
        self._writer = RecordWriter((folder / f"events.out.tfevents.{time.time():.6f}").open("wb"))
        self._write(file_version="brain.Event:2")
        # This event makes a running TensorBoard drop the steps that will be repeated.
        self._write(step=run.start_step + bool(run.start_step), session_log=SessionLog(status=SessionLog.START))

    def _write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()

    @contextmanager
    def _giving_up_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            warn(f"tensorboard failed ({type(error).__name__}: {error}); training continues without it")
            self.close()


def _cut_void_events(path: Path, run: Run) -> None:
    kept = 0
    for end, event in _events(path.read_bytes()):
        if event.HasField("summary") and not run.keeps(event.step):
            break
        kept = end
    with path.open("r+b") as file:
        file.truncate(kept)


def _events(data: bytes) -> Iterator[tuple[int, Any]]:
    """Yields each complete event and the offset at which it ends.

    A record consists of its length, a checksum, the event and another checksum.
    """
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    start = 0
    with suppress(struct.error, DecodeError):
        while (end := start + 16 + struct.unpack_from("<Q", data, start)[0]) <= len(data):
            yield end, Event.FromString(data[start + 12 : end - 4])
            start = end
