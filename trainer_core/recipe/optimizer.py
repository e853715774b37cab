"""The recipe's `optimizer` and `schedule`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from trainer_core.recipe.options import FreeKeys, Options
from trainer_core.recipe.values import Beta, Count, NonNegative, Positive, Rate, Span, Text, Texts


class GroupRule(Options):
    """The learning rate, weight decay and optimizer for the parameters whose names match."""

    match: Texts
    """Name patterns of the parameters in this group. A parameter belongs to the first group that matches it."""
    lr: Rate | None = None
    """The group's peak learning rate, as a number or as a percentage of `optimizer.lr` (`10%`). It follows the schedule
    in proportion."""
    weight_decay: NonNegative | None = None
    """The group's weight decay. It applies to every parameter in the group, including biases and norms."""
    optimizer: Text | None = None
    """A separate optimizer for this group, named as in `optimizer.name`. Here `muon` updates every matrix that matches,
    even an embedding."""
    args: FreeKeys = {}
    """The arguments of the group's own optimizer, which may include `betas` and `eps`. That optimizer does not use
    `optimizer.args`."""

    @model_validator(mode="after")
    def _args_have_an_optimizer(self) -> Self:
        if self.args and self.optimizer is None:
            raise ValueError("args needs the group to have its own optimizer; name one, as in optimizer: adamw")
        return self


class MuonArgs(Options):
    """The `args` of `muon`."""

    momentum: Beta = 0.95
    nesterov: bool = True
    ns_steps: Annotated[Count, Field(lt=100)] = 5
    precision: Literal["auto", "bf16", "fp32"] = "auto"


def is_muon(name: str) -> bool:
    return name.lower() == "muon"


def is_8bit(name: str) -> bool:
    return name.lower() == "adamw_8bit"


class Optimizer(Options):
    open_keys = ("lr", "weight_decay")
    kind_key = "name"

    name: Text = "adamw"
    """The optimizer: `adamw`, `adam`, [`adamw_8bit`](../guides/optimizers.md#8-bit-adamw), `sgd`, `adafactor`,
    [`muon`](../guides/optimizers.md#muon), or the import path of a torch optimizer class."""
    lr: Positive = 2e-4
    """The peak learning rate. Its [default](defaults.md) depends on the task and the model."""
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """The decay rates of Adam's two moving averages. Other optimizers get them too if they take `betas`."""
    eps: Positive = 1e-8
    """The term that is added to Adam's denominator for numerical stability."""
    weight_decay: NonNegative = 0.1
    """The decoupled weight decay, which applies to matrices and embeddings. The default is 0.1 in pretraining and 0 in
    fine-tuning."""
    clip_norm: NonNegative | None = 1.0
    """The global gradient norm is clipped to this value. `null` or 0 turns clipping off."""
    clip_value: Positive | None = None
    """Each element of the gradient is clipped to this absolute value, after `clip_norm` is applied."""
    args: FreeKeys = {}
    """Further keyword arguments for the optimizer's class, as in `{momentum: 0.9}`."""
    groups: list[GroupRule] = []
    """A list of rules that give some parameters their own learning rate, weight decay or optimizer, by name pattern."""
    split_fused: bool = True
    """Let the optimizer treat each matrix of a [fused tensor](../guides/optimizers.md#fused-tensors) as a separate
    weight. If the recipe leaves this out, a resumed run keeps its earlier value."""


class Schedule(Options):
    name: Literal["constant", "linear", "cosine", "one_cycle", "wsd"] = "cosine"
    """The learning rate schedule after the warm-up: `constant`, `linear`, `cosine`, `one_cycle` or `wsd`
    (warmup-stable-decay). `one_cycle` follows torch's `OneCycleLR`, which has its own final learning rate."""
    warmup: Span = "3%"
    """The length of the warm-up, in steps (`10`), as a percentage of the run (`3%`) or in epochs (`1 epoch`). It is
    rounded up to whole steps."""
    min_lr: Rate = "10%"
    """The learning rate at the end of the decay, as a number or as a percentage of `optimizer.lr`."""
    decay: Span = "10%"
    """The length of the `wsd` schedule's final decay, in steps, as a percentage of the run or in epochs."""
    decay_shape: Literal["linear", "cosine", "1-sqrt"] = "linear"
    """The shape of the `wsd` schedule's final decay: `linear`, `cosine` or `1-sqrt`."""
