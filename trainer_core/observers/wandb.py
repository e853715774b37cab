"""Weights & Biases, offline unless the recipe says otherwise."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from trainer_core.api import Record, Run, hookimpl, warn
from trainer_core.observers.tracker import Tracker, TrackerOptions, scalars


class WandbOptions(TrackerOptions):
    client = "wandb"
    client_variables = {"WANDB_ERROR_REPORTING": "false"}
    variables_for = {"project": "WANDB_PROJECT", "run_name": "WANDB_NAME"}

    entity: str | None = None
    """The W&B team or user that owns the project."""
    offline: bool = True
    """If true, W&B writes only to the run folder, and you can upload the run later with `wandb sync`. If false, it
    uploads during training, with the account from `wandb login`."""


class WeightsAndBiases(Tracker):
    Options = WandbOptions
    options: WandbOptions
    name = "wandb"
    _run: Any

    def destination(self, run: Run) -> str:
        return f"{self.options.entity}/{self.options.project}/{self._mode}"

    @property
    def _mode(self) -> Literal["online", "offline", "disabled"]:
        """The W&B mode. Environment variables can turn uploads off, but never on."""
        asked = os.environ.get("WANDB_MODE", "").lower()
        if asked == "disabled" or os.environ.get("WANDB_DISABLED", "").lower() in ("true", "1"):
            return "disabled"
        return "offline" if self.options.offline or asked in ("offline", "dryrun") else "online"

    @hookimpl
    def trainer_run_started(self, run: Run) -> None:
        if self._mode == "disabled":
            warn("wandb is disabled by the environment; a later launch with it enabled sends the missed records")
        else:
            super().trainer_run_started(run)

    def connect(self, run: Run) -> None:
        import wandb

        self.is_buffered = self._mode == "offline"
        # It would otherwise record the command line, the terminal and the git diff, any of which may hold a key.
        settings = wandb.Settings(console="off", x_disable_meta=True, disable_git=True, save_code=False, quiet=True)
        self._run = wandb.init(
            entity=self.options.entity,
            project=self.options.project,
            name=self.options.run_name or run.folder.resolve().name,
            id=run.id,
            resume=None if self._mode == "offline" else "allow",
            mode=self._mode,
            dir=run.folder,
            reinit="create_new",
            settings=settings,
        )
        self._run.config.update(dict(run.settings), allow_val_change=True)
        self._run.define_metric("*", step_metric="step")

    def send(self, records: Sequence[Record], sent_before: int) -> None:
        # Its own step counts rows, and must only grow: a training step may have several, one for each split.
        for row, record in enumerate(records, sent_before):
            self._run.log({"step": record["step"], **scalars(record)}, step=row, commit=True)

    def summarise(self, best: Mapping[str, float]) -> None:
        self._run.summary.update(dict(best))

    def disconnect(self, ended_well: bool) -> None:
        self._run.finish(exit_code=0 if ended_well else 1)
