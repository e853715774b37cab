"""Describes causal attention by example offsets and a window, instead of transformers' length x length mask."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, nn
from transformers import AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from trainer_core.errors import RunError
from trainer_core.model.families import SEPARATING_MODELS
from trainer_core.model.frozen import is_companion
from trainer_core.model.towers import towers_of

_STOCK_PACKAGES = ("transformers", "kernels")  # the second, if installed, wraps some layers of the first
_TAKING_SPANS: WeakSet[nn.Module] = WeakSet()


class SharedKeys(NamedTuple):
    """The tokens that each example attends to, if it starts with tokens that lie in earlier examples."""

    places: Tensor
    """The places in the flattened rows of each example's tokens, the shared ones first."""
    offsets: Tensor
    """Where each example starts in `places`, and where the last ends."""
    sources: Tensor
    """`places` as padded rows."""
    own: Tensor
    """Each query's place in those rows, flattened."""


class Spans(NamedTuple):
    """A token sees itself and what comes before it in its own example, as far back as the window."""

    offsets: Tensor | None
    """Where each example starts in the flattened rows, and where the last ends. None if each row is one example."""
    window: int | None = None
    group: Any = None
    """The context-parallel group, whose ranks each hold a part of every row."""
    keys: SharedKeys | None = None

    def dense(self, rows: int, length: int, device: torch.device) -> Tensor:
        mask = torch.ones(length, length, dtype=torch.bool, device=device).tril()
        mask = mask if self.window is None else mask.triu(1 - self.window)
        return mask[None, None] if self.offsets is None else mask & _same_example(self.offsets, rows, length)


_current: ContextVar[Spans | None] = ContextVar("spans", default=None)


def study_masks(model: Any) -> None:
    """Records whether the model can take `Spans` in place of a mask. Call it before an engine adds its hooks.

    A model with custom code or hooks around its attention keeps a real mask, as that code may read it.
    """
    config = getattr(model, "config", None)
    if getattr(config, "model_type", None) not in SEPARATING_MODELS:
        return
    if getattr(model.config.get_text_config(), "num_kv_shared_layers", 0):  # Gemma 4 then slices its masks
        return
    towers = tuple(f"{name}." for name in towers_of(model))
    own = ((name, one) for name, one in model.named_modules() if not is_companion(name) and not name.startswith(towers))
    attending = [name for name, one in own if hasattr(one, "is_causal")]
    around = {".".join(name.split(".")[:depth]) for name in attending for depth in range(name.count(".") + 2)}
    readers = [module for module in map(model.get_submodule, around) if type(module) is not nn.ModuleList]
    if len(attending) == model.config.get_text_config().num_hidden_layers and all(map(_is_stock, readers)):
        _TAKING_SPANS.add(model)


def reads_no_masks(model: Any) -> bool:
    return model in _TAKING_SPANS


def takes_spans(model: Any) -> bool:
    return (
        reads_no_masks(model)
        and model.config._attn_implementation == "sdpa"
        and AttentionMaskInterface()["sdpa"] is spans_or_mask
    )


@contextmanager
def masks_as_spans(input_ids: Tensor, spans: Spans) -> Iterator[Tensor]:
    """Wraps a forward pass, and yields its `attention_mask`.

    Without a mask, transformers would wait for the device in order to find the packed examples.
    """
    token = _current.set(spans)
    try:
        yield torch.ones_like(input_ids, dtype=torch.bool)
    finally:
        _current.reset(token)


def _is_stock(module: nn.Module) -> bool:
    def is_foreign(function: Any) -> bool:
        return getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0] not in _STOCK_PACKAGES

    hooked = module._forward_pre_hooks or module._forward_hooks_with_kwargs
    return not hooked and not is_foreign(inspect.unwrap(inspect.getattr_static(module, "forward"), stop=is_foreign))


def spans_or_mask(*args: Any, **asked: Any) -> Any:
    if (spans := _current.get()) is None:
        return sdpa_mask(*args, **asked)
    rows, length, window = asked["batch_size"], asked["kv_length"], asked.get("local_size")
    if spans.group is not None or spans.keys is not None:
        if not asked.get("allow_is_causal_skip", True):
            feature = "context parallelism" if spans.keys is None else "sharing prompts"
            raise RunError(f"this model's attention has its own mask pattern, which {feature} does not support")
        return spans._replace(window=window)
    if not asked.get("allow_is_causal_skip", True):  # the model has a pattern of its own
        mask = sdpa_mask(*args, **asked | {"allow_is_bidirectional_skip": False})
        return mask if spans.offsets is None else mask & _same_example(spans.offsets, rows, length)
    spans = Spans(spans.offsets, window if window is not None and window < length else None)
    return None if spans.offsets is None and spans.window is None else spans


def _same_example(offsets: Tensor, rows: int, length: int) -> Tensor:
    places = torch.arange(rows * length, dtype=offsets.dtype, device=offsets.device)
    numbers = torch.bucketize(places, offsets, right=True).view(rows, 1, length)
    return numbers[..., None] == numbers[..., None, :]
