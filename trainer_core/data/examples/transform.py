"""Runs the user's `data.transform`, and records the code and files that its results depend on."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from importlib.util import source_from_cache
from pathlib import Path
from types import ModuleType
from typing import Any

from trainer_core.plugins.code_files import CodeFiles, is_installed
from trainer_core.recipe.functions import file_and_name, function_of, load_module

_running: ContextVar["Transform | None"] = ContextVar("transform", default=None)
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/")


class Transform:
    def __init__(self, named: str) -> None:
        self._file, self._name = file_and_name(named)
        self._code = CodeFiles(self._file)
        self._folder = str(self._code.file.parent)
        # It imports its own copies of these. A notebook may hold ones from before an edit.
        self._modules: dict[str, ModuleType | None] = {
            name: None for name, path in self._code.modules.items() if not is_installed(path)
        }
        self._function: Any = None
        self._read: set[str] = set()
        self._written: set[str] = set()

    def identity(self) -> list[Any]:
        """Returns the part of the cache key that is known before it runs. The folders resolve its relative paths."""
        return [self._name, self._code.digest, self._folder, str(Path.cwd())]

    def files_read(self) -> set[Path]:
        """Returns the files that it opened, and those that its code names, since Python misses a C library's reads."""
        named = {os.path.join(folder, text) for text in self._code.strings for folder in (Path.cwd(), self._folder)}  # noqa: PTH118
        read = self._read | set(filter(os.path.isfile, named))
        paths = {Path(name) for name in read - self._written if not name.startswith(_SYSTEM_FOLDERS)}
        return {path for path in paths if not is_installed(path)} | self._code.libraries

    def __call__(self, row: dict[str, Any]) -> Any:
        with self._watched():
            return self._function(row)

    def load(self) -> None:
        """Imports the function. Call this before the first row."""
        if self._function is None:
            with self._watched():
                module = load_module(self._file, "data.transform")
            self._function = function_of(module, self._name, "data.transform")

    def note_opened(self, path: str, writes: bool) -> None:
        if path.endswith(".pyc"):
            with suppress(ValueError):
                path = source_from_cache(path)
        (self._written if writes else self._read).add(os.path.abspath(path))  # noqa: PTH100

    @contextmanager
    def _watched(self) -> Iterator[None]:
        _listen()
        token, others = _running.set(self), _swapped(self._modules)
        is_added = self._folder not in sys.path
        if is_added:
            sys.path.append(self._folder)
        try:
            yield
        finally:
            if is_added and self._folder in sys.path:
                sys.path.remove(self._folder)
            self._modules = _swapped(others)
            _running.reset(token)


def _swapped(modules: dict[str, ModuleType | None]) -> dict[str, ModuleType | None]:
    """Puts these in `sys.modules`, and returns what was there."""
    before: dict[str, ModuleType | None] = {name: sys.modules.pop(name, None) for name in modules}
    sys.modules.update({name: module for name, module in modules.items() if module is not None})
    return before


@cache
def _listen() -> None:
    """Installs the audit hook only once, since Python cannot remove it."""

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or isinstance(arguments[0], int):
            return
        if (transform := _running.get()) is not None:
            transform.note_opened(os.fsdecode(arguments[0]), bool(arguments[2] & (os.O_WRONLY | os.O_RDWR)))

    sys.addaudithook(on_event)
