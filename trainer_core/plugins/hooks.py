"""The hooks. An implementation may take any subset of a hook's arguments."""
# mypy: disable-error-code="empty-body"

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from torch import Tensor, nn

    from trainer_core.model.labels import Batch
    from trainer_core.plugins.backend import Backend
    from trainer_core.plugins.callback import Callback
    from trainer_core.plugins.observer import Observer, Record, Result, Run
    from trainer_core.plugins.task import Task
    from trainer_core.plugins.tensors import Tensors
    from trainer_core.recipe.schema import Recipe

PROJECT = "envtrainer"
API_VERSION = 4
"""Grows when the plugin API gains something. A plugin that sets `REQUIRES_API` above it is not loaded."""

hookimpl = pluggy.HookimplMarker(PROJECT)
hookspec = pluggy.HookspecMarker(PROJECT)


@hookspec
def trainer_register_backends() -> Mapping[str, type[Backend] | str]:
    """Backends by name: classes, or `module:Class` to be imported on use."""


@hookspec
def trainer_register_tasks() -> Mapping[str, type[Task] | str]:
    """Tasks by name, in the same forms."""


@hookspec
def trainer_register_callbacks() -> Mapping[str, type[Callback] | str]:
    """Callbacks by name, in the same forms."""


@hookspec
def trainer_register_observers() -> Mapping[str, type[Observer] | str]:
    """Observers by name, in the same forms."""


@hookspec
def trainer_model_built(model: nn.Module, recipe: Recipe) -> None:
    """Patch the model in place before it is sharded, on every rank. Parameters added here keep their values."""


@hookspec
def trainer_initialize(name: str, values: Tensor, model: nn.Module, recipe: Recipe) -> None:
    """Change a fresh tensor's `values` in place. They are whole on any layout, and torch is seeded for them.

    It may run in a thread, and more than once. `model` is a copy with no weights.
    """


@hookspec
def trainer_parameter_groups(model: nn.Module, recipe: Recipe) -> Sequence[Mapping[str, Any]] | None:
    """Rules written like `optimizer.groups`, tried after the recipe's own."""


@hookspec
def trainer_before_backward(
    step: int, model: nn.Module, batch: Batch, loss: Tensor, tensors: Tensors
) -> Tensor | Mapping[str, Tensor] | None:
    """On every rank, with each micro-batch's loss sum. Sums that it returns are trained on too, and logged if named."""


@hookspec
def trainer_before_update(step: int, tensors: Tensors) -> Mapping[str, float] | None:
    """On every rank, once the gradient is whole. Numbers that rank 0 returns go into the step's record."""


@hookspec
def trainer_run_started(run: Run) -> None:
    """This hook and those below are called on rank 0 alone."""


@hookspec
def trainer_extra_metrics(run: Run, record: Record) -> Mapping[str, float] | None:
    """Numbers to add to a training or evaluation record."""


@hookspec
def trainer_step_finished(run: Run, record: Record, logged: bool) -> None:
    """After every step. `logged` says whether `log.every` selects it."""


@hookspec
def trainer_eval_finished(run: Run, record: Record) -> None:
    """After each split's evaluation."""


@hookspec
def trainer_should_stop(run: Run, record: Record) -> bool | None:
    """Given each record; True saves and stops at the end of its step."""


@hookspec
def trainer_checkpoint_saved(run: Run, step: int, path: Path) -> None:
    """Once a checkpoint is whole on disk, which may be some steps after `step`."""


@hookspec
def trainer_notice(message: str) -> None:
    """Something that the user should read."""


@hookspec
def trainer_run_finished(run: Run, result: Result) -> None:
    """When the run has finished or stopped as asked."""
