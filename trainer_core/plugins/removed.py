"""Parts of the plugin API that have been removed since a release. A plugin that uses one is told how to upgrade."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from trainer_core.errors import Problem, UserError

_SAMPLER = (
    "Leave it out, and a changed run skips the rows that it has used; or pass an `api.Sampler` as `train`, whose "
    "`rows` is given the earlier segments and whose `description` is stored with each."
)

NAMES: dict[str, str] = {
    "Stretch": "Write `api.Segment`, whose `description` is that of an `api.Sampler`.",
    "Callee": "Write `api.FunctionProcess`, which has the same methods.",
}
"""The upgrade step for each name that was removed from `api`."""

TASK_MEMBERS = {"answers": "Return the prompts from `questions`, and judge the answers with `is_correct`."}
"""The upgrade step for each attribute or method that was removed from `Task`."""

DATASETS_ARGUMENTS = {
    "makeup": _SAMPLER,
    "summary_of": "Write `summary` in an `api.Sampler`.",
    "rows_unseen_again": "Write that method in an `api.Sampler`.",
    **dict.fromkeys(("corpus_of", "documents_of"), "Write `origins` in an `api.Sampler`."),
}
"""The upgrade step for each argument that was removed from `Datasets`."""

DECLARATIONS = {"evaluate_gathered": "can_gather", "step_after": "shows_gradients"}
"""An engine's optional methods, each with the attribute that must be set for the core to call it."""


def upgrade_error(name: str, step: str, key: str | None = None) -> UserError:
    return UserError(Problem(f"{name} is no longer part of the plugin API. {step} See CHANGELOG.md", key))


def refuse_removed_members(task: object) -> None:
    for member, step in TASK_MEMBERS.items():
        if hasattr(task, member):
            raise upgrade_error(f"{type(task).__name__} has `{member}`, but Task.{member}", step, "task")


def refuse_removed_arguments(arguments: Mapping[str, Any]) -> None:
    """Refuse the arguments that `Datasets` no longer takes."""
    for name, step in DATASETS_ARGUMENTS.items():
        if name in arguments:
            raise upgrade_error(f"Datasets.{name}", step, "task")
    with suppress(TypeError, ValueError):  # it has no signature
        if "cursor" in inspect.signature(arguments.get("train", ())).parameters:
            raise upgrade_error("The parameter `cursor` of Datasets.train", _SAMPLER, "task")


def refuse_undeclared(engine: type) -> None:
    own = {name for base in engine.__mro__ if base.__module__ != "trainer_core.plugins.backend" for name in vars(base)}
    missing = {method: flag for method, flag in DECLARATIONS.items() if method in own and flag not in own}
    if missing:
        settings = " and ".join(f"`{flag} = True`" for flag in missing.values())
        step = f"Set {settings} on the class {engine.__name__}."
        raise upgrade_error(f"An undeclared {' or '.join(missing)}", step, "env")
