"""The objects that a user hands over. Importing this needs no torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from torch import nn

    from trainer_core.jobs.objects.order import Order


@dataclass(frozen=True, kw_only=True)
class Parts:
    train_data: Any = None
    valid_data: Any = None
    model: nn.Module | None = None
    collate: Callable[[list[Any]], Any] | None = None
    loss: Callable[[Any, Any], Any] | None = None
    weight: Callable[[Any], Any] | None = None
    optimizer: torch.optim.Optimizer | None = None
    metrics: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    # The remaining fields are for compatibility layers that imitate another trainer.
    order: Order | None = None
    ranks_differ: bool = False
    """Whether each rank has a dataset of its own."""
    tokenizer: Any = None
    side_keys: Sequence[str] = ()
    """Keys of a batch that the model is not given."""
    takes_any_loss: bool = False
    """Whether a loss that depends on how rows are batched gets a note, in place of an error."""
