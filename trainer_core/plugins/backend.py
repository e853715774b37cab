"""The base classes of backends, which decide how weights are stored, sharded and updated."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from trainer_core.errors import Problem, RunError
from trainer_core.parallel.traffic import Traffic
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
    """The devices, number of ranks and precision of one launch."""

    device: str
    """The device type, `cpu` or `cuda`."""
    precision: str
    """The precision to compute in: `fp32`, `bf16` or `fp16`."""
    ranks: int
    """The number of training processes on all nodes together."""
    ranks_per_node: int


@dataclass(frozen=True)
class ParameterGroup:
    """Trainable parameters that share their optimizer settings."""

    names: tuple[str, ...]
    """The names of the parameters in the model."""
    lr_scale: float
    """The factor by which the scheduled learning rate is multiplied for this group."""
    weight_decay: float


@dataclass
class NormCeiling:
    value: float = math.inf


@dataclass(frozen=True)
class Spec:
    """The settings that an engine must follow. EnvTrainer derives them from the recipe and passes them to the
    backend."""

    recipe: schema.Recipe
    dtype: torch.dtype
    """The dtype to compute in. Trainable weights must also keep fp32 master copies."""
    groups: Sequence[ParameterGroup]
    """The parameter groups, which together name every trainable parameter."""
    blocks: Sequence[str]
    """The module names of the model's repeated layers. They share no parameter, so use them as the units of
    sharding."""
    loss_scale: LossScale
    """The fp16 loss scale. Multiply the loss by its `value` before the backward pass. EnvTrainer updates it between
    steps, and it stays at 1 in other precisions."""
    _optimizer: Callable[..., torch.optim.Optimizer] = field(repr=False)
    own_optimizer: bool = False
    """Whether the task supplies the optimizer, or the groups use different optimizers. If so, do not rely on
    `recipe.optimizer.name`, and call `make_optimizer`."""
    exact: OrderedSum | None = None
    """The gradient accumulator of an exact run, or None in other runs. Pass it the gradients of each backward pass, and
    never average them. Compute from weights of `dtype` without autocast, and update with `make_optimizer` and
    `clip_gradients`."""
    ceiling: NormCeiling = field(default_factory=NormCeiling)
    """The limit that `train.spikes` puts on the gradient norm. Skip the update if the norm is above its `value`, which
    `clip_gradients` checks for you. EnvTrainer changes the value at each step."""
    has_batch_norm: bool = False
    """Whether the model has batch norm. EnvTrainer then combines the statistics of all ranks, with collectives in the
    forward and the backward pass."""

    def param_groups(self, tensors: Callable[[ParameterGroup], Iterable[torch.Tensor]]) -> list[dict[str, Any]]:
        """Return `groups` in the form that torch optimizers take. `tensors(group)` must give the tensors that this rank
        updates for that group."""
        lr = self.recipe.optimizer.lr
        return [
            {"params": list(tensors(g)), "lr": lr * g.lr_scale, "lr_scale": g.lr_scale, "weight_decay": g.weight_decay}
            for g in self.groups
        ]

    def make_optimizer(
        self, tensors: Callable[[ParameterGroup], Iterable[torch.Tensor]], *, cut: bool = False
    ) -> torch.optim.Optimizer:
        """Create the recipe's optimizer. `tensors(group)` must give the fp32 tensors that this rank updates for that
        group.

        If they are sharded or flattened, either pass `cut=True` and then call `spread_owners`, or list
        `whole_tensor_optimizers` in `Backend.limits`.
        """
        return self._optimizer(self.param_groups(tensors), cut=cut)

    def set_rate(self, optimizer: torch.optim.Optimizer, lr: float) -> None:
        """Set the learning rate of each of the optimizer's groups to `lr` times that group's `lr_scale`."""
        for group in optimizer.param_groups:
            group["lr"] = lr * group["lr_scale"]


@dataclass(frozen=True, kw_only=True)
class ModelSize:
    """The parameter counts and settings from which `Backend.memory` makes its estimate."""

    trained: int
    """The number of trainable weights."""
    frozen: int
    """The number of frozen weights."""
    largest_block: int
    """The number of weights in the largest of the model's repeated layers."""
    outside_blocks: int
    """The number of weights outside the repeated layers, such as the embeddings."""
    state_per_weight: float
    """How many fp32 numbers the optimizer keeps for each trainable weight, such as 2 for Adam."""
    itemsize: int
    """The size in bytes of one number of the dtype to compute in."""
    accumulates: bool
    """Whether a step has more than one micro-batch."""
    experts: int = 0
    """How many of the weights belong to routed experts."""
    is_adamw: bool = True
    """Whether plain AdamW updates all the weights, which an engine may do with a kernel of its own."""
    largest_tensor: int = 0
    """The number of weights in the largest trainable tensor."""


