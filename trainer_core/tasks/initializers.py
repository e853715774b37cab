"""`model.init`: scaled output projections and muP, through the hooks that any plugin has."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from trainer_core.api import Problem, UserError, hookimpl

if TYPE_CHECKING:
    from torch import Tensor

_INTO_RESIDUAL = ("o_proj", "out_proj", "down_proj", "dense", "dense_4h_to_h", "fc2", "w2")


@hookimpl
def trainer_initialize(name: str, values: Tensor, model: Any, recipe: Any) -> None:
    init = recipe.model.init
    if init.scale_outputs and _is_into_residual(name):
        values /= math.sqrt(2 * model.config.get_text_config().num_hidden_layers)
    # muP with no multiplier in the forward pass, so that the finished model is an ordinary one.
    if init.mup_base_width and name in (widening := _widening(model)):
        values /= _width_ratio(model, recipe) ** widening[name]


@hookimpl
def trainer_parameter_groups(model: Any, recipe: Any) -> list[dict[str, Any]] | None:
    init, optimizer = recipe.model.init, recipe.optimizer
    if init.scale_outputs and not any(_is_into_residual(name) for name, _ in model.named_parameters()):
        message = f"this model has no layer called {', '.join(_INTO_RESIDUAL)}; use the hook trainer_initialize"
        raise UserError(Problem(message, "model.init.scale_outputs"))
    if not init.mup_base_width:
        return None
    if optimizer.name.lower() not in ("adam", "adamw"):
        message = "muP scales the learning rates for Adam only; use optimizer.name adamw"
        raise UserError(Problem(message, "model.init.mup_base_width"))
    if (head := model.get_output_embeddings()) is None or head.weight is model.get_input_embeddings().weight:
        message = "needs an output layer that is not tied to the embeddings; set model.config.tie_word_embeddings=false"
        raise UserError(Problem(message, "model.init.mup_base_width"))
    # Weight decay is multiplied by the learning rate, and their product must stay the same.
    ratio = _width_ratio(model, recipe)
    return [
        {"match": list(_widening(model)), "lr": optimizer.lr / ratio, "weight_decay": optimizer.weight_decay * ratio}
    ]


def _is_into_residual(name: str) -> bool:
    return name.removesuffix(".weight").rpartition(".")[2] in _INTO_RESIDUAL


def _width_ratio(model: Any, recipe: Any) -> float:
    return float(model.config.get_text_config().hidden_size / recipe.model.init.mup_base_width)


def _widening(model: Any) -> dict[str, float]:
    """Maps each matrix whose input grows with the width to the power of the ratio that divides its initial values."""
    from torch import nn

    found = {}
    for path, module in model.named_modules():
        for name, weight in module.named_parameters(path, recurse=False):
            if weight.ndim > 1 and not name.endswith("bias") and not isinstance(module, nn.Embedding | nn.Conv1d):
                found[name] = 1.0 if module is model.get_output_embeddings() else 0.5
    return found
