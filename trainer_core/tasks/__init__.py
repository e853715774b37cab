"""The built-in tasks. They register as any plugin does."""

from trainer_core.plugins.hooks import hookimpl


@hookimpl
def trainer_register_tasks() -> dict[str, str]:
    return {"pretrain": "trainer_core.tasks.pretrain:Pretrain"}
