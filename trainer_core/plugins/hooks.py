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
"""The version of the plugin API, which rises when the API gains a feature. A plugin whose `REQUIRES_API` is higher is
not loaded."""

hookimpl = pluggy.HookimplMarker(PROJECT)
"""The decorator that marks a function or method as the implementation of the hook with the same name.

The function may take any subset of the hook's arguments. See [Plugins and hooks](../guides/plugins.md).
"""
hookspec = pluggy.HookspecMarker(PROJECT)


@hookspec
def trainer_register_backends() -> Mapping[str, type[Backend] | str]:
    """Return the plugin's backends by name. Each is a class, or a string `module:Class` that is imported when used."""


@hookspec
def trainer_register_tasks() -> Mapping[str, type[Task] | str]:
    """Return the plugin's tasks by name. Each is a class, or a string `module:Class` that is imported when used."""


@hookspec
def trainer_register_callbacks() -> Mapping[str, type[Callback] | str]:
    """Return the plugin's callbacks by name. Each is a class, or a string `module:Class` that is imported when used."""


@hookspec
def trainer_register_observers() -> Mapping[str, type[Observer] | str]:
    """Return the plugin's observers by name. Each is a class, or a string `module:Class` that is imported when used."""


@hookspec
def trainer_model_built(model: nn.Module, recipe: Recipe) -> None:
    """Patch the model in place. It is called on every rank, before the model is sharded and its weights are loaded.

    Parameters that you add here keep their values.
    """


@hookspec
def trainer_initialize(name: str, values: Tensor, model: nn.Module, recipe: Recipe) -> None:
    """Change the `values` of the newly initialised tensor `name` in place.

    `values` is the whole tensor however the model is sharded, and torch is seeded by the tensor's name. `model` is a
    copy without weights. The hook may run in a thread, and more than once for a tensor.
    """


@hookspec
def trainer_parameter_groups(model: nn.Module, recipe: Recipe) -> Sequence[Mapping[str, Any]] | None:
    """Return rules in the form of `optimizer.groups`. They are tried after the recipe's own, on every rank."""


@hookspec
def trainer_before_backward(
    step: int, model: nn.Module, batch: Batch, loss: Tensor, tensors: Tensors
) -> Tensor | Mapping[str, Tensor] | None:
    """Called on every rank with the summed loss of each micro-batch, before its backward pass.

    To train on a further loss, return its sum over the batch. Return it in a dict, under a name, to log it too.
    """


@hookspec
def trainer_before_update(step: int, tensors: Tensors) -> Mapping[str, float] | None:
    """Called on every rank once the step's gradient is complete, before it is clipped and applied.

    Numbers that rank 0 returns are added to the step's record.
    """


@hookspec
def trainer_run_started(run: Run) -> None:
    """Called on rank 0 at the start of each launch, including one that resumes a run."""


@hookspec
def trainer_extra_metrics(run: Run, record: Record) -> Mapping[str, float] | None:
    """Return numbers to add to a training or evaluation record. It is called on rank 0, before the record is logged."""


@hookspec
def trainer_step_finished(run: Run, record: Record, logged: bool) -> None:
    """Called on rank 0 with the record of every step. `logged` says whether the step is logged, as `log.every` sets."""


@hookspec
def trainer_eval_finished(run: Run, record: Record) -> None:
    """Called on rank 0 with the record of each evaluated split. The record of a benchmark has no `loss`."""


@hookspec
def trainer_should_stop(run: Run, record: Record) -> bool | None:
    """Return True to save and stop the run at the end of the step. It is called on rank 0 with each record."""


@hookspec
def trainer_checkpoint_saved(run: Run, step: int, path: Path) -> None:
    """Called on rank 0 once the checkpoint of `step` is completely written, which may be some steps later."""


@hookspec
def trainer_notice(message: str) -> None:
    """Called on rank 0 with each note that is shown to the user."""


@hookspec
def trainer_run_finished(run: Run, result: Result) -> None:
    """Called on rank 0 when the run has finished, or has stopped on request."""
