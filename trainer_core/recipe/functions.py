"""Users' Python files, and the functions in them that a recipe names as `file.py:function`."""

import hashlib
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

from pydantic import AfterValidator

from trainer_core.errors import Problem, UserError, choose_from
from trainer_core.recipe.values import Text, expand_path


def names_a_function(text: str) -> bool:
    """Return whether `text` has the form `file.py:function`. It does not check that the file exists."""
    return text.rpartition(":")[0].endswith(".py")


def _checked(text: str) -> str:
    if not names_a_function(text):
        raise ValueError("write it as file.py:function")
    return text


FunctionName = Annotated[Text, AfterValidator(_checked)]
"""The type of a recipe key that names a function or class as `file.py:name`."""


def file_and_name(function: str) -> tuple[Path, str]:
    """Split `file.py:function` into the file's path, expanded with `expand_path`, and the function's name."""
    file, _, name = function.rpartition(":")
    return Path(expand_path(file)), name


def module_name_of(file: Path) -> str:
    """A module name for the file, which differs between files of the same name and changes after an edit."""
    return f"{file.stem}_{hashlib.sha256(os.fsencode(file.resolve()) + file.read_bytes()).hexdigest()[:8]}"


def run_file(file: Path, module_name: str) -> ModuleType:
    """Runs the file as a new module. Cached bytecode is not used, since it can miss a quick edit."""
    spec = importlib.util.spec_from_file_location(module_name, file)
    assert spec is not None
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    try:
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
    except BaseException:
        del sys.modules[module_name]
        raise
    return module


def load_module(file: Path, key: str | None = None) -> ModuleType:
    """Run the file of a `file.py:function` as a new module. `key` is the recipe key that error messages name."""
    if not file.is_file():
        raise UserError(Problem(f"there is no file {file}; check the path", key))
    try:
        return run_file(file, f"{module_name_of(file)}_functions")  # the same file may also be a plugin
    except Exception as error:
        raise UserError(Problem(f"running {file} raised {error!r:.300}; fix it", key)) from None


def function_of(module: ModuleType, name: str, key: str | None = None) -> Callable[..., Any]:
    functions: dict[str, Callable[..., Any]] = {one: value for one, value in vars(module).items() if callable(value)}
    if name not in functions:
        raise UserError(Problem(f"{module.__file__} has no function {name}; {choose_from(name, functions)}", key))
    return functions[name]
