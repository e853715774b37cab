"""A digest of a function or object in memory: its code, the user's code that it calls, and the settings that it reads.

Hashing the file that defines it would not work: a notebook has no file, and most of a script does not affect training.
"""

import dis
import hashlib
import inspect
import sys
from abc import ABC
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from indexed_data.digests import digest_of
from trainer_core.plugins.code_files import is_installed, is_known_by_version

_DEEPEST = 40
_MOST_ITEMS = 10_000
_MOST_NUMBERS = 1 << 20
# Saving a model, generating with it or moving it sets these in its config.
_SET_BY_USE = {"architectures", "dtype", "use_cache", "transformers_version", "_attn_implementation_internal"}
_COLLECTING = {"append", "extend", "add", "update", "setdefault", "pop", "popleft", "clear", "add_", "copy_"}


def digest_of_object(thing: object) -> str:
    return _Walk().digest(thing)


def digest_of_class(thing: object) -> str:
    """Digest only the object's class. Use it where the object's attributes are data or state, and not settings."""
    return _Walk().digest(type(thing))


def is_users(module: str | None) -> bool:
    if module is None or is_known_by_version(module):
        return False
    file = getattr(sys.modules.get(module), "__file__", None)
    return file is None or not is_installed(Path(file))


class _Uses:
    """The names that some code uses, and those that it changes. A changed name holds state, such as a count of
    calls."""

    def __init__(self, *codes: CodeType) -> None:
        self.names: set[str] = set()
        self.globals: set[str] = set()
        self.changed: set[str] = set()
        for code in (inner for outer in codes for inner in _with_inner(outer)):
            self.names |= {*code.co_names, *(value for value in code.co_consts if isinstance(value, str))}
            steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
            for place, step in enumerate(steps):
                if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                    self.globals.add(step.argval)
                elif step.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"):
                    self.changed.add(step.argval)
                elif step.opname in ("LOAD_METHOD", "LOAD_ATTR") and step.argval in _COLLECTING:
                    self.changed.add(str(steps[place - 1].argval))
                elif step.opname == "STORE_SUBSCR" or step.opname == steps[place - 1].opname == "COPY":
                    # `name[key] = value`, or `name[key] += value`, which has one step more before this one
                    self.changed.add(str(steps[place - (3 if step.opname == "COPY" else 2)].argval))


