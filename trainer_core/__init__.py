"""EnvTrainer trains a model from a recipe, on any engine and any number of devices.

Only the names here and in `trainer_core.api` are public.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainer_core.errors import RunError, UserError
    from trainer_core.jobs.reward_scoring import score_pairs
    from trainer_core.jobs.trainer import EnvTrainer
    from trainer_core.plugins.hooks import hookimpl
    from trainer_core.recipe.schema import Recipe

__all__ = ["EnvTrainer", "Recipe", "RunError", "UserError", "hookimpl", "score_pairs"]

_HOMES = {
    "EnvTrainer": "jobs.trainer",
    "Recipe": "recipe.schema",
    "RunError": "errors",
    "UserError": "errors",
    "hookimpl": "plugins.hooks",
    "score_pairs": "jobs.reward_scoring",
}


def __getattr__(name: str) -> Any:
    # The imports are lazy, so that `trainer --help` stays fast.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
