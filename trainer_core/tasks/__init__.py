"""The built-in tasks. They register as any plugin does."""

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
        "distill": "trainer_core.tasks.distill:Distill",
    }
