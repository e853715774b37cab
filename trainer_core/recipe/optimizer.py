"""The recipe's `optimizer` and `schedule`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from trainer_core.recipe.options import FreeKeys, Options
from trainer_core.recipe.values import Beta, Count, NonNegative, Positive, Rate, Span, Text, Texts


class GroupRule(Options):
    """A rate, a decay and an optimizer for the parameters whose names match."""

    match: Texts
    """Patterns of parameter names. A parameter takes the first group that matches it."""
    lr: Rate | None = None
    """Their peak rate, or a share of `optimizer.lr` (`10%`). It follows the schedule in proportion."""
    weight_decay: NonNegative | None = None
    """Their decay, whatever their dimensions."""
    optimizer: Text | None = None
    """Their own optimizer, named like `optimizer.name`. `muon` takes every matrix that matches, an embedding too."""
    args: FreeKeys = {}
    """That optimizer's arguments, which may include `betas` and `eps`. `optimizer.args` do not apply to it."""

    @model_validator(mode="after")
    def _args_have_an_optimizer(self) -> Self:
        if self.args and self.optimizer is None:
            raise ValueError("args are those of the group's own optimizer; name one, as in optimizer: adamw")
        return self


class MuonArgs(Options):
    """The `args` of `muon`."""

    momentum: Beta = 0.95
    nesterov: bool = True
    ns_steps: Annotated[Count, Field(lt=100)] = 5
    precision: Literal["auto", "bf16", "fp32"] = "auto"


def is_muon(name: str) -> bool:
    return name.lower() == "muon"


class Optimizer(Options):
    open_keys = ("lr", "weight_decay")
    kind_key = "name"

    name: Text = "adamw"
    """`adamw`, `adam`, `sgd`, `adafactor`, [`muon`](optimizers.md), or the import path of a torch optimizer class."""
    lr: Positive = 2e-4
    """The peak learning rate. Its [default](defaults.md) depends on the task and the model."""
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """For optimizers that take them, as is `eps`."""
    eps: Positive = 1e-8
    """Added to Adam's denominator."""
    weight_decay: NonNegative = 0.1
    """Decoupled decay, for matrices and embeddings. By default 0.1 in pretraining and 0 in fine-tuning."""
    clip_norm: NonNegative | None = 1.0
    """The largest norm of the whole gradient. `null` or 0 turns this off."""
    clip_value: Positive | None = None
    """The largest size of any gradient element, applied after `clip_norm`."""
    args: FreeKeys = {}
    """Further arguments of the optimizer's class, as in `{momentum: 0.9}`."""
    groups: list[GroupRule] = []
    """Rates, decay and optimizers by name pattern."""
    split_fused: bool = True
    """Treat each matrix of a [fused tensor](optimizers.md#fused-tensors) as a weight of its own. If it is left out, a
    continued run keeps what it had."""


class Schedule(Options):
    name: Literal["constant", "linear", "cosine", "one_cycle", "wsd"] = "cosine"
    """The shape after the warm-up. `one_cycle` gives the rates of torch's `OneCycleLR` and has its own final rate."""
    warmup: Span = "3%"
    """Steps (`10`), a share of the run (`3%`) or epochs (`1 epoch`), rounded up to whole steps."""
    min_lr: Rate = "10%"
    """The last step's rate, or its share of `optimizer.lr`."""
    decay: Span = "10%"
    """`wsd`: the length of the final decay, written like `warmup`."""
    decay_shape: Literal["linear", "cosine", "1-sqrt"] = "linear"
    """`wsd`: the shape of that decay."""
