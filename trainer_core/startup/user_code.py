"""The user's code that a job runs, by digests that show when it has been edited."""

import inspect
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from indexed_data.digests import digest_of
from trainer_core.plugins.code_files import CodeFiles, is_known_by_version, local_module
from trainer_core.plugins.code_objects import digest_of_object
from trainer_core.plugins.registry import Registry
from trainer_core.recipe.functions import file_and_name, names_a_function
from trainer_core.recipe.schema import Recipe

ALLOW_KEY = "code"
"""The name to pass to `--allow-change` to accept edited code."""
_SCORE = "eval.generate.score"
# The other hooks only watch.
_TRAINING_HOOKS = (
    *("trainer_register_backends", "trainer_register_tasks", "trainer_model_built", "trainer_initialize"),
    *("trainer_parameter_groups", "trainer_before_backward", "trainer_before_update", "trainer_register_callbacks"),
)


def code_of(recipe: Recipe, registry: Registry) -> dict[str, str]:
    """A digest of each piece, by the name that messages use. `data.transform` is judged by the rows that it gives."""
    files = {f"the function {named}": file_and_name(named)[0] for named in _functions_in(recipe.tasks.get(recipe.task))}
    if recipe.eval.generate and recipe.eval.generate.score:
        files[_SCORE] = file_and_name(recipe.eval.generate.score)[0]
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
    for key, callback in registry.callbacks(recipe).items():
        if file := _users_file(inspect.getmodule(type(callback))):
            files[key] = file
    code["the plugin objects"] = digest_of(objects)
    return code | {name: CodeFiles(file).digest for name, file in files.items()}


def code_of_model(model: object) -> dict[str, str]:
    """Returns the digest of the model's source file, for a model that comes with its own code."""
    file = _users_file(inspect.getmodule(type(model)))
    return {"the model's file": CodeFiles(file).digest} if file else {}


def differing(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Returns the names that are in both mappings with different values."""
    return [name for name, digest in now.items() if before.get(name, digest) != digest]


def edited_in_training(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return [name for name in differing(before, now) if name != _SCORE]


def _functions_in(options: Any) -> Iterator[str]:
    """Each `file.py:function` among a task's options, such as its rewards."""
    if isinstance(options, dict | list):
        for value in options.values() if isinstance(options, dict) else options:
            yield from _functions_in(value)
    elif isinstance(options, str) and names_a_function(options):
        yield options


def _users_file(module: ModuleType | None) -> Path | None:
    file = getattr(module, "__file__", None)
    if module is None or file is None or module.__name__ == "__main__" or is_known_by_version(module.__name__):
        return None
    return Path(file)
