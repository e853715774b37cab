"""The user's code that a job runs, and whether a finished run is still what that job would give."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from types import ModuleType
from typing import Any

from indexed_data.digests import digest_of
from trainer_core.errors import Problem, UserError
from trainer_core.plugins.code_files import CodeFiles, is_known_by_version, local_module
from trainer_core.plugins.code_objects import digest_of_object
from trainer_core.plugins.registry import Registry
from trainer_core.processes.job import Job
from trainer_core.recipe.schema import Recipe
from trainer_core.recipe.values import expand_path
from trainer_core.storage.checkpoints.manifest import Manifest
from trainer_core.storage.start import Start

ALLOW_KEY = "code"
"""For `--allow-change`."""
_SCORE = "eval.generate.score"
# The other hooks only watch.
_TRAINING_HOOKS = (
    *("trainer_register_backends", "trainer_register_tasks", "trainer_model_built", "trainer_initialize"),
    *("trainer_parameter_groups", "trainer_before_backward", "trainer_before_update"),
)


def code_of(recipe: Recipe, registry: Registry) -> dict[str, str]:
    """A digest of each piece, by the name that messages use. `data.transform` is judged by the rows that it gives."""
    files = {f"the function {named}": _file_of(named) for named in _functions_in(recipe.tasks.get(recipe.task))}
    if recipe.eval.generate and recipe.eval.generate.score:
        files[_SCORE] = _file_of(recipe.eval.generate.score)
    for name in filter(None, (recipe.optimizer.name, *(rule.optimizer for rule in recipe.optimizer.groups))):
        module = name.partition(":")[0] if ":" in name else name.rpartition(".")[0]
        if file := local_module(module):
            files[f"the optimizer {name}"] = file
    code: dict[str, str] = {}
    objects = []
    for name, plugin in registry.manager.list_name_plugin():
        trains = any(hook.name in _TRAINING_HOOKS for hook in registry.manager.get_hookcallers(plugin) or ())
        if isinstance(plugin, ModuleType):
            # One that the recipe names may patch anything when it is imported.
            if (trains or name in recipe.plugins) and (file := _users_file(plugin)):
                files[f"the plugin {name}"] = file
        elif hasattr(plugin, "code_digests"):
            code |= plugin.code_digests
        elif trains:
            objects.append(digest_of_object(plugin))
    for label, kind, name in (("the task", "tasks", recipe.task), ("the backend", "backends", recipe.env)):
        if file := _users_file(inspect.getmodule(registry.find(kind, name, label))):
            files[label] = file
    code["the plugin objects"] = digest_of(objects)
    return code | {name: CodeFiles(file).digest for name, file in files.items()}


def code_of_model(model: object) -> dict[str, str]:
    """For a model that comes with its own code."""
    file = _users_file(inspect.getmodule(type(model)))
    return {"the model's file": CodeFiles(file).digest} if file else {}


def edited(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return [name for name, digest in now.items() if before.get(name, digest) != digest]


def check_still_its_result(job: Job, registry: Registry, manifest: Manifest) -> None:
    """Refuse to hand back a finished run's weights as those of other code or data."""
    fix = "start again with --fresh (in Python, fresh=True), or set another run_dir"
    names = [name for name in edited(manifest.environment.get("user_code", {}), job.code) if name != _SCORE]
    if names and ALLOW_KEY not in job.allow_change:
        raise UserError(
            f"the run in {job.folder} has finished, and {' and '.join(names)} changed after it was trained; {fix}. "
            f"To keep its model as it is, pass --allow-change {ALLOW_KEY}"
        )
    if not any(key.partition(".")[0] in ("data", "seed", "model", "phases") for key in job.allow_change):
        _check_same_data(job, registry, manifest, fix)


def _check_same_data(job: Job, registry: Registry, manifest: Manifest, fix: str) -> None:
    from trainer_core.recipe.phases import in_phase
    from trainer_core.timeline.plan import data_identity

    recipe = Start(manifest).pinned(job.recipe)
    # A run that stopped early may have ended in any phase.
    for number in reversed(range(len(recipe.phases) + 1)):
        with closing(registry.task(in_phase(recipe, number))) as task:
            if data_identity(task.recipe, task.datasets()) == manifest.plan.segments[-1].data:
                return
    message = f"the run in {job.folder} has finished, and these are not the rows that it was trained on; {fix}"
    raise UserError(Problem(f"{message}. To keep its model as it is, pass --allow-change data.train", "data.train"))


def _functions_in(options: Any) -> Iterator[str]:
    """Each `file.py:function` among a task's options, such as its rewards."""
    if isinstance(options, dict | list):
        for value in options.values() if isinstance(options, dict) else options:
            yield from _functions_in(value)
    elif isinstance(options, str) and options.rpartition(":")[0].endswith(".py"):
        yield options


def _file_of(function: str) -> Path:
    return Path(expand_path(function.rpartition(":")[0]))


def _users_file(module: ModuleType | None) -> Path | None:
    file = getattr(module, "__file__", None)
    if module is None or file is None or module.__name__ == "__main__" or is_known_by_version(module.__name__):
        return None
    return Path(file)
