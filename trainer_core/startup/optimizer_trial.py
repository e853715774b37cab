"""What an optimizer allows, found by trying it on a small matrix. That also shows bad arguments before launch."""

import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from trainer_core.errors import Problem, UserError
from trainer_core.recipe import schema
from trainer_core.startup.optimizer_groups import GroupState, Make, numbers_in

_STEPS, _SHAPE, _PIECE = 8, (64, 80), 1279  # 8-bit optimizers begin at 4,096 elements


@dataclass(frozen=True)
class Traits:
    elementwise: bool
    """Whether it gives the same update when a tensor is flattened and cut among ranks."""
    state_per_weight: float
    """Numbers of state for each weight."""
    resumable: bool
    """Whether a checkpoint holds all of its state."""
    has_group_state: bool
    bitwise: bool
    """Whether it is elementwise to the last bit."""


class _Outcome(NamedTuple):
    change: torch.Tensor
    state: dict[str, Any]
    groups: list[dict[str, Any]]


def traits_of(section: schema.Optimizer, make: Make) -> Traits:
    if taken := sorted(section.args.keys() & {"lr", "weight_decay", "betas"}):
        raise UserError(Problem(f"set it as optimizer.{taken[0]}", f"optimizer.args.{taken[0]}"))
    drawn = torch.randn(_STEPS + 2, *_SHAPE, generator=torch.Generator().manual_seed(0))
    drawn *= torch.linspace(0.1, 3, _SHAPE[0])[:, None]
    # Gradients that agree make a step size grow, and small weights show a small step.
    start, gradients = drawn[0] * 1e-4, drawn[1] + 0.5 * drawn[2:]
    try:
        whole = _trained(make, start, gradients)
    except UserError:
        raise
    except Exception as error:
        key = "optimizer.args" if section.args else "optimizer.name"
        raise UserError(Problem(f"{section.name} cannot take a step: {error}; check its arguments", key)) from None
    for kind, value in whole.state.items():
        if not (value is None or isinstance(value, torch.Tensor) or type(value) in (int, float)):
            message = f"{section.name} keeps {kind} as a {type(value).__name__}, which no checkpoint can hold"
            raise UserError(Problem(f"{message}; choose another optimizer", "optimizer.name"))
    try:
        cut = zip(start.flatten().split(_PIECE), gradients.flatten(1).split(_PIECE, 1), strict=True)
        pieces = [_trained(make, *piece) for piece in cut]  # each with an optimizer of its own, as on a rank
        gap = (torch.cat([piece.change for piece in pieces]) - whole.change.flatten()).norm()
        shared = all((one.groups, numbers_in(one.state)) == (whole.groups, numbers_in(whole.state)) for one in pieces)
        elementwise = shared and bool(gap <= 1e-5 * whole.change.norm())
        bitwise = elementwise and not gap
    except Exception:
        elementwise = bitwise = False
    try:
        resumable = torch.equal(_trained(make, start, gradients, _STEPS // 2).change, whole.change)
    except Exception:
        resumable = False
    held = sum(value.numel() for value in whole.state.values() if isinstance(value, torch.Tensor))
    return Traits(elementwise, held / start.numel(), resumable, any(whole.groups), bitwise)


def _trained(make: Make, start: torch.Tensor, gradients: torch.Tensor, resume_at: int | None = None) -> _Outcome:
    weight, groups = torch.nn.Parameter(start.clone()), GroupState(make)
    optimizer = groups.make([{"params": [weight], "lr": 0.01, "weight_decay": 0.0}])
    for step, gradient in enumerate(gradients):
        if step == resume_at:
            state, changed = copy.deepcopy(optimizer.state[weight]), groups.changed()
            optimizer = groups.make([{"params": [weight], "lr": 0.01, "weight_decay": 0.0}])
            optimizer.state[weight] = state
            groups.restore(changed)
        weight.grad = gradient.contiguous().clone()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(step)
            optimizer.step()
    return _Outcome(weight.detach() - start, optimizer.state[weight], groups.changed())
