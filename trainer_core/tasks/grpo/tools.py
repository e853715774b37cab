"""Runs a user's tools and environments in other processes. Each episode in a batch has a process of its own."""

from __future__ import annotations

import asyncio
import inspect
import pickle
import traceback
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from trainer_core import api

_NOT_TOOLS = ("reset", "get_reward", "get_reply")
Named = tuple[str, str]
"""A file, and the name of a function or class in it."""


class Offer(NamedTuple):
    """What the user's code provides."""

    schemas: list[dict[str, Any]]
    has_reward: bool
    has_reply: bool
    reset: inspect.Signature


class Called(NamedTuple):
    text: str
    has_failed: bool
    cause: str | None
    """What went wrong, if it was in the user's code and not in the model's call."""


@dataclass(frozen=True)
class _Sources:
    tools: tuple[Named, ...]
    environment: Named | None
    longest: int

    @property
    def named(self) -> list[Named]:
        return [*self.tools, *filter(None, [self.environment])]


class Tools:
    def __init__(self, tools: list[str], environment: str | None, longest: int, seconds: float) -> None:
        """Results are cut to `longest` characters. `seconds` limits the loading of the files."""

        def named(source: str) -> Named:
            file, name = api.file_and_name(source)
            return str(file), name

        self._sources = _Sources(tuple(map(named, tools)), named(environment) if environment else None, longest)
        self._seconds, self._process = seconds, api.FunctionProcess()

    def describe(self) -> Offer:
        """Raises CallFailed if a tool cannot be loaded or described."""
        with closing(api.FunctionProcess()) as process:
            found: Offer = process.call(self._seconds, _describe, self._sources)
        return found

    def run(self, seconds: float, calls: Mapping[int, tuple[str, Any, int]]) -> dict[int, Any]:
        """Runs an action with its argument and seed in each episode's process. A failure is returned as CallFailed."""
        if not calls:
            return {}
        self._process.call(self._seconds, _load, self._sources)  # before any fork, so that it is done once
        return self._process.call_each(seconds, _act, {slot: (self._sources, *call) for slot, call in calls.items()})

    def copy_of(self, attributes: dict[str, bytes]) -> object:
        """Returns what turns into a copy of the environment when it arrives in the process of a reward function."""
        return _Copy(self._sources.environment, attributes)

    def close(self) -> None:
        self._process.close()


@dataclass
class _Copy:
    environment: Named | None
    attributes: dict[str, bytes]

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.environment, self.attributes)


def _restore(environment: Named, attributes: dict[str, bytes]) -> object:
    api.function_in(*environment)  # so that pickle finds the file's classes
    copy = object.__new__(pickle.loads(attributes["__class__"]))
    for name, stored in attributes.items():
        with suppress(Exception):
            object.__setattr__(copy, name, pickle.loads(stored))
    return copy


def _loaded(named: Named, seed: int | None = None) -> Any:
    try:
        return api.function_in(*named, seed).__wrapped__  # type: ignore[attr-defined]
    except api.CallFailed as failure:
        raise api.CallFailed(f"{':'.join(named)} {failure}") from None


def _load(sources: _Sources) -> None:
    for named in sources.named:
        _loaded(named)


@cache
def _environment(sources: _Sources) -> Any:
    return _loaded(sources.environment)() if sources.environment else None


def _tools(sources: _Sources) -> list[Callable[..., Any]]:
    environment = _environment(sources)
    names = [name for name, _ in inspect.getmembers(type(environment), inspect.isfunction)]
    methods = [getattr(environment, name) for name in names if not name.startswith("_") and name not in _NOT_TOOLS]
    return [*map(_loaded, sources.tools), *methods]


def _describe(sources: _Sources) -> Offer:
    from transformers.utils import get_json_schema

    _load(sources)
    try:
        environment = _environment(sources)
    except Exception as error:
        raise api.CallFailed(f"creating the environment without arguments raised {error!r:.300}; fix it") from None
    if sources.environment and not callable(getattr(environment, "reset", None)):
        raise api.CallFailed(f"{':'.join(sources.environment)} has no method `reset`; add `def reset(self, **row)`")
    schemas: dict[str, Any] = {}
    for tool in _tools(sources):
        name = getattr(tool, "__name__", repr(tool))
        if name in schemas:
            raise api.CallFailed(f"two tools are called {name}; rename one")
        try:
            schemas[name] = get_json_schema(tool)
        except Exception as error:
            fix = "give it type hints, and a docstring that describes each argument under `Args:`"
            if inspect.ismethod(tool):
                fix += ". If the method is no tool, start its name with _"
            raise api.CallFailed(f"the tool {name} cannot be described to the model ({error}); {fix}") from None
    parameters = inspect.signature(environment.reset if sources.environment else lambda **_: None).parameters.values()
    # Without the defaults' values and the annotations, which may be objects of the user's.
    bare = (
        inspect.Parameter(one.name, one.kind, default=one.empty if one.default is one.empty else None)
        for one in parameters
    )
    has_reward, has_reply = (hasattr(environment, name) for name in ("get_reward", "get_reply"))
    return Offer([*schemas.values()], has_reward, has_reply, inspect.Signature([*bare]))


def _act(sources: _Sources, action: str, argument: Any, seed: int) -> Any:
    _loaded(sources.named[0], seed)
    if action == "call":
        return _call(sources, **argument)
    environment = _environment(sources)
    if action == "copy":
        return _attributes(environment)
    if action == "get_reward":
        return None if (reward := _awaited(environment.get_reward())) is None else float(reward)
    text = _awaited(environment.reset(**argument) if action == "reset" else environment.get_reply(argument))
    if not isinstance(text, str | list | None):
        raise api.CallFailed(f"returned {text!r:.200}, and not text or None")
    return None if text is None else _text(text)


def _call(sources: _Sources, name: str, arguments: dict[str, Any]) -> Called:
    """Errors are worded as in TRL."""
    tools = {tool.__name__: tool for tool in _tools(sources)}
    try:
        if name not in tools:
            raise ValueError(f"Tool {name} not found.")
        text, has_failed, cause = _text(_awaited(tools[name](**arguments))), False, None
    except Exception as error:
        text, has_failed, files = as_error(str(error) or type(error).__name__), True, dict(sources.named)
        own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in files]
        cause = f"raised {error!r:.300} at {own[-1].filename}, line {own[-1].lineno}" if own else None
    if (more := len(text) - sources.longest) > 0:
        text = f"{text[: sources.longest]}\n[{more} more characters are left out]"
    return Called(text, has_failed, cause)


def as_error(cause: object) -> str:
    return str({"error": str(cause)})


def _text(result: Any) -> str:
    kinds = {one.get("type") if isinstance(one, dict) else None for one in result} if isinstance(result, list) else ()
    if "image" in kinds:
        raise ValueError("The result has an image, and only text is supported.")
    text = "".join(block["text"] for block in result) if kinds == {"text"} else str(result)
    return text.encode(errors="replace").decode()


def _awaited(result: Any) -> Any:
    return _event_loop().run_until_complete(result) if inspect.isawaitable(result) else result


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    return asyncio.new_event_loop()


def _attributes(environment: Any) -> dict[str, bytes]:
    """Returns those that can be pickled. A connection or a lock cannot."""
    stored = {}
    for name in ("__class__", *getattr(environment, "__dict__", ()), *getattr(environment, "__slots__", ())):
        with suppress(Exception):
            stored[name] = pickle.dumps(getattr(environment, name))
    return stored
