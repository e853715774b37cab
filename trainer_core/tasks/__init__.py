"""The built-in tasks. They register as any plugin does, and a plugin may import their classes from here."""

from pkgutil import resolve_name
from typing import Any

from trainer_core.api import hookimpl
from trainer_core.tasks.initializers import trainer_initialize, trainer_parameter_groups

__all__ = ["trainer_initialize", "trainer_parameter_groups", "trainer_register_tasks"]


@hookimpl
def trainer_register_tasks() -> dict[str, str]:
    return {
        "pretrain": "trainer_core.tasks.pretrain:Pretrain",
        "sft": "trainer_core.tasks.sft:SupervisedFineTuning",
        "grpo": "trainer_core.tasks.grpo.task:Grpo",
        "reward": "trainer_core.tasks.reward:Reward",
        "dpo": "trainer_core.tasks.dpo:DirectPreference",
        "kto": "trainer_core.tasks.kto:KahnemanTversky",
        "classify": "trainer_core.tasks.classify.task:Classify",
        "distill": "trainer_core.tasks.distill:Distill",
    }


def __getattr__(name: str) -> Any:
    # Lazy, so that a recipe imports only its own task.
    for path in trainer_register_tasks().values():
        if path.endswith(f":{name}"):
            return resolve_name(path)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
