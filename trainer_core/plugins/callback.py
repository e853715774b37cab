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
    """One training step, as the events of a `Callback` see it.

    Every rank has the same values, and a callback that changes one must do so on every rank.
    """

    number: int
    """The number of the step. The first step of a run is 1."""
    lr: float
    """The learning rate. `before_step` may change it."""
    skip: bool = False
    """Set this in `before_step` to skip the step's rows and leave the weights unchanged."""
    loss: float = math.nan
    """The mean loss of the global batch. It is NaN until the step has computed it."""
    grad_norm: float | None = None
    """The norm of the whole gradient before clipping, or None if no gradient has been computed."""
    applied: bool = False
    """Whether the weights were updated. It is False for a step that was skipped, overflowed or was a spike."""
    metrics: dict[str, Any] = field(default_factory=dict)
    """Add numbers to this dict in `before_step` or `after_step`, and they go into the step's line in
    `metrics.jsonl`."""

    # The built-in callbacks and the loop pass these to each other.
    batches: Sequence[Any] = ()
    """Internal: this rank's micro-batches."""
    size: BatchSize | None = None
    """Internal: the size of the global batch."""
    ceilings: tuple[float, float] | None = None
    """Internal: the highest loss and gradient norm at which the update is applied."""
    is_spike: bool = False
    """Internal: whether the loss or the gradient norm was above those limits."""
    has_signal: bool = True
    """Internal: the value of `Rollout.has_signal` for this step."""
    seconds: float = 0.0
    """Internal: how long the step took."""
    data_wait: float = 0.0
    """Internal: the seconds that this rank waited for its data."""
    record: dict[str, Any] = field(default_factory=dict)
    """Internal: the step's line in `metrics.jsonl`. Add your own numbers to `metrics` instead."""
    is_logged: bool = False
    """Internal: whether the step's record is logged."""


@dataclass(kw_only=True, slots=True)
class Trainer:
    """The state of a run on one rank, which the events of a `Callback` receive."""

    task: Task
    """The task of the current phase. `task.recipe` has the current settings."""
    world: World
    """This process's rank and device, and collectives over all ranks."""
    engine: Engine
    """This rank's engine."""
    model: nn.Module
    """The model, for reading its structure. An engine may have sharded its parameters, so read their values with
    `weights` or `full_weight`."""
    trained: Sequence[str]
    """The names of the trainable parameters."""
    progress: Progress
    """The run's counters, such as `step`, `updates` and `tokens`, and the last validation's `valid_loss`."""
    total_steps: int
    """The planned length of the run, in steps."""
    folder: Path
    """The run folder. For a run in a bucket, it is a local folder whose files are uploaded."""
    notice: Callable[[str], None]
    """Call it with a message to show to the user. Only rank 0's messages are shown."""
    wants_stop: bool = False
    """Set this to True on any rank, and the run saves and stops at the end of the step."""

    # The built-in callbacks and the loop pass these to each other.
    is_stopping: bool = False
    """Internal: whether the ranks have agreed to stop after this step."""
    ends_early: bool = False
    """Internal: whether `eval.patience` has run out."""
    restart_at: int | None = None
    """Internal: the step after which the ranks save and restart with other settings."""

    @property
    def has_finished(self) -> bool:
        """Whether the run has reached its length, or has run out of `eval.patience`."""
        step = self.progress.step
        return (self.ends_early or step >= self.total_steps) and step != self.restart_at

    def weights(self) -> list[Slice]:
        """Return this rank's slices of the trainable weights. They are views of the fp32 master values: do not change
        them.

        The regions stay the same until the launch ends. The call does not communicate, and copies nothing.
        """
        trained = set(self.trained)
        return [part for part in self.engine.weights() if part.name in trained and part.region.numel]

    def full_weight(self, name: str) -> torch.Tensor:
        """Return an unsharded copy of a trainable weight, in fp32 on this rank's device. Every rank must call it."""
        from trainer_core.model.weights.gathering import gather_whole

        return gather_whole(name, self.trained, self.weights(), self.world)

    def evaluate(self, fn: Callable[[nn.Module], T]) -> T:
        """Return `fn(model)`, computed without gradients or dropout. Every rank must call it, and must run the same
        number of forward passes."""
        from trainer_core.model.modes import evaluating

        with evaluating(self.model):
            return self.engine.evaluate(fn)


class Callback:
    """The base class of a callback, which runs on every rank around each step and can keep state in the checkpoint.

    Override the events that you need. They are listed in the order in which they happen. See
    [Callbacks](../guides/callbacks.md).
    """

    Options: ClassVar[type[options.Options]] = options.Options
    """The class that defines the keys which a recipe may set under `callbacks.NAME`."""
    state_per_weight: ClassVar[float] = 0
    """How many fp32 numbers the callback keeps for each trainable weight. Estimates of memory and disk space use it."""

    def __init__(self, options: Any) -> None:
        """Stores the validated instance of `Options` as `self.options`."""
        self.options = options

    def setup(self, trainer: Trainer) -> None:
        """Create the state that a new run starts with. It is called at each launch, once the weights are loaded."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned. It is called if the launch starts from a checkpoint that has such state.

        A tensor comes back on the CPU, and a list of slices comes back as a `SavedSlices`.
        """

    def on_start(self, trainer: Trainer) -> None:
        """Called before the launch's first step."""

    def before_step(self, trainer: Trainer, step: Step) -> None:
        """Called before the step's forward passes. It may change `step.lr` or set `step.skip`."""

    def after_step(self, trainer: Trainer, step: Step) -> None:
        """Called after the update and before the step's record is written. Change the callback's state here."""

    def between_steps(self, trainer: Trainer, step: Step) -> None:
        """Called after the step's record is written, and before any validation or checkpoint at this step."""

    def on_evaluation(self, trainer: Trainer, split: str, scores: dict[str, float]) -> None:
        """Called after a held-out split is evaluated. Numbers that you add to `scores` are logged with it."""

    def state_dict(self) -> Mapping[str, Any]:
        """Return the state to save in a checkpoint.

        Each value is JSON data or a tensor, which must be the same on every rank, or else a list of this rank's
        `Slice`s of sharded tensors.
        """
        return {}

    def on_end(self, trainer: Trainer) -> None:
        """Called after the launch's last step, whether the run has finished or was stopped."""

    def close(self) -> None:
        """Release the callback's resources. It is called last, also after a failure."""


def call_each(callbacks: Iterable[Callback], event: str, *arguments: Any) -> None:
    for callback in callbacks:
        getattr(callback, event)(*arguments)
