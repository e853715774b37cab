"""Refuses the mistakes in a plugin's classes that would otherwise go unnoticed, or show only late in a run."""

import inspect
from collections.abc import Iterator

from trainer_core.errors import Problem, choose_from
from trainer_core.model.companions import Companion
from trainer_core.plugins.callback import Callback
from trainer_core.plugins.task import Task
from trainer_core.recipe.options import Options

_METHODS = {name: one for name, one in vars(Callback).items() if inspect.isfunction(one)}
_EVENT_PREFIXES = ("on_", "before_", "after_", "between_")


def callback_problems(kind: type[Callback], key: str) -> Iterator[Problem]:
    name, events = kind.__name__, [one for one in _METHODS if one.startswith(_EVENT_PREFIXES)]
    if not (isinstance(kind.Options, type) and issubclass(kind.Options, Options)):
        yield Problem(f"{name}.Options must subclass api.Options", key)
    for member, _ in inspect.getmembers(kind, inspect.isfunction):
        if member.startswith(_EVENT_PREFIXES) and member not in events:
            fix = f"{choose_from(member, events)}. If it is a helper, start its name with an underscore"
            yield Problem(f"{name}.{member} is not an event, so it would never be called; {fix}", key)
    for method, expected in _METHODS.items():
        parameters = list(inspect.signature(expected).parameters)
        try:
            inspect.signature(getattr(kind, method)).bind(*parameters)
        except TypeError:
            yield Problem(f"{name}.{method} has the wrong parameters; write {method}({', '.join(parameters)})", key)
    if (kind.state_dict is Callback.state_dict) != (kind.load_state_dict is Callback.load_state_dict):
        yield Problem(f"{name} needs both state_dict and load_state_dict, or a resume would lose its state", key)


def task_problems(task: Task) -> Iterator[Problem]:
    name, has_own = type(task).__name__, type(task).roll_out is not Task.roll_out
    if has_own and not task.rolls_out:  # it would never be called
        step = "Set `rolls_out = True` on the class. See CHANGELOG.md"
        yield Problem(f"{name} has a `roll_out`, but does not declare it. {step}", "task")
    if task.rolls_out and not has_own:
        yield Problem(f"{name} declares `rolls_out`, but has no `roll_out`; add that method", "task")
    if hasattr(task, "state_dict"):
        fix = "move it to the task's `Callback`, as docs/guides/callbacks.md#state-in-a-task shows"
        yield Problem(f"{name}.state_dict would never be called; {fix}", "task")
    yield from callback_problems(task.Callback, "task")


def companion_problems(task: Task) -> Iterator[Problem]:
    for name, companion in task.companions().items():
        if isinstance(companion, Companion):
            yield from companion.check()
        else:
            fix = "give api.Reference(), api.Teacher(path, key) or api.Pretrained(path, key)"
            yield Problem(f"the companion {name} is {companion!r}; {fix}", "task")
