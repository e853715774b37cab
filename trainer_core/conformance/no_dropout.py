"""A plugin that turns all dropout off, because dropout masks depend on the number of ranks."""

from torch import nn

from trainer_core.api import hookimpl


@hookimpl(trylast=True)
def trainer_model_built(model: nn.Module) -> None:
    model.eval()
