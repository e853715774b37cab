"""Finds lm-eval's tasks for a benchmark's name or file, and opens their data."""

from functools import cache
from pathlib import Path
from typing import Any

from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from trainer_core.errors import UserError, nearest
from trainer_core.recipe.values import expand_path


def load_benchmark(name: str) -> tuple[str, Any]:
    """What to call it, and its tasks and groups."""
    if not name.endswith((".yaml", ".yml")):
        if name not in (known := _built_in().all_tasks):
            guess = nearest(name, known)
            advice = f"did you mean {guess}?" if guess else "`lm-eval ls tasks` lists them, and a file ends in .yaml"
            raise UserError(f"lm-eval has no such task; {advice}")
        return name, _built_in().load([name])
    if not (file := Path(expand_path(name)).resolve()).is_file():
        raise UserError("there is no such file; check the path")
    config = load_yaml(file, resolve_func=False)
    if isinstance(task := config.get("task"), str):
        return task, TaskManager(include_defaults=False).load([str(file)])
    if not isinstance(group := config.get("group"), str) or not isinstance(task, list) or not task:
        raise UserError("it is no task file of lm-eval; give it `task: NAME`, or `group: NAME` and a list of tasks")
    manager = TaskManager(include_path=file.parent, include_defaults=False)
    if not all(member in manager.all_subtasks for member in task):
        manager = TaskManager(include_path=file.parent)
    if unknown := [member for member in task if isinstance(member, str) and member not in manager.all_tasks]:
        raise UserError(f"{unknown[0]} is neither among lm-eval's tasks nor in a .yaml file beside it; correct it")
    return group, manager.load([config if file.suffix == ".yml" else group])


@cache
def _built_in() -> Any:
    """It reads some 14,000 files, so it is made only if a name needs it."""
    return TaskManager()
