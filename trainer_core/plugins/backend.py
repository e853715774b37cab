"""A backend says how weights are held and updated."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from trainer_core.errors import Problem, RunError
from trainer_core.plugins import removed
from trainer_core.recipe import options, schema

if TYPE_CHECKING:
    import torch
    from torch import nn

    from trainer_core.model.weights.slices import Slice
    from trainer_core.model.weights.source import Source
    from trainer_core.parallel.world import World
    from trainer_core.plugins.loss_scale import LossScale
    from trainer_core.plugins.ordered_sum import OrderedSum

T = TypeVar("T")


@dataclass(frozen=True)
class Layout:
    """Where a run is to go."""

    device: str
    """`cpu` or `cuda`."""
    precision: str
    """`fp32`, `bf16` or `fp16`."""
    ranks: int
    ranks_per_node: int


@dataclass(frozen=True)
class ParameterGroup:
    names: tuple[str, ...]
    lr_scale: float
    weight_decay: float


@dataclass
class NormCeiling:
    value: float = math.inf


@dataclass(frozen=True)
class Spec:
    """What the recipe asks of an engine."""

    recipe: schema.Recipe
    dtype: torch.dtype
    """The type to compute in. Weights that train keep fp32 master copies."""
    groups: Sequence[ParameterGroup]
    """Every parameter that trains, by its name in the model."""
    blocks: Sequence[str]
    """The names of the model's repeated layers, which share no parameter: the units to shard by."""
    loss_scale: LossScale
    """Multiply the loss by its `value` before the backward pass. The core moves it between steps."""
    _optimizer: Callable[..., torch.optim.Optimizer] = field(repr=False)
    own_optimizer: bool = False
    """Whether the task brings the optimizer, or groups differ in theirs. `recipe.optimizer.name` is then no guide."""
    exact: OrderedSum | None = None
    """In an exact run: hand each pass's gradients to it, and never average them. Compute from weights of `dtype`,
    with no autocast, and update with `make_optimizer` and `clip_gradients`."""
    ceiling: NormCeiling = field(default_factory=NormCeiling)
    """Under `train.spikes` the core moves it between steps. A gradient whose norm is above its `value` is not
    applied; `clip_gradients` sees to that."""
    has_batch_norm: bool = False
    """The core then joins the statistics of all ranks, with collectives in the forward and the backward pass."""

    def param_groups(self, tensors: Callable[[ParameterGroup], Iterable[torch.Tensor]]) -> list[dict[str, Any]]:
        """The groups as torch optimizers take them, over the tensors that this rank updates for each."""
        lr = self.recipe.optimizer.lr
        return [
            {"params": list(tensors(g)), "lr": lr * g.lr_scale, "lr_scale": g.lr_scale, "weight_decay": g.weight_decay}
            for g in self.groups
        ]

    def make_optimizer(
        self, tensors: Callable[[ParameterGroup], Iterable[torch.Tensor]], *, cut: bool = False
    ) -> torch.optim.Optimizer:
        """The recipe's optimizer, over fp32 tensors. If they are `cut` or flattened, say so and call `spread_owners`,
        or else declare the limit `whole_tensor_optimizers`."""
        return self._optimizer(self.param_groups(tensors), cut=cut)

    def set_rate(self, optimizer: torch.optim.Optimizer, lr: float) -> None:
        for group in optimizer.param_groups:
            group["lr"] = lr * group["lr_scale"]


@dataclass(frozen=True, kw_only=True)
class ModelSize:
    """Numbers of weights, for an estimate of memory."""

    trained: int
    frozen: int
    largest_block: int
    outside_blocks: int
    state_per_weight: float
    """The optimizer's fp32 numbers for each weight that trains."""
    itemsize: int
    """Bytes of the type to compute in."""
    accumulates: bool
    """Whether a step has more than one micro-batch."""


@dataclass(frozen=True)
class Memory:
    """Bytes on one device, activations aside."""

    computing: float
    """When a backward pass begins."""
    updating: float
    """From its end through the update."""


@dataclass(frozen=True)
class Update:
    grad_norm: float
    """The norm of the whole unscaled gradient, before clipping; the same on every rank."""
    applied: bool
    """False when the gradient was not finite or above the ceiling: weights and optimizer state were left alone."""