@dataclass(frozen=True, kw_only=True)
class StepSize:
    """What one replica computes in a step, from which `Backend.traffic` makes its estimate."""

    micro_batches: int
    """The number of micro-batches."""
    tokens: float
    """The number of tokens in each micro-batch."""
    layers: int
    """The number of repeated layers."""
    width: int
    """The model's hidden size."""
    expert_choices: int
    """How many experts a token is sent to, in all layers together."""
    recomputed: float
    """The share of the layers whose forward pass is run again in the backward pass."""


@dataclass(frozen=True)
class Memory:
    """An estimate of the bytes that an engine needs on one device, not counting activations."""

    computing: float
    """The bytes in use when a backward pass begins."""
    updating: float
    """The most bytes in use from the end of the backward pass to the end of the update."""
    block_buffers: float = 0
    """More bytes that are in use only while the repeated layers run, such as gathered weights and gradient buckets."""
    update_buffers: float = 0
    """More bytes that are in use only during the update, when the activations have been freed."""


@dataclass(frozen=True)
class Update:
    """The outcome of an optimizer step, which `Engine.step` returns."""

    grad_norm: float
    """The norm of the whole unscaled gradient before clipping. It must be the same on every rank."""
    applied: bool
    """Whether the weights were updated. It is False if the gradient was not finite or its norm was above
    `Spec.ceiling`, and the weights and optimizer state must then be unchanged."""


