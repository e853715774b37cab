"""The callbacks that a recipe can turn on. They register as any plugin does."""

from trainer_core.api import hookimpl


@hookimpl
def trainer_register_callbacks() -> dict[str, str]:
    return {"ema": "trainer_core.callbacks.ema:MovingAverage"}
