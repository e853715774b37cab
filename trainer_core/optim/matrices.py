"""The parameters that Muon can update."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch import nn

from trainer_core.model.experts import stacked_weights
from trainer_core.model.fused import Parts


def matrices(model: nn.Module, fused: Mapping[nn.Parameter, Parts]) -> set[nn.Parameter]:
    """Returns the matrices and stacks of expert matrices. Single rows and stacked biases count as vectors."""
    flat = {one for name, one in model.named_parameters() if one.ndim == 2 and not name.endswith("bias")}
    plain = {one for one in (*flat, *stacked_weights(model).values()) if min(one.shape[-2:]) > 1} - fused.keys()
    return plain | {one for one, parts in fused.items() if min(parts.largest) > 1}


def hidden_parameters(model: nn.Module, blocks: Sequence[str], heads: Sequence[str]) -> set[nn.Parameter]:
    """Returns the parameters in the model's blocks, or in all of it if it has none, except embeddings and heads."""
    outer = [one for one in model.modules() if isinstance(one, nn.Embedding | nn.EmbeddingBag)]
    outer += [one for name, one in model.named_modules() if name in heads] + _output_layer(model)
    inner = {one for name in blocks or [""] for one in model.get_submodule(name).parameters()}
    return inner - {one for module in outer for one in module.parameters()}


def _output_layer(model: Any) -> list[nn.Module]:
    with suppress(AttributeError, NotImplementedError):
        return [one for one in [model.get_output_embeddings()] if one is not None]
    linear: list[nn.Module] = [one for one in model.modules() if isinstance(one, nn.Linear)]
    return linear[-1:]
