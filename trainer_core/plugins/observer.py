"""An observer watches a run from rank 0."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from trainer_core.plugins.backend import Layout
from trainer_core.recipe import options, schema

Record = Mapping[str, Any]
"""One line of `metrics.jsonl`."""


@dataclass(frozen=True, kw_only=True)
class Run:
    recipe: schema.Recipe
    folder: Path
    id: str
    """The same in every launch of one run."""
    layout: Layout
    start_step: int
    """Steps done before this launch. Records of later steps, from an earlier launch, are void."""
    is_new_branch: bool = False
    """Whether this launch starts from another run's checkpoint, so that no earlier record stands."""
    total_steps: int
    summary: Sequence[str]
    """Lines that describe the model, data and engine."""
    counts: Mapping[str, int] = field(default_factory=dict)
    """`parameters`, `trained_parameters`, `train_rows` (in an epoch), `valid_rows` and `steps`."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The recipe by dotted key, with no secrets, and the counts as `count.NAME`."""
    records: Callable[[], Iterable[Record]] = tuple
    """Reads `metrics.jsonl`. At the start it holds the earlier launches' records that still stand."""
    best: dict[str, float] = field(default_factory=dict)
    """Each validation split's scores at its lowest loss so far, as in `best/valid/loss` and `best/valid/step`."""

    def keeps(self, step: int) -> bool:
        """Whether an earlier launch's record of `step` still stands."""
        return self.start_step > 0 and step <= self.start_step and not self.is_new_branch


@dataclass(frozen=True, kw_only=True)
class Result:
    folder: Path
    step: int
    finished: bool
    """Whether the run has reached its length, or `eval.patience`, and `model/` is written."""
    signal: int | None = None
    """The signal that stopped it."""
    best_step: int | None = None
    """With the lowest validation loss."""
    model_step: int | None = None
    """The step whose weights are in `model/`."""
    merged: bool = False
    """Whether `merged/` is written too, because the adapter in `model/` alone would not behave as trained."""
    summary: Sequence[str] = field(default=(), compare=False, repr=False)
    """The lines that end a finished run: its validation scores before and after training, and commands to try next."""

    @property
    def model(self) -> Path:
        """The folder to serve, once the run has finished."""
        return self.folder / ("merged" if self.merged else "model")


class Observer:
    """Subclass it and mark methods with `@hookimpl`."""

    Options: ClassVar[type[options.Options]] = options.Options
    """Its part of the recipe, `observers.NAME`."""
    on_by_default: ClassVar[bool] = False

    def __init__(self, options: Any) -> None:
        self.options = options

    def close(self) -> None:
        """Called last, also after a failure."""
