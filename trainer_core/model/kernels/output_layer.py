"""Replaces a model's output layer with the chunked loss, if a trial forward pass shows that they are equivalent."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from trainer_core.model.kernels.chunk_scores import Scoring, Squash, by_fused_softmax
from trainer_core.model.kernels.chunked_loss import chunked_loss, product_type
from trainer_core.model.kernels.compiling import Compiler
from trainer_core.model.towers import towers_of

_SCORINGS: WeakKeyDictionary[nn.Module, Scoring] = WeakKeyDictionary()


class _Decoded(tuple[Tensor]):
    """Imitates the output of any decoder."""

    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None


def study_output_layer(model: Any) -> None:
    """Records whether the model can use the fused loss. Call it before an engine adds hooks. It needs no weights."""
    head = model.get_output_embeddings() if hasattr(model, "get_decoder") else None
    if type(head) is not nn.Linear or any(_is_patched(module) for module in (model, head)):
        return
    if model.config.is_encoder_decoder:  # BART adds a bias to its logits, which has not been read yet
        return
    # Each column gets its own value, so a bias, mask or truncation of the vocabulary shows too.
    probe = torch.linspace(-40, 40, head.out_features).repeat(1, 3, 1)
    probe[0, 0], probe[0, 1] = 2.0**-20, 2.0**60
    decoded = _Decoded([torch.zeros(1, 3, head.in_features)])
    decoder = model.base_model if towers_of(model) and model.base_model is not model else model.get_decoder()
    try:
        with patched_forward(decoder, lambda *_, **__: decoded), patched_forward(head, lambda _: probe.clone()):
            logits = model(input_ids=torch.zeros(1, 3, dtype=torch.long), use_cache=False).logits
        scale, limit = logits[0, 0, 0].item() * 2**20, logits[0, 1, 0].item()
    except Exception:  # a model that needs more than this keeps its own output layer
        return
    squash = Squash(scale, limit if 0 < limit < 2**30 else None)
    if logits.shape == probe.shape and torch.allclose(squash.apply_(probe), logits, rtol=1e-6, atol=1e-6):
        _SCORINGS[model] = Scoring(squash)


def compile_output_layer(model: nn.Module, compiler: Compiler) -> None:
    if is_fused(model):
        _SCORINGS[model] = Scoring(_SCORINGS[model].squash, compiler.compiled(by_fused_softmax))


def forget_output_layer(model: nn.Module) -> None:
    _SCORINGS.pop(model, None)


def is_fused(model: nn.Module) -> bool:
    return model in _SCORINGS


def fused_loss(
    model: Any,
    labels: Tensor,
    kept: Tensor,
    inputs: Mapping[str, Any],
    each: bool,
    z_weight: float,
    score: Any = None,
    temperature: float = 1.0,
) -> tuple[Tensor, list[Tensor]]:
    """Returns the loss at the flattened positions `kept`, summed unless `each`, for a model that `is_fused`.

    With a `z_weight`, the gradient includes the z-loss, and the second result holds the log-sum-exps. `score` is
    described in `Scoring`.
    """
    own = _SCORINGS[model].squash
    squash = Squash(own.scale / temperature, own.cap and own.cap / temperature)
    scoring = replace(_SCORINGS[model], squash=squash, z_weight=z_weight, normalisers=[], score=score)
    head, found = model.get_output_embeddings(), []

    # The loss is computed as the layer's forward, so that an engine's hooks gather the weights for it.
    def forward(hidden: Tensor) -> Tensor:
        rows, wanted = hidden.reshape(len(labels), -1), labels
        if len(kept) < len(rows):
            rows, wanted = rows.index_select(0, kept), labels.index_select(0, kept)
        return chunked_loss(rows, head.weight, head.bias, wanted, scoring, each)

    def take(module: nn.Module, arguments: Any, loss: Tensor) -> Tensor:
        found.append(loss)
        return loss.new_zeros(1, 1, head.out_features)

    with patched_forward(head, forward), head.register_forward_hook(take):
        model(**inputs)
    (loss,) = found
    return loss, scoring.normalisers


def logits_on_demand(model: Any, inputs: Mapping[str, Any]) -> Callable[[Tensor], Tensor]:
    """Runs a model that `is_fused` without gradients. Returns a function from flattened positions to fp32 logits."""
    head, squash = model.get_output_embeddings(), _SCORINGS[model].squash
    found: list[Any] = []

    # Only while the layer runs is an engine sure to have gathered its weights. The views keep them.
    def forward(hidden: Tensor) -> Tensor:
        dtype = product_type(head.weight)
        found.extend(one if one is None else one.detach().to(dtype) for one in (hidden, head.weight, head.bias))
        return hidden.new_zeros(1, 1, head.out_features)

    with torch.no_grad(), patched_forward(head, forward):
        model(**inputs)
    hidden, weight, bias = found

    def logits(places: Tensor) -> Tensor:
        wide = torch.mm(hidden.flatten(0, 1).index_select(0, places), weight.T).float()
        return squash.apply_(wide if bias is None else wide.add_(bias))

    return logits


def _is_patched(module: nn.Module) -> bool:
    return bool(module._forward_hooks or "forward" in vars(module))


@contextmanager
def patched_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    earlier, module.forward = vars(module).get("forward"), forward
    try:
        yield
    finally:
        del module.forward
        if earlier is not None:
            module.forward = earlier
