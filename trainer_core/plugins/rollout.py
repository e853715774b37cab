"""Roll-outs: before each step, a task may use the current weights to generate the rows that it trains on."""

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
    """The settings for generating answers in a roll-out. `trainer plan` also uses them to estimate memory."""

    group: int
    """The number of answers to generate for each prompt."""
    max_new_tokens: int
    """The maximum number of tokens in an answer."""
    max_length: int | None = None
    """The maximum number of tokens in a prompt and its answer together."""
    temperature: float = 1.0
    """The sampling temperature."""
    answers_at_once: int = 64
    """The maximum number of answers that a rank generates in one batch. A batch always holds at least one group."""
    gather: Literal["auto"] | bool = "auto"
    """Whether a sharded engine gathers the whole model while it generates. `auto` does so if there is enough memory."""
    continues: bool = False
    """Whether the prompts of one call of `Turn.sample` may continue the answers of the previous call, as the turns of a
    dialogue do. The answers' keys and values are then kept for that call."""

    @property
    def prompts_at_once(self) -> int:
        """The number of prompts in one batch of generation."""
        return max(1, self.answers_at_once // self.group)


class Sample(NamedTuple):
    """One generated answer, which `Turn.sample` returns."""

    ids: list[int]
    """The generated token ids, including the stop token if there was one."""
    stopped: bool
    """Whether the answer ended with a stop token, and was not truncated at the length limit."""
    entropy: float
    """The summed entropy of the distributions from which the tokens were sampled."""
    log_probs: list[float] | None = None
    """The log-probability with which each token was sampled, at the sampling temperature. A sampler of your own should
    give them, so that GRPO can correct for its differences. `Turn.sample` uses the weights that train, and gives
    None."""


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """The rows and metrics of one step, which `Task.roll_out` returns. It must be the same on every rank."""

    rows: Sequence[Any]
    """The rows to train on, at least one. They are divided among ranks and micro-batches, and collated as usual."""
    size: BatchSize
    """The size of the whole step. It may count rows that were left out because they add nothing to the loss or its
    gradient."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """Numbers that are logged unchanged. In validation, if they include no `loss`, the task's `loss` is computed on the
    rows."""
    answers: Sequence[Mapping[str, Any]] = ()
    """A few answers to show in `answers.jsonl` and the report, each with the keys `prompt`, `answer`, `expected` and
    `correct`."""
    has_signal: bool = True
    """Set this to False if no row gives a learning signal. The step then counts as one without a gradient, even if a
    regulariser has one."""


@dataclass(frozen=True, kw_only=True)
class Turn(ABC):
    """The access to the current model that `Task.roll_out` is given, for generating and scoring answers.

    Every rank must call the same methods in the same order. Gradients and dropout are off.
    """

    split: str
    """The split that the rows come from: `train`, or the name of a held-out split."""
    step: int
    """The number of the step that is about to train. In validation, it is that of the last completed step."""
    steps: int
    """The length of the run, in steps."""
    numbers: range
    """The indices of the rows, in the run's training order or in their held-out split."""
    device: torch.device
    """This rank's device."""

    @abstractmethod
    def share(self, count: int, most: int) -> list[range]:
        """Divide `range(count)` into batches of at most `most`, and return this replica's batches. In an exact run, the
        batches do not depend on the number of ranks."""

    @abstractmethod
    def sample(
        self, batches: Sequence[Sequence[tuple[Sequence[int], Sequence[int]]]], stops: Sequence[int], how: Sampling
    ) -> list[list[list[Sample]]]:
        """Generate answers. Each batch is a list of pairs: a prompt's token ids, and one seed for each answer to it.

        An answer ends at any token in `stops`. The result is indexed by batch, then by prompt, then by seed. Unless
        the run is exact, a later batch's answers take the places of an earlier one's as those end.
        """

    @abstractmethod
    def forward(self, fn: Callable[[nn.Module, Batch], torch.Tensor], batches: Sequence[Batch]) -> list[torch.Tensor]:
        """Return `fn(model, batch)` for each of this replica's batches, of which there may be none. Do not call it
        inside `pooled`."""

    @abstractmethod
    def pooled(self, work: Callable[[], T]) -> list[T]:
        """Run `work` once on each replica, and return all the results on every rank. The results must be JSON data.

        If `work` raises a `RunError` or `UserError` on any replica, the run saves and stops with the first such error.
        """

    @abstractmethod
    def recorded(
        self, requests: Mapping[str, Any], work: Callable[[], Mapping[str, Any]], can_repeat: bool = False
    ) -> dict[str, Any]:
        """Like `pooled`, for work that may give another result next time, such as a call to a tool.

        `requests` has this replica's inputs, under keys that are unique in the step and do not depend on the ranks.
        `work` returns a result for each key. Both must be JSON data. The results of all replicas are returned, and are
        saved in the run's journal. `trainer replay` reads them from there, and does not call `work`. If a request is
        not in the journal, the replay fails, unless `can_repeat` lets it call `work`.
        """

    @abstractmethod
    def weights(self) -> Iterable[Slice]:
        """Return this rank's slices of the current weights, for example to send them to an inference server."""
