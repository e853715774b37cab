"""The recipe's `model` section."""

from typing import Self

from pydantic import model_validator

from trainer_core.recipe.options import FreeKeys, Options
from trainer_core.recipe.values import Count, Text, Texts


class Model(Options):
    path: Text | None = None
    """A folder or hub name. Without one, `config` is a whole config and the weights are fresh."""
    config: FreeKeys = {}
    """Changes to the transformers config. A whole config needs `model_type`; its vocabulary defaults to the
    tokenizer's."""
    tokenizer: Text | None = None
    """A folder, a hub name or `bytes`. Defaults to `path`."""
    freeze: Texts = []
    """Patterns of parameter names that do not train."""
    load_at_once: Count = 2
    """Ranks of one node that read weights at the same time."""
    activation_checkpointing: bool = False
    """Compute each block's activations again in the backward pass, to save memory."""
    lora: None = None
    """Reserved: LoRA is not available yet."""

    @model_validator(mode="after")
    def _names_a_model(self) -> Self:
        if self.path is None and "model_type" not in self.config:
            raise ValueError("give model.path (a folder or hub name), or model.config with a model_type such as llama")
        return self
