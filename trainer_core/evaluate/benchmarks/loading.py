"""Finds lm-eval's tasks for a benchmark's name or file, and opens their data."""

from functools import cache
from pathlib import Path
from typing import Any

from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from trainer_core.errors import UserError, nearest
from trainer_core.recipe.values import expand_path


def load_benchmark(name: str) -> tuple[str, Any]:
    """Returns the benchmark's name for the records, and the tasks and groups that lm-eval has loaded for it."""
    if not name.endswith((".yaml", ".yml")):
        if name not in (known := _built_in().all_tasks):
            guess = nearest(name, known)
            listing = "run `lm-eval ls tasks` to list its tasks, or give the path of a .yaml task file"
            advice = f"did you mean {guess}?" if guess else listing
            raise UserError(f"lm-eval has no such task; {advice}")
        return name, _built_in().load([name])
    if not (file := Path(expand_path(name)).resolve()).is_file():
        raise UserError("there is no such file; check the path")
    config = load_yaml(file, resolve_func=False)
    if isinstance(task := config.get("task"), str):
        return task, TaskManager(include_defaults=False).load([str(file)])
    if not isinstance(group := config.get("group"), str) or not isinstance(task, list) or not task:
        fix = "give it `task: NAME`, or `group: NAME` and a list of tasks"
        raise UserError(f"this is not an lm-eval task file; {fix}")
    manager = TaskManager(include_path=file.parent, include_defaults=False)
    if not all(member in manager.all_subtasks for member in task):
        manager = TaskManager(include_path=file.parent)
    if unknown := [member for member in task if isinstance(member, str) and member not in manager.all_tasks]:
        fix = "correct the name, or define the task in a .yaml file in the same folder"
        raise UserError(f"the group lists {unknown[0]}, and lm-eval has no such task; {fix}")
    return group, manager.load([config if file.suffix == ".yml" else group])


@cache
def _built_in() -> Any:
    """Indexing lm-eval's own tasks reads some 14,000 files, so it is done only when a benchmark names one."""
    return TaskManager()
