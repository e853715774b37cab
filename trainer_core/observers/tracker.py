"""What experiment trackers share: each record is sent once, from a thread, and a failure never stops training."""

import json
import os
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, ClassVar, Self

from pydantic import model_validator

from trainer_core.api import (
    Observer,
    Options,
    Record,
    Run,
    hookimpl,
    how_to_install,
    text_without_secrets,
    warn,
    write_whole,
)

_RECORDS_AT_ONCE = 50
_PAUSE, _PAUSE_AFTER_FAILURE, _LAST_WAIT = 1.0, 60.0, 120.0


class TrackerOptions(Options):
    project: str = "envtrainer"
    """The W&B project or MLflow experiment that the run is logged to. If the recipe leaves it out, `WANDB_PROJECT` or
    `MLFLOW_EXPERIMENT_NAME` overrides the default for its own tracker."""
    run_name: str | None = None
    """The run's name in the tracker. The default is the name of the run folder, or for W&B the value of `WANDB_NAME` if
    that is set."""

    client: ClassVar[str]
    client_variables: ClassVar[Mapping[str, str]] = {}

    variables_for: ClassVar[Mapping[str, str]] = {}
    """Maps a key to the client's environment variable, whose value is used if the recipe leaves that key out."""

    @model_validator(mode="before")
    @classmethod
    def _from_variables(cls, given: Any) -> Any:
        found = {key: os.environ[name] for key, name in cls.variables_for.items() if os.environ.get(name)}
        return found | (given or {}) if isinstance(given, dict | None) else given

    @model_validator(mode="after")
    def _client_is_ready(self) -> Self:
        if find_spec(self.client) is None:
            raise ValueError(missing_client(self.client))
        # Now, while the recipe is checked: the environment must not change once a rank's threads run.
        for name, value in self.client_variables.items():
            os.environ.setdefault(name, value)
        return self


def missing_client(name: str) -> str:
    return f"{name} is not installed; {how_to_install(name)}"


def section_of(record: Record) -> str:
    return str(record.get("split", "train"))


def scalars(record: Record) -> dict[str, float]:
    """A record's numbers, under names such as `train/loss` and `valid/loss`."""
    numbers = {name: value for name, value in record.items() if isinstance(value, int | float) and name != "step"}
    return {f"{section_of(record)}/{name}": float(value) for name, value in numbers.items()}


class Tracker(Observer, ABC):
    """An observer that sends records to a tracker. All abstract methods but `destination` run on its own thread."""

    name: ClassVar[str]
    is_buffered = False
    """Whether a kill can lose what has been sent, until `disconnect`. The next launch then sends it again."""

    def __init__(self, options: Any) -> None:
        super().__init__(options)
        self._waiting: deque[Record] = deque()
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None
        self._ended_well = False
        self._last_steps: dict[str, int] | None = None

    @abstractmethod
    def connect(self, run: Run) -> None:
        """Open the tracker's run for `run.id`, making it if need be."""

    @abstractmethod
    def send(self, records: Sequence[Record], sent_before: int) -> None: ...

    @abstractmethod
    def summarise(self, best: Mapping[str, float]) -> None: ...

    @abstractmethod
    def disconnect(self, ended_well: bool) -> None: ...

    @abstractmethod
    def destination(self, run: Run) -> str:
        """Names where the records go. Another destination gets all of them again."""

    @hookimpl
    def trainer_run_started(self, run: Run) -> None:
        self._cursor_file, self._cursor = run.folder / "logs" / f"{self.name}-sent.json", {}
        with suppress(OSError, ValueError):
            self._cursor = json.loads(self._cursor_file.read_bytes())
        destination = text_without_secrets(self.destination(run))
        if not isinstance(self._cursor, dict) or text_without_secrets(str(self._cursor.get("to"))) != destination:
            self._cursor = {"to": destination, "count": 0, "last_steps": {}}
        self._last_steps = dict(self._cursor["last_steps"])
        # What an earlier launch logged and did not send, because the tracker was off or down.
        for record in run.records():
            self._offer(record)
        self._thread = threading.Thread(target=self._work, args=(run,), name=self.name, daemon=True)
        self._thread.start()

    @hookimpl
    def trainer_step_finished(self, record: Record, logged: bool) -> None:
        if logged:
            self._offer(record)

    @hookimpl
    def trainer_eval_finished(self, record: Record) -> None:
        self._offer(record)

    @hookimpl
    def trainer_run_finished(self) -> None:
        self._ended_well = True

    def close(self) -> None:
        self._closing.set()
        if self._thread is not None:
            self._thread.join(_LAST_WAIT)
            if self._waiting:
                warn(f"{self.name} has not received the last {len(self._waiting):,} records; they are in metrics.jsonl")

    def _offer(self, record: Record) -> None:
        # A tracker cannot forget, so steps that are repeated after a crash keep their first values there.
        if self._last_steps is not None and record["step"] > self._last_steps.get(section_of(record), -1):
            self._waiting.append(record)

    def _work(self, run: Run) -> None:
        connected, failing, summarised = False, False, None
        while True:
            is_last = self._closing.is_set()
            try:
                if not connected:
                    self.connect(run)
                    connected = True
                self._send_waiting()
                if (best := run.best.copy()) and best != summarised:
                    self.summarise(best)
                    summarised = best
                if is_last:
                    self.disconnect(self._ended_well)
                    write_whole(self._cursor_file, json.dumps(self._cursor))
                failing = False
            except Exception as error:
                if not failing:
                    warn(f"{self.name} failed ({type(error).__name__}: {error}); training continues")
                failing = True
            if is_last:
                return
            self._closing.wait(_PAUSE_AFTER_FAILURE if failing else _PAUSE)

    def _send_waiting(self) -> None:
        while records := [self._waiting[index] for index in range(min(len(self._waiting), _RECORDS_AT_ONCE))]:
            self.send(records, self._cursor["count"])
            for record in records:
                self._waiting.popleft()
                self._cursor["last_steps"][section_of(record)] = record["step"]
            self._cursor["count"] += len(records)
            if not self.is_buffered:
                write_whole(self._cursor_file, json.dumps(self._cursor))
