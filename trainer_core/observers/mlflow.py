"""MLflow, in a local store unless a tracking address is given."""

import os
import re
import shutil
import time
from collections.abc import Mapping, Sequence
from typing import Any

from trainer_core.api import Record, Run, warn
from trainer_core.observers.tracker import Tracker, TrackerOptions, scalars

_RUN_TAG = "envtrainer_run"
# A hidden file is not uploaded, so the bucket never gets a database in the middle of a transaction.
_FILE, _OPEN_FILE = "mlflow.db", ".mlflow.db"
_MOST_METRICS, _LONGEST_VALUE = 1000, 6000


class MLflowOptions(TrackerOptions):
    client = "mlflow"
    client_variables = {"MLFLOW_DISABLE_TELEMETRY": "true"}
    variables_for = {"project": "MLFLOW_EXPERIMENT_NAME"}

    tracking_uri: str | None = None
    """The address of the MLflow server or store. The default is `MLFLOW_TRACKING_URI`, or else the file `mlflow.db`
    beside the run folder. A run in a bucket keeps that file inside its folder."""


class MLflow(Tracker):
    Options = MLflowOptions
    options: MLflowOptions
    name = "mlflow"
    _client: Any
    _id: str
    _refused: frozenset[str] = frozenset()

    def destination(self, run: Run) -> str:
        return f"{_FILE if self._is_in_bucket(run) else self._address(run)} {self.options.project}"

    def connect(self, run: Run) -> None:
        from mlflow import MlflowClient

        self.is_buffered, self._folder = self._is_in_bucket(run), run.folder
        if self.is_buffered and (run.folder / _FILE).exists():
            shutil.copyfile(run.folder / _FILE, run.folder / _OPEN_FILE)
        self._client = client = MlflowClient(self._address(run))
        known = client.get_experiment_by_name(self.options.project)
        experiment = known.experiment_id if known else client.create_experiment(self.options.project)
        earlier = client.search_runs([experiment], f"tags.{_RUN_TAG} = '{run.id}'")
        name = self.options.run_name or run.folder.resolve().name
        found = earlier[0] if earlier else client.create_run(experiment, tags={_RUN_TAG: run.id}, run_name=name)
        self._id = found.info.run_id
        client.update_run(self._id, status="RUNNING")
        self._record_settings(dict(run.settings), found.data.params)

    def send(self, records: Sequence[Record], sent_before: int) -> None:
        self._log([(name, value, record["step"]) for record in records for name, value in scalars(record).items()])

    def summarise(self, best: Mapping[str, float]) -> None:
        self._log([(name, value, int(best.get("best/valid/step", 0))) for name, value in best.items()])

    def disconnect(self, ended_well: bool) -> None:
        self._client.set_terminated(self._id, "FINISHED" if ended_well else "FAILED")
        if self.is_buffered:
            (self._folder / _OPEN_FILE).replace(self._folder / _FILE)

    @property
    def _given(self) -> str | None:
        return self.options.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")

    def _is_in_bucket(self, run: Run) -> bool:
        return bool(run.url) and not self._given

    def _address(self, run: Run) -> str:
        file = run.folder / _OPEN_FILE if run.url else run.folder.resolve().parent / _FILE
        return self._given or f"sqlite:///{file}"

    def _record_settings(self, settings: Mapping[str, Any], recorded: Mapping[str, str]) -> None:
        from mlflow.entities import Param

        texts = {_allowed(key): str(value)[:_LONGEST_VALUE] for key, value in settings.items()}
        self._client.log_batch(self._id, params=[Param(key, texts[key]) for key in texts if key not in recorded])
        # A parameter cannot be changed, and a continued run may have another engine or length.
        for key, text in texts.items():
            if recorded.get(key, text) != text:
                self._client.set_tag(self._id, f"changed.{key}", text)

    def _log(self, points: Sequence[tuple[str, float, int]]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = [Metric(_allowed(name), value, now, step) for name, value, step in points]
        for start in range(0, len(metrics), _MOST_METRICS):
            batch = [metric for metric in metrics[start : start + _MOST_METRICS] if metric.key not in self._refused]
            if self._refusal_of(batch):
                self._log_by_name(batch)

    def _log_by_name(self, metrics: list[Any]) -> None:
        """Logs each metric separately, so that one name that the server rejects does not block the others."""
        for name in dict.fromkeys(metric.key for metric in metrics):
            if refusal := self._refusal_of([metric for metric in metrics if metric.key == name]):
                self._refused |= {name}
                warn(f"mlflow refuses the metric {name} ({refusal}); it is in metrics.jsonl alone")

    def _refusal_of(self, metrics: list[Any]) -> str | None:
        from mlflow.exceptions import MlflowException

        try:
            self._client.log_batch(self._id, metrics=metrics, synchronous=True)
        except MlflowException as error:
            if error.error_code != "INVALID_PARAMETER_VALUE":
                raise
            return str(error)
        return None


def _allowed(name: str) -> str:
    """Returns a name that MLflow accepts. Its names are also paths, of at most 250 characters."""
    parts = re.sub(r"[^\w./ -]", "_", name).split("/")
    plain = "/".join(re.sub(r"^\.+", lambda dots: "_" * len(dots[0]), part) for part in parts if part)
    return plain if len(plain) <= 240 else f"{plain[:120]}...{plain[-117:]}"
