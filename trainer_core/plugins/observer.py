"""An observer watches a run from rank 0."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from trainer_core.plugins.backend import Layout
from trainer_core.recipe import options, schema

Record = Mapping[str, Any]
"""One line of `metrics.jsonl`, as a mapping. [File formats](formats.md#metrics) lists its fields."""


@dataclass(frozen=True, kw_only=True)
class Run:
    """The description of a run that observers and the hooks on rank 0 receive."""

    recipe: schema.Recipe
    folder: Path
    """The run folder. For a run in a bucket, it is a local folder whose files are uploaded with each checkpoint."""
    url: str | None = None
    """The run folder's URL, if the run is in a bucket."""
    id: str
    """An identifier that is the same in every launch of the run."""
    layout: Layout
    """The devices, number of ranks and precision of this launch."""
    start_step: int
    """The number of steps done before this launch. An earlier launch's records of later steps no longer apply."""
    is_new_branch: bool = False
    """Whether this launch starts from another run's checkpoint, so that no earlier record applies."""
    total_steps: int
    """The planned length of the run, in steps."""
    summary: Sequence[str]
    """The lines that describe the model, data and engine at the start of the launch."""
    counts: Mapping[str, int] = field(default_factory=dict)
    """The run's sizes, under the keys `parameters`, `trained_parameters`, `train_rows` (in one epoch), `valid_rows` and
    `steps`."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The recipe's values by dotted key, without secrets, and the `counts` as `count.NAME`."""
    records: Callable[[], Iterable[Record]] = tuple
    """A function that reads `metrics.jsonl`. At the start of a launch, it gives the earlier records that still
    apply."""
    best: dict[str, float] = field(default_factory=dict)
    """Each validation split's scores at its lowest loss so far, under keys such as `best/valid/loss` and
    `best/valid/step`."""

    def keeps(self, step: int) -> bool:
        """Return whether an earlier launch's record of `step` still applies. It does not if this launch repeats the
        step."""
        return self.start_step > 0 and step <= self.start_step and not self.is_new_branch


@dataclass(frozen=True, kw_only=True)
class Result:
    """The outcome of a launch, which `EnvTrainer.fit` returns and `trainer_run_finished` receives."""

    folder: Path
    """The run folder. For a run in a bucket, this path spells its URL."""
    step: int
    """The last step that the run completed."""
    finished: bool
    """Whether the run has reached its length or run out of `eval.patience`, and `model/` is written."""
    signal: int | None = None
    """The number of the signal that stopped the run, if one did."""
    best_step: int | None = None
    """The step with the lowest validation loss, if the run was validated."""
    keeps_best: bool = field(default=False, compare=False)
    """Whether a finished run still has the checkpoint of `best_step`."""
    model_step: int | None = None
    """The step whose weights are in `model/`."""
    merged: bool = False
    """Whether `merged/` was written too, because the adapter in `model/` alone would not behave as it did in
    training."""
    summary: Sequence[str] = field(default=(), compare=False, repr=False)
    """The closing lines of a finished run: its validation scores before and after training, and commands to try
    next."""

    @property
    def model(self) -> Path:
        """The folder of the finished model: `merged/` if that was written, and otherwise `model/`."""
        return self.folder / ("merged" if self.merged else "model")


class Observer:
    """The base class of an observer, which receives a run's records on rank 0, as an experiment tracker does.

    Implement hooks such as `trainer_step_finished` as methods, and mark them with `@hookimpl`. See
    [Observers](../guides/plugins.md#observers).
    """

    Options: ClassVar[type[options.Options]] = options.Options
    """The class that defines the keys which a recipe may set under `observers.NAME`."""
    on_by_default: ClassVar[bool] = False
    """Whether the observer runs even if the recipe does not name it."""

    def __init__(self, options: Any) -> None:
        """Stores the validated instance of `Options` as `self.options`."""
        self.options = options

    def close(self) -> None:
        """Flush and release the observer's resources. It is called last, also after a failure."""
