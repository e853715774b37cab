"""Losses that train beside the next-token loss, and are logged apart from it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from torch import Tensor


@dataclass
class Auxiliary:
    """The auxiliary loss weights for one training pass, and the results that `next_token_loss` records."""

    z_weight: float
    balance_weight: float
    logged: dict[str, Tensor] = field(default_factory=dict)
    """The weighted sum of each auxiliary loss, by its name in the logged record."""
    added: list[Tensor] = field(default_factory=list)
    """The losses still to be added before the backward pass. The z-loss's gradient is already in the main loss."""
    expert_counts: list[Tensor] = field(default_factory=list)
    """The number of tokens routed to each expert in each layer."""

    def log(self, name: str, total: Tensor) -> None:
        self.logged[name] = self.logged.get(name, 0) + total.detach()


_current: ContextVar[Auxiliary | None] = ContextVar("auxiliary", default=None)
current = _current.get


@contextmanager
def collecting(z_weight: float, balance_weight: float) -> Iterator[Auxiliary]:
    token = _current.set(found := Auxiliary(z_weight, balance_weight))
    try:
        yield found
    finally:
        _current.reset(token)
