"""Losses that train beside the next-token loss, and are logged apart from it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from torch import Tensor


@dataclass
class Auxiliary:
    """What the recipe asks of one training pass, and what `next_token_loss` leaves of it."""

    z_weight: float
    balance_weight: float
    logged: dict[str, Tensor] = field(default_factory=dict)
    """Weighted sums, by their names in the record."""
    added: list[Tensor] = field(default_factory=list)
    """Those that are still to be trained on. The z-loss is not: its gradient comes with the loss's."""
    expert_counts: list[Tensor] = field(default_factory=list)
    """Tokens for each layer and expert."""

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
