"""Loads plugins and looks up the backends, tasks, callbacks and observers that they register."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

import pluggy

from trainer_core.errors import Problem, UserError, choose_from, nearest, refuse
from trainer_core.plugins import hooks
from trainer_core.plugins.backend import Backend
from trainer_core.plugins.callback import Callback
from trainer_core.plugins.checks import callback_problems, companion_problems, task_problems
from trainer_core.plugins.observer import Observer
from trainer_core.plugins.removed import refuse_removed_members
from trainer_core.plugins.task import Task
from trainer_core.recipe.explain import validated
from trainer_core.recipe.foreign_keys import advice_for
from trainer_core.recipe.functions import module_name_of, run_file
from trainer_core.recipe.phases import in_phase
from trainer_core.recipe.schema import Recipe
from trainer_core.recipe.values import expand_path

_BASES: dict[str, type] = {"backends": Backend, "tasks": Task, "callbacks": Callback, "observers": Observer}


class Registry:
    def __init__(self, named: Sequence[str] = (), objects: Sequence[object] = ()) -> None:
        self.manager = pluggy.PluginManager(hooks.PROJECT)
        self.manager.add_hookspecs(hooks)
        self.hook = self.manager.hook
        self.broken: list[str] = []
        """A message for each installed plugin that could not be loaded."""
        self._entries: dict[str, dict[str, tuple[str, Any]]] = {kind: {} for kind in _BASES}
        for point in sorted(entry_points(group=hooks.PROJECT), key=lambda point: point.value):
            if failure := self._add(point.value, point.load):
                self.broken.append(f"the plugin {point.name} ({point.value}) is not loaded: {failure}")
        for name in named:
            # A run must not continue without a plugin that its recipe asks for: it may change the model.
            if failure := self._add(name, partial(_import_plugin, name)):
                raise UserError(Problem(f"cannot load {name}: {failure}; fix it, or remove it", "plugins"))
        for number, plugin in enumerate(objects):
            if failure := self._add(f"plugins[{number}]", partial(objects.__getitem__, number)):
                raise UserError(f"cannot use the plugin {plugin!r}: {failure}; pass an object with @hookimpl methods")

    def _add(self, origin: str, load: Callable[[], Any]) -> str | None:
        plugin = None
        try:
            plugin = load()
            if self.manager.is_registered(plugin):
                return None
            if (needed := getattr(plugin, "REQUIRES_API", 1)) > hooks.API_VERSION:
                return f"it needs plugin API {needed} and this EnvTrainer has {hooks.API_VERSION}; upgrade EnvTrainer"
            self.manager.register(plugin, origin)
            self.manager.check_pending()
            offers = [
                (kind, name, target)
                for kind in _BASES
                for found in getattr(self.hook, f"trainer_register_{kind}").get_hookimpls()
                if found.plugin is plugin
                for name, target in found.function().items()
            ]
        except Exception as error:
            if plugin is not None and self.manager.is_registered(plugin):
                self.manager.unregister(plugin)
            return f"{type(error).__name__}: {error}"
        for kind, name, target in offers:
            if name in self._entries[kind]:
                first = self._entries[kind][name][0]
                raise UserError(f"{first} and {origin} both register {name} among the {kind}; rename or remove one")
            self._entries[kind][name] = (origin, target)
        return None

    def names(self, kind: str) -> list[str]:
        return sorted(self._entries[kind])

    def find(self, kind: str, name: str, key: str) -> Any:
        if name not in self._entries[kind]:
            advice = "; ".join([choose_from(name, self.names(kind)), *self.broken])
            if kind == "tasks" and not nearest(name, self.names(kind)):
                advice += ". A run made from Python objects continues through its own script"
            raise UserError(Problem(f"{name} is not among the installed {kind}; {advice}", key))
        origin, target = self._entries[kind][name]
        try:
            found = resolve_name(target) if isinstance(target, str) else target
        except Exception as error:
            raise UserError(Problem(f"the plugin {origin} cannot load {name}: {error!r}", key)) from None
        if not (isinstance(found, type) and issubclass(found, _BASES[kind])):
            raise UserError(Problem(f"{name}, from {origin}, must subclass api.{_BASES[kind].__name__}", key))
        return found

    def backend(self, recipe: Recipe, name: str | None = None) -> Backend:
        name = name or recipe.env
        found = self.find("backends", name, "env")
        if missing := found.missing():
            raise UserError(Problem(missing, "env"))
        backend: Backend = found(validated(found.Options, recipe.backends.get(name), f"backends.{name}"))
        return backend

    def task(self, recipe: Recipe) -> Task:
        found = self.find("tasks", recipe.task, "task")
        task: Task = found(recipe, validated(found.Options, recipe.tasks.get(recipe.task), f"tasks.{recipe.task}"))
        refuse_removed_members(task)
        refuse(task_problems(task))
        return task

    def callbacks(self, recipe: Recipe) -> dict[str, Callback]:
        """Create the callbacks that the recipe turns on, by recipe key. They are sorted, since a mapping has no
        order."""
        made = {}
        for name, options in sorted(_turned_on(recipe.callbacks).items()):
            key = f"callbacks.{name}"
            found = self.find("callbacks", name, key)
            refuse(callback_problems(found, key))
            made[key] = found(validated(found.Options, options, key))
        return made

    def has_callbacks(self, recipe: Recipe) -> bool:
        """Whether the recipe turns a callback on, or its task has one."""
        return bool(_turned_on(recipe.callbacks)) or self.find("tasks", recipe.task, "task").Callback is not Callback

    def plugin_options(self, recipe: Recipe) -> dict[str, Any]:
        """The options in the sections `tasks` and `callbacks` that affect a run's result."""
        task, callbacks = recipe.task, _turned_on(recipe.callbacks)
        return {
            "tasks": {task: self._deciding("tasks", task, recipe.tasks.get(task))},
            "callbacks": {name: self._deciding("callbacks", name, one) or True for name, one in callbacks.items()},
        }

    def _deciding(self, kind: str, name: str, written: Any) -> dict[str, Any]:
        """A plugin's options with their defaults and without its `free_keys`, or as written if they no longer
        validate."""
        try:
            options = validated(self.find(kind, name, kind).Options, written)
            return dict(options.model_dump(mode="json", exclude=set(options.free_keys)))
        except (UserError, ValueError):
            return dict(written) if isinstance(written, dict) else {}

    def observers(self, recipe: Recipe) -> Iterator[Callable[[], Observer]]:
        """A constructor for each observer that is on, with its options checked."""
        for name in sorted({*self.names("observers"), *recipe.observers}):
            key, options = f"observers.{name}", recipe.observers.get(name)
            if options is False:
                continue
            try:
                found = self.find("observers", name, key)
            except UserError as error:
                if name in recipe.observers:
                    raise
                self.broken.append(error.problems[0].message)
                continue
            if name in recipe.observers or found.on_by_default:
                yield partial(found, validated(found.Options, None if options is True else options, key))

    def check(self, recipe: Recipe) -> None:
        """Refuse, all at once, everything that is wrong with the plugins' parts of a recipe."""
        problems = list(self._mistyped_sections(recipe))
        checks: list[Callable[[], object]] = [
            lambda: self.backend(recipe),
            lambda: refuse(self.task(recipe).check()),
            lambda: refuse(companion_problems(self.task(recipe))),
            lambda: self.callbacks(recipe),
            lambda: list(self.observers(recipe)),
            lambda: refuse(self._phase_problems(recipe)),
        ]
        for check in checks:
            try:
                check()
            except UserError as error:
                problems += error.problems
        refuse(dict.fromkeys(problems))  # several checks build the task, and so report the same bad option

    def _phase_problems(self, recipe: Recipe) -> Iterator[Problem]:
        for place, phase in enumerate(recipe.phases):
            for problem in self.task(in_phase(recipe, place + 1)).check():
                if (blamed := phase.blamed(problem, place)) is not problem:
                    yield blamed

    def _mistyped_sections(self, recipe: Recipe) -> Iterator[Problem]:
        # Options for a plugin that is not installed here are fine, unless they look like a typo.
        for kind in ("backends", "tasks"):
            for name, options in getattr(recipe, kind).items():
                if name in self._entries[kind]:
                    continue
                if guess := nearest(name, self.names(kind), cutoff=0.8):
                    yield Problem(f"unknown key; did you mean {kind}.{guess}?", f"{kind}.{name}")
                elif not isinstance(options, dict | None) and (advice := advice_for(kind, name)):
                    yield Problem(f"unknown key; {advice}", f"{kind}.{name}")


def _import_plugin(name: str) -> ModuleType:
    if not name.endswith(".py"):
        if (here := str(Path.cwd())) not in sys.path:
            sys.path.append(here)
        return import_module(name)
    path = Path(expand_path(name)).resolve()
    module_name = module_name_of(path)
    return sys.modules.get(module_name) or run_file(path, module_name)


def _turned_on(section: dict[str, Any]) -> dict[str, Any]:
    return {name: None if options is True else options for name, options in section.items() if options is not False}