class _Walk:
    def __init__(self) -> None:
        # Each object is held, so that no later one gets its id.
        self._seen: dict[int, tuple[object, str]] = {}
        self._depth = 0

    def digest(self, thing: Any) -> str:
        if thing is None or isinstance(thing, bool | int | float | complex | str | bytes | range | Enum | PurePath):
            return repr(thing)
        if id(thing) not in self._seen and self._depth < _DEEPEST:
            self._seen[id(thing)] = thing, "itself"
            self._depth += 1
            self._seen[id(thing)] = thing, digest_of(self._parts(thing))
            self._depth -= 1
        return self._seen.get(id(thing), (thing, "too deep"))[1]

    def _parts(self, thing: Any) -> object:
        if isinstance(thing, list | tuple):
            sample = thing[:: len(thing) // _MOST_ITEMS + 1]
            is_plain = set(map(type, sample)) <= {int, float, str}  # such as token ids, of which there are millions
            return [len(thing), sample if is_plain else list(map(self.digest, sample))]
        if isinstance(thing, set | frozenset):
            return sorted(map(self.digest, thing))
        if isinstance(thing, dict):
            return sorted([self.digest(key), self.digest(value)] for key, value in thing.items())
        if isinstance(thing, ModuleType):
            return thing.__name__
        if isinstance(thing, CodeType):
            return [thing.co_code.hex(), thing.co_names, self.digest(thing.co_consts)]
        if isinstance(thing, FunctionType):
            return self._function(thing)
        if isinstance(thing, type):
            return self._class(thing)
        if isinstance(thing, MethodType):
            return self.digest((thing.__func__, thing.__self__))
        if isinstance(thing, partial):
            return self.digest((thing.func, thing.args, thing.keywords))
        if isinstance(thing, property):
            return self.digest(thing.fget)
        if isinstance(thing, cached_property):
            return self.digest(thing.func)
        if isinstance(thing, staticmethod | classmethod):
            return self.digest(thing.__func__)
        if inspect.isroutine(thing) and not hasattr(thing, "__wrapped__"):
            return getattr(thing, "__qualname__", None)
        if hasattr(type(thing), "__array__") and hasattr(type(thing), "dtype"):
            return _numbers(thing)
        return self._instance(thing)

    def _function(self, function: FunctionType) -> object:
        wrapped = self.digest(getattr(function, "__wrapped__", None))
        if not is_users(function.__globals__.get("__name__")):
            return [function.__qualname__, wrapped]
        code, uses = function.__code__, _Uses(function.__code__)
        outer = {name: function.__globals__[name] for name in uses.globals if name in function.__globals__}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is not assigned yet
                outer[name] = cell.cell_contents
        read = {name: self._as_used(outer[name], uses) for name in sorted(outer) if name not in uses.changed}
        return [self.digest((code, function.__defaults__, function.__kwdefaults__)), read, wrapped]

    def _as_used(self, value: Any, uses: _Uses, depth: int = 0) -> object:
        """Digest a value. For a module or an argparse-like namespace, include only the entries that the code names."""
        if isinstance(value, ModuleType):
            if not is_users(value.__name__) or depth > 3:
                return value.__name__
            entries = vars(value)
        elif isinstance(value, SimpleNamespace) or type(value).__module__ == "argparse":
            entries = vars(value)
        else:
            return self.digest(value)
        named = sorted((entries.keys() & uses.names) - uses.changed)
        return {name: self._as_used(entries[name], uses, depth + 1) for name in named}

    def _class(self, kind: type) -> object:
        is_made_by_type = kind.__module__ == "abc" and kind is not ABC  # type() on an abstract base names that module
        if not (is_users(kind.__module__) or is_made_by_type):
            return kind.__qualname__
        members = {
            name: value
            for name, value in vars(kind).items()
            if isinstance(value, FunctionType) or not name.startswith(("__", "_abc_"))
        }
        return [self.digest(kind.__bases__), self._entries(members, _changed_by_methods(kind))]

    def _instance(self, thing: Any) -> object:
        kind, held = type(thing), dict(getattr(thing, "__dict__", {}))
        inner = [held.get("_modules"), held.get("__wrapped__")]  # a torch module's layers, and a decorated function
        if hasattr(kind, "model_type") and hasattr(kind, "to_diff_dict"):  # a transformers config
            settings = self._entries(held, _SET_BY_USE)
        elif is_users(kind.__module__) or isinstance(thing, SimpleNamespace) or kind.__module__ == "argparse":
            # Underscores and `training` are how torch keeps a module's weights, hooks and mode.
            is_module = "_modules" in held
            names = {name for name in held if not (is_module and (name.startswith("_") or name == "training"))}
            names -= {name for name in names if isinstance(getattr(kind, name, None), cached_property)}
            settings = self._entries({name: held[name] for name in names}, _changed_by_methods(kind))
        else:  # a library's object: the arguments that it was made with, where it keeps them under their names
            if kind.__name__.endswith("Loss"):
                held |= held.get("_buffers", {})  # its classes' weights
            made_with = getattr(getattr(kind.__init__, "__code__", None), "co_varnames", ())
            settings = self._entries({name: held[name] for name in made_with if name in held}, set())
        return [self.digest(kind), settings, [self.digest(one) for one in inner]]

    def _entries(self, entries: Mapping[str, Any], changed: set[str]) -> dict[str, str]:
        return {name: self.digest(entries[name]) for name in sorted(entries) if name not in changed}


def _changed_by_methods(kind: type) -> set[str]:
    methods = (
        member.__code__
        for base in kind.__mro__
        if is_users(base.__module__)
        for name, member in vars(base).items()
        if isinstance(member, FunctionType) and name not in ("__init__", "__post_init__")
    )
    return _Uses(*methods).changed


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for value in code.co_consts:
        if isinstance(value, CodeType):
            yield from _with_inner(value)


def _numbers(array: Any) -> object:
    """Digest a tensor or NumPy array. Only a parameter's shape is used, since training changes its values."""
    import numpy as np

    is_tensor = hasattr(array, "requires_grad")
    if is_tensor and (array.requires_grad or array.is_meta or array.is_sparse or type(array).__name__ == "Parameter"):
        return list(array.shape)
    flat: Any = (array if is_tensor else np.asarray(array)).reshape(-1)
    sample = flat[:: len(flat) // _MOST_NUMBERS + 1]
    if is_tensor:
        sample = (sample.cpu().double() if sample.is_floating_point() else sample.cpu()).numpy()
    content = repr([_Walk().digest(one) for one in sample]).encode() if sample.dtype == object else sample.tobytes()
    return [list(array.shape), hashlib.sha256(content).hexdigest()]
