"""Finds an optimizer's traits by trying it on a small matrix, which also reveals bad arguments before the launch."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from trainer_core.errors import Problem, UserError
from trainer_core.optim.combined import Make
from trainer_core.optim.group_state import GroupState, numbers_in
from trainer_core.recipe import schema

_STEPS, _SHAPE, _PIECE = 8, (64, 80), 1279  # 8-bit optimizers begin at 4,096 elements


@dataclass(frozen=True)
class Traits:
    name: str
    elementwise: bool
    """Whether it gives the same update when a tensor is flattened and sharded among ranks."""
    separable: bool
    """Whether a tensor's update is the same with no other tensor beside it, so that any rank can make it."""
    state_per_weight: float
    """The size of its state for each weight, in fp32 numbers."""
    resumable: bool
    """Whether a checkpoint holds all of its state."""
    has_group_state: bool
    exact: bool
    """Whether it gives the same bits on any layout."""


class _Outcome(NamedTuple):
    change: torch.Tensor
    state: dict[str, Any]
    groups: list[dict[str, Any]]


def traits_of(section: schema.Optimizer, make: Make, in_group: bool = False) -> Traits:
    own_keys = {"lr", "weight_decay"} if in_group else {"lr", "weight_decay", "betas"}
    if taken := sorted(section.args.keys() & own_keys):
        place = f"the group's {taken[0]}" if in_group else f"optimizer.{taken[0]}"
        raise UserError(Problem(f"set it as {place}", f"optimizer.args.{taken[0]}"))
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
        pieces = [_trained(make, *piece, named=False) for piece in cut]  # each with its own optimizer, as on a rank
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
    held = sum(value.nbytes / 4 for value in whole.state.values() if isinstance(value, torch.Tensor))
    separable = elementwise or _is_separable(make, start, gradients, whole)
    exact = bitwise if elementwise else separable
    return Traits(section.name, elementwise, separable, held / start.numel(), resumable, any(whole.groups), exact)


def try_dimensions(section: schema.Optimizer, make: Make, dimensions: Iterable[int]) -> None:
    """Raises `UserError` if the optimizer fails on tensors with these numbers of dimensions. Some take only
    matrices."""
    for count in sorted(set(dimensions) - {2}):
        drawn = torch.randn(3, *[4] * count, generator=torch.Generator().manual_seed(0))
        try:
            _trained(make, drawn[0], drawn[1:])
        except Exception as error:
            message = f"{section.name} cannot update a tensor of {count} dimension{'' if count == 1 else 's'}: {error}"
            fix = "give those parameters another optimizer in optimizer.groups"
            raise UserError(Problem(f"{message}; {fix}", "optimizer.name")) from None


def _is_separable(make: Make, start: torch.Tensor, gradients: torch.Tensor, alone: _Outcome) -> bool:
    """Whether adding a second tensor leaves the update unchanged. It comes first, to expose shared random numbers."""
    try:
        joint = _trained(make, start, gradients, beside=[(start.flip(0) * 300, gradients.flip(0, 1) * 7)])
    except Exception:
        return False
    return torch.equal(joint.change, alone.change) and joint.groups == alone.groups


def _trained(
    make: Make,
    start: torch.Tensor,
    gradients: torch.Tensor,
    resume_at: int | None = None,
    *,
    named: bool = True,
    beside: Sequence[tuple[torch.Tensor, torch.Tensor]] = (),
) -> _Outcome:
    weight, groups = torch.nn.Parameter(start.clone()), GroupState(make)
    steps = {torch.nn.Parameter(first.clone()): theirs for first, theirs in beside} | {weight: gradients}

    def fresh() -> torch.optim.Optimizer:
        names = {"param_names": [f"layers.{number}.weight" for number in reversed(range(len(steps)))]} if named else {}
        return groups.make([{"params": list(steps), "lr": 0.01, "weight_decay": 0.0, **names}])

    optimizer = fresh()
    for step in range(len(gradients)):
        if step == resume_at:
            state, changed = copy.deepcopy(optimizer.state[weight]), groups.changed()
            optimizer = fresh()
            optimizer.state[weight] = state
            groups.restore(changed)
        for parameter, own in steps.items():
            parameter.grad = own[step].contiguous().clone()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(step)
            optimizer.step()
    return _Outcome(weight.detach() - start, optimizer.state[weight], groups.changed())
