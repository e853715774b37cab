"""A task's turn before each step, in which it may use the present weights to make the rows that it will train on."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

if TYPE_CHECKING:
    import torch
    from torch import nn

    from trainer_core.model.labels import Batch
    from trainer_core.model.weights.slices import Slice
    from trainer_core.plugins.task import BatchSize

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How a task has answers written. `trainer plan` goes by it too."""

    group: int
    """Answers to each prompt."""
    max_new_tokens: int
    temperature: float = 1.0
    answers_at_once: int = 64
    """The most that a rank writes in one batch, though never less than a group."""
    gather: Literal["auto"] | bool = "auto"
    """Whether a sharded engine holds the whole model while it writes. `auto` does if there is room."""

    @property
    def prompts_at_once(self) -> int:
        return max(1, self.answers_at_once // self.group)


class Sample(NamedTuple):
    ids: list[int]
    """With the token that ended it, if one did."""
    stopped: bool
    entropy: float
    """Of the distributions that its tokens were drawn from, added up."""


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """The same on every rank."""

    rows: Sequence[Any]
    """One or more. They are dealt to ranks and micro-batches, and collated, as any task's are."""
    size: BatchSize
    """The step's. It may count rows that were left out because they add nothing to the loss or its gradient."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """Logged as they are. On held-out rows they are all that is logged, and must have a `loss`."""
    answers: Sequence[Mapping[str, Any]] = ()
    """A few for `answers.jsonl` and the report, each with a `prompt`, an `answer`, `expected` and `correct`."""
    has_signal: bool = True
    """False if no row can teach anything. The step then counts as one with no gradient, whatever a regulariser adds."""


@dataclass(frozen=True, kw_only=True)
class Turn(ABC):
    """Every rank makes the same calls in the same order. Gradients and dropout are off."""

    split: str
    """`train`, or the name of a held-out split."""
    step: int
    """The step to come. On held-out rows, the last one taken."""
    steps: int
    numbers: range
    """Of the rows, in the run's sequence or in their split."""
    device: torch.device

    @abstractmethod
    def share(self, count: int, most: int) -> list[range]:
        """This replica's batches of the numbers below `count`. An exact run has the same batches on any ranks."""

    @abstractmethod
    def sample(
        self, batches: Sequence[Sequence[tuple[Sequence[int], Sequence[int]]]], stops: Sequence[int], how: Sampling
    ) -> list[list[list[Sample]]]:
        """For each prompt of each batch, given as its ids and some seeds, an answer to each seed."""

    @abstractmethod
    def forward(self, fn: Callable[[nn.Module, Batch], torch.Tensor], batches: Sequence[Batch]) -> list[torch.Tensor]:
        """`fn(model, batch)` for each of this replica's batches, which may be none. Call it outside `pooled`."""

    @abstractmethod
    def pooled(self, work: Callable[[], T]) -> list[T]:
        """Runs `work` once for each replica, and gives every rank all the results, sent as JSON. If it raises a
        RunError or UserError anywhere, every rank raises the first, and the run saves and stops."""

    @abstractmethod
    def weights(self) -> Iterable[Slice]:
        """This rank's slices of the present weights, to send to an inference server."""
