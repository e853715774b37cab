"""A callback runs on every rank, around each step, and may keep state in the checkpoint."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from trainer_core.recipe import options

if TYPE_CHECKING:
    import torch
    from torch import nn

    from trainer_core.model.weights.slices import Slice
    from trainer_core.parallel.world import World
    from trainer_core.plugins.backend import Engine
    from trainer_core.plugins.progress import Progress
    from trainer_core.plugins.task import BatchSize, Task

T = TypeVar("T")


@dataclass(kw_only=True, slots=True)
class Step:
    """One training step. Every rank has the same values, and a callback that changes one must do so on every rank."""

    number: int
    """The first step of a run is 1."""
    lr: float
    """The learning rate. `before_step` may change it."""
    skip: bool = False
    """If `before_step` sets it, the step's rows are passed over and the weights stay as they are."""
    loss: float = math.nan
    grad_norm: float | None = None
    """None if no gradient was computed."""
    applied: bool = False
    """Whether the weights were updated. A step that is skipped, overflows or is a spike leaves them alone."""
    metrics: dict[str, Any] = field(default_factory=dict)
    """Numbers that `before_step` and `after_step` add to the step's line in `metrics.jsonl`."""

    # The built-in callbacks and the loop pass these to each other.
    batches: Sequence[Any] = ()
    size: BatchSize | None = None
    ceilings: tuple[float, float] | None = None
    """The highest loss and gradient norm at which the update is applied."""
    is_spike: bool = False
    has_signal: bool = True
    seconds: float = 0.0
    data_wait: float = 0.0
    record: dict[str, Any] = field(default_factory=dict)
    is_logged: bool = False


@dataclass(kw_only=True, slots=True)
class Trainer:
    """A run, as one of its ranks sees it."""

    task: Task
    """That of the current phase. `task.recipe` has the settings in force."""
    world: World
    engine: Engine
    model: nn.Module
    """For its structure. An engine may have cut up its parameters, so read those with `weights` or `full_weight`."""
    trained: Sequence[str]
    """The names of the parameters that train."""
    progress: Progress
    """Counters such as `step`, `updates` and `tokens`, and the last validation's `valid_loss`."""
    total_steps: int
    folder: Path
    notice: Callable[[str], None]
    """Shows the user a message. Only the first rank's is shown."""
    wants_stop: bool = False
    """Set it on any rank, and the run saves and stops at the end of the step."""

    # The built-in callbacks and the loop pass these to each other.
    is_stopping: bool = False
    ends_early: bool = False
    restart_at: int | None = None

    @property
    def has_finished(self) -> bool:
        step = self.progress.step
        return (self.ends_early or step >= self.total_steps) and step != self.restart_at

    def weights(self) -> list[Slice]:
        """This rank's slices of the weights that train: views of the fp32 master values, which must not be changed.

        The regions stay the same until the launch ends. No other rank takes part, and nothing is copied.
        """
        trained = set(self.trained)
        return [part for part in self.engine.weights() if part.name in trained and part.region.numel]

    def full_weight(self, name: str) -> torch.Tensor:
        """A copy of a whole weight that trains, in fp32 on this rank's device. Every rank must call it."""
        from trainer_core.model.weights.gathering import gather_whole

        return gather_whole(name, self.trained, self.weights(), self.world)

    def evaluate(self, fn: Callable[[nn.Module], T]) -> T:
        """`fn(model)` without gradients or dropout. Every rank must call it, and make as many forward passes."""
        from trainer_core.model.modes import evaluating

        with evaluating(self.model):
            return self.engine.evaluate(fn)


class Callback:
    """Override the events that you need. They are listed in the order in which they happen."""

    Options: ClassVar[type[options.Options]] = options.Options
    """Its part of the recipe, `callbacks.NAME`."""
    state_per_weight: ClassVar[float] = 0
    """How many fp32 numbers it keeps for each weight that trains, for the estimates of memory and disk space."""

    def __init__(self, options: Any) -> None:
        self.options = options

    def setup(self, trainer: Trainer) -> None:
        """Create the state of a new run. It is called at each launch, once the weights are loaded."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` returned, if the launch starts from a checkpoint that has it.

        A tensor comes back whole on the CPU, and a list of slices comes back as a `SavedSlices`.
        """

    def on_start(self, trainer: Trainer) -> None:
        """Before the launch's first step."""

    def before_step(self, trainer: Trainer, step: Step) -> None:
        """Before the step's forward passes."""

    def after_step(self, trainer: Trainer, step: Step) -> None:
        """After the update, and before the step's record is written. This is the place to change state."""

    def between_steps(self, trainer: Trainer, step: Step) -> None:
        """After the record is written, and before the step is validated or saved."""

    def on_evaluation(self, trainer: Trainer, split: str, scores: dict[str, float]) -> None:
        """After a held-out split is evaluated. Numbers that it adds to `scores` go into the record."""

    def state_dict(self) -> Mapping[str, Any]:
        """What a checkpoint is to keep. Each value is JSON data or a tensor, the same on every rank, or else a list
        of this rank's `Slice`s of tensors that the ranks hold between them."""
        return {}

    def on_end(self, trainer: Trainer) -> None:
        """After the launch's last step, whether the run has finished or was stopped."""

    def close(self) -> None:
        """Called last, also after a failure."""


def call_each(callbacks: Iterable[Callback], event: str, *arguments: Any) -> None:
    for callback in callbacks:
        getattr(callback, event)(*arguments)
