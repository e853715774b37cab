"""Parts of the plugin API that a release had and this one lacks. A plugin that uses one is told how to upgrade."""

from trainer_core.errors import Problem, UserError

NAMES: dict[str, str] = {
    "Callee": "Write `api.FunctionProcess`, which has the same methods.",
}
"""The upgrade step for each name that `api` has lost."""

MEMBERS: dict[str, dict[str, str]] = {
    "Task": {
        "answers": "Return the prompts from `questions`, and judge the answers with `is_correct`.",
    },
    "Backend": {},
    "Engine": {},
}
"""The same for attributes and methods that the core no longer looks at, by their class."""


def upgrade_error(name: str, step: str, key: str | None = None) -> UserError:
    return UserError(Problem(f"{name} is no longer part of the plugin API. {step} See CHANGELOG.md", key))


def refuse_removed(plugin: object, base: str, key: str) -> None:
    for member, step in MEMBERS[base].items():
        if hasattr(plugin, member):
            raise upgrade_error(f"{type(plugin).__name__} has `{member}`, but {base}.{member}", step, key)