class Engine(ABC):
    """The object that holds and updates one rank's part of the model. `Backend.prepare` creates it.

    EnvTrainer calls the same methods in the same order on every rank, so they may use collectives unless they say
    otherwise.
    """

    is_sharded: bool = True
    """Whether a forward pass communicates with the other replicas, so that all of them must run it together."""
    can_gather: bool = False
    """Set this to True if you implement `evaluate_gathered`. Without it, generation still works on a sharded engine,
    but every rank must run each decoding step together."""
    shows_gradients: bool = False
    """Set this to True if you implement `step_after`. Without it, `trainer_before_update`, `log.layers` and
    `trainer replay` can read only weights, and no gradients."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        removed.refuse_undeclared(cls)

    @abstractmethod
    def accumulate(self, loss_fn: Callable[[nn.Module], torch.Tensor], last: bool) -> None:
        """Compute `loss_fn(model)` for one micro-batch, multiply it by `spec.loss_scale.value`, and run the backward
        pass.

        Sum the gradients over the calls and average them over the replicas. `last` is True for a step's last
        micro-batch.
        """

    @abstractmethod
    def step(self, lr: float) -> Update:
        """Unscale and clip the gradient, update the weights with the learning rate `lr`, and clear the gradient.

        Skip the update if the gradient is not finite, or if its norm is above `spec.ceiling.value`.
        """

    @abstractmethod
    def evaluate(self, fn: Callable[[nn.Module], T]) -> T:
        """Return `fn(model)`, computed with the current weights. EnvTrainer has already turned gradients and dropout
        off."""

    def evaluate_gathered(self, fn: Callable[[nn.Module], None], blocks: Sequence[str]) -> None:
        """Call `fn(model)` with the named `blocks`, and all weights outside blocks, gathered in full.

        Each replica can then run any number of forward passes by itself. It is called only if `can_gather` is True.
        """
        raise RunError(
            f"{type(self).__name__} sets can_gather and has no evaluate_gathered; add it, or unset can_gather"
        )

    @abstractmethod
    def state(self) -> Iterable[Slice]:
        """Return this rank's slices of the weights and the optimizer state, for a checkpoint. A slice that several
        ranks hold is saved once."""

    def weights(self) -> Iterable[Slice]:
        """Return only the weight slices of `state`, with the current fp32 master values for trainable weights.

        It may be called after every update, so it must not communicate, and it must give the same regions each time.
        """
        return (part for part in self.state() if part.kind == "weight")

    def step_after(self, look: Callable[[Callable[[], Iterable[Slice]]], None], lr: float) -> Update:
        """Show the gradient to `look`, and then do the same as `step`. It is called only if `shows_gradients` is True.

        Pass `look` a function that returns this rank's slices of the gradient: averaged over the replicas, still
        multiplied by the loss scale, and not yet clipped.
        """
        raise RunError(
            f"{type(self).__name__} sets shows_gradients and has no step_after; add it, or unset shows_gradients"
        )

    def close(self) -> None:  # noqa: B027
        """Release the engine's resources, and undo any change that it made to the process's global state."""


class Backend(ABC):
    """The base class of a backend, which `--env` selects. It declares its options and limits, and creates the engines.

    Only `prepare` is required. Do not import torch at the top of its module, so that mistakes in a recipe are reported
    quickly. See [Write a backend](../guides/backends.md).
    """

    Options: ClassVar[type[options.Options]] = options.Options
    """The class that defines the keys which a recipe may set under `backends.NAME`."""
    preload: ClassVar[Sequence[str]] = ()
    """The names of modules that are slow to import. CPU workers may import them once and share them."""
    variants: ClassVar[Sequence[Mapping[str, Any]]] = ({},)
    """The sets of option values that `trainer plan` compares, with the fastest first."""

    def __init__(self, options: Any) -> None:
        """Stores the validated instance of `Options` as `self.options`."""
        self.options = options

    @classmethod
    def missing(cls) -> str | None:
        """Return a message with the install command if a dependency is missing, and None otherwise."""
        return None

    def check(self, model: nn.Module, spec: Spec, layout: Layout) -> Iterable[Problem]:
        """Return the reasons why the backend cannot train this model in this layout. It is called before any worker
        starts."""
        return ()

    def limits(self) -> Mapping[str, str]:
        """Return the features that the backend lacks, each with the reason. A recipe that needs one of them is refused.

        The possible keys are `fp16`, `bf16`, `whole_tensor_optimizers`, `coupled_optimizers`, `clip_value`, `compile`
        and `quantize`. A coupled optimizer is one that needs all the tensors at once, and unsharded.
        """
        return {}

    def copies(self, layout: Layout) -> int:
        """Return how many ranks hold the same part of a layer's master weights. Memory estimates use it."""
        return layout.ranks

    def memory(self, size: ModelSize, layout: Layout) -> Memory:
        """Estimate the memory on one device, for `trainer plan`. The default assumes that each device holds all the
        weights, gradients and optimizer state in fp32."""
        held = 4 * size.trained * (2 + size.state_per_weight) + 4 * size.frozen
        return Memory(held, held)

    def traffic(self, size: ModelSize, step: StepSize, layout: Layout) -> Traffic:
        """Estimate the bytes that one device sends in a step, for `trainer plan`. The default assumes one all-reduce of
        fp32 gradients."""
        return Traffic.ring(4 * size.trained, layout.ranks, layout.ranks_per_node) * 2

    def shards_weights(self, layout: Layout) -> bool:
        """Return whether the weights are sharded, so that `Engine.evaluate_gathered` needs memory for another copy of
        them. Memory estimates use it."""
        return False

    def autocasts(self) -> bool:
        """Return whether half precision is computed under autocast, with trainable weights and norms in fp32, instead
        of from half-precision weights. That makes some activations larger. Memory estimates use it."""
        return False

    def why_not_exact(self) -> str | None:
        """Return why the backend does not support exact runs, or None if its engines follow `spec.exact`. The
        conformance kit then tests that claim."""
        return "this backend does not add gradients in a fixed order"

    def first_loss_scale(self) -> float | None:
        """Return the initial fp16 loss scale if the backend's own options set one. It is used if the recipe leaves
        `train.loss_scale` at its default."""
        return None

    def ranks_per_replica(self) -> int:
        """Return how many neighbouring ranks compute on the same rows, as in tensor or context parallelism."""
        return 1

    def replicas_differ(self) -> bool:
        """Return whether each replica keeps its own weights or optimizer state, as in local SGD. If so, checkpoints
        hold every replica's copy."""
        return False

    def ranks_per_row(self) -> int:
        """Return how many ranks of a replica divide each sequence's positions among them with `api.cut_rows`, as in
        context parallelism."""
        return 1

    def describe(self) -> str:
        """Return a few words about the sharding, which are printed at the start of a run. It is called after
        `prepare`."""
        return ""

    @abstractmethod
    def prepare(self, model: nn.Module, spec: Spec, source: Source, world: World) -> Engine:
        """Create and return this rank's engine. It is called on every rank, once torch's process group is running.

        The model's parameters are on the meta device. Allocate their storage, and fill them from `source`.
        """