class Engine(ABC):
    """One rank's part of a model in training. Every rank makes the same calls in the same order."""

    is_sharded: bool = True
    """Whether a replica's forward pass needs the other replicas to make theirs."""
    can_gather: bool = False
    """Whether it has `evaluate_gathered`. If a sharded engine has not, its replicas generate each token together."""
    shows_gradients: bool = False
    """Whether it has `step_after`. If not, `trainer_before_update`, `log.layers` and a replay see weights alone."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        removed.refuse_undeclared(cls)

    @abstractmethod
    def accumulate(self, loss_fn: Callable[[nn.Module], torch.Tensor], last: bool) -> None:
        """Run `loss_fn(model)` and its backward pass. Gradients add over calls and average over replicas."""

    @abstractmethod
    def step(self, lr: float) -> Update:
        """Unscale, clip and apply the gradient unless it is not finite, then clear it."""

    @abstractmethod
    def evaluate(self, fn: Callable[[nn.Module], T]) -> T:
        """Return `fn(model)`. The core has turned gradients and dropout off."""

    def evaluate_gathered(self, fn: Callable[[nn.Module], None], blocks: Sequence[str]) -> None:
        """If it `can_gather`: call `fn(model)` with these blocks and the weights outside all blocks held whole,
        so that each replica may make any number of forward passes."""
        raise RunError(f"{type(self).__name__} sets can_gather and has no evaluate_gathered; add it, or unset that")

    @abstractmethod
    def state(self) -> Iterable[Slice]:
        """The weights and optimizer state that this rank holds. The core writes a slice held by several once."""

    def weights(self) -> Iterable[Slice]:
        """Those of `state`, with the current fp32 master values of the weights that train. It may be called after
        every update, so it must not communicate, and must give the same regions each time."""
        return (part for part in self.state() if part.kind == "weight")

    def step_after(self, look: Callable[[Callable[[], Iterable[Slice]]], None], lr: float) -> Update:
        """`step`, for an engine that `shows_gradients`. First call `look` with a function that gives this rank's
        slices of the gradient, averaged over replicas, still scaled and not yet clipped."""
        raise RunError(f"{type(self).__name__} sets shows_gradients and has no step_after; add it, or unset that")

    def close(self) -> None:  # noqa: B027
        """Undo anything done to the process."""


class Backend(ABC):
    """Makes engines. Keep torch out of its module's imports, so that recipe errors stay quick."""

    Options: ClassVar[type[options.Options]] = options.Options
    """Its part of the recipe, `backends.NAME`."""
    preload: ClassVar[Sequence[str]] = ()
    """Slow modules that CPU workers may import once and share."""
    variants: ClassVar[Sequence[Mapping[str, Any]]] = ({},)
    """The options that `trainer plan` compares, fastest first."""

    def __init__(self, options: Any) -> None:
        self.options = options

    @classmethod
    def missing(cls) -> str | None:
        """If the engine is not installed, a message with the command that installs it."""
        return None

    def check(self, model: nn.Module, spec: Spec, layout: Layout) -> Iterable[Problem]:
        """Why this model cannot be trained rightly in this layout. Called before any worker starts."""
        return ()

    def limits(self) -> Mapping[str, str]:
        """What it cannot do, and why:

        The keys are `fp16`, `bf16`, `whole_tensor_optimizers`, `coupled_optimizers`, `clip_value`, `compile`,
        `quantize`. A coupled optimizer needs all the tensors at once, and whole."""
        return {}

    def copies(self, layout: Layout) -> int:
        """How many ranks hold the same part of a layer's master weights, for an estimate of memory."""
        return layout.ranks

    def memory(self, size: ModelSize, layout: Layout) -> Memory:
        """An estimate for one device. This one is for a whole model with fp32 weights and gradients on each."""
        held = 4 * size.trained * (2 + size.state_per_weight) + 4 * size.frozen
        return Memory(held, held)

    def shards_weights(self, layout: Layout) -> bool:
        """For an estimate: whether `Engine.evaluate_gathered` takes room for another copy of them."""
        return False

    def why_not_exact(self) -> str | None:
        """None claims that its engines honour `spec.exact`, which the conformance kit then tests."""
        return "this backend does not add gradients in a fixed order"

    def first_loss_scale(self) -> float | None:
        """Where its own options start fp16's scale. That counts if the recipe leaves `train.loss_scale` as it is."""
        return None

    def ranks_per_replica(self) -> int:
        """How many neighbouring ranks compute on the same rows."""
        return 1

    def replicas_differ(self) -> bool:
        """Whether replicas keep weights or optimizer state of their own, as in local SGD. Each one's is then saved."""
        return False

    def ranks_per_row(self) -> int:
        """How many of those divide each row's positions, through `api.cut_rows`."""
        return 1

    def describe(self) -> str:
        """A few words on the layout, for the start of a run. Called after `prepare`."""
        return ""

    @abstractmethod
    def prepare(self, model: nn.Module, spec: Spec, source: Source, world: World) -> Engine:
        """Give storage to the model's parameters, which are on the meta device, and fill them from `source`."""
