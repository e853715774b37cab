"""The recipe's `optimizer` and `schedule`."""

from typing import Literal

from trainer_core.recipe.options import FreeKeys, Options
from trainer_core.recipe.values import Beta, NonNegative, Positive, Rate, Span, Text, Texts


class GroupRule(Options):
    """A rate and decay for the parameters whose names match."""

    match: Texts
    """Patterns of parameter names. A parameter takes the first group that matches it."""
    lr: Rate | None = None
    """Their peak rate, or a share of `optimizer.lr` (`10%`). It follows the schedule in proportion."""
    weight_decay: NonNegative | None = None
    """Their decay, whatever their dimensions."""


class Optimizer(Options):
    name: Text = "adamw"
    """`adamw`, `adam`, `sgd`, `adafactor`, or the import path of a torch optimizer class."""
    lr: Positive = 2e-4
    """The peak learning rate."""
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """For optimizers that take them, as is `eps`."""
    eps: Positive = 1e-8
    """Added to Adam's denominator."""
    weight_decay: NonNegative = 0.1
    """Decoupled decay, for tensors of two or more dimensions."""
    clip_norm: NonNegative | None = 1.0
    """The largest norm of the whole gradient. `null` or 0 turns this off."""
    clip_value: Positive | None = None
    """The largest size of any gradient element, applied after `clip_norm`."""
    args: FreeKeys = {}
    """Further arguments of the optimizer's class, as in `{momentum: 0.9}`."""
    groups: list[GroupRule] = []
    """Rates and decay by name pattern."""


class Schedule(Options):
    name: Literal["constant", "linear", "cosine", "one_cycle", "wsd"] = "cosine"
    """The shape after the warm-up. `one_cycle` gives the rates of torch's `OneCycleLR` and has its own final rate."""
    warmup: Span = "3%"
    """Steps (`10`), a share of the run (`3%`) or epochs (`1 epoch`), rounded up to whole steps."""
    min_lr: Rate = "10%"
    """The last step's rate, or its share of `optimizer.lr`."""
    decay: Span = "10%"
    """`wsd`: the length of the final linear decay, written like `warmup`."""
