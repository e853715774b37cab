"""The answer that every engine must give: one process, fp32, and nothing but torch."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from trainer_core.plugins.observer import Record
from trainer_core.startup.tolerances import Tolerance


@dataclass(frozen=True)
class PlainStep:
    loss: float
    grad_norm: float


def plain_step(
    optimizer: torch.optim.Optimizer,
    shares: Iterable[torch.Tensor],
    clip_norm: float | None,
    clip_value: float | None = None,
    apply: bool = True,
) -> PlainStep:
    """`shares` are made one at a time, and add up to the step's loss."""
    loss = 0.0
    for share in shares:
        share.backward()
        loss += share.item()
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    norm = torch.stack([parameter.grad.norm(dtype=torch.float64) for parameter in parameters]).norm()
    if clip_norm:
        torch.nn.utils.clip_grads_with_norm_(parameters, clip_norm, norm.float())
    if clip_value:
        torch.nn.utils.clip_grad_value_(parameters, clip_value)
    if apply:
        optimizer.step()
    optimizer.zero_grad()
    return PlainStep(loss, norm.item())


def largest_gaps(records: Sequence[Record], expected: Sequence[PlainStep]) -> Tolerance:
    """Over the steps that were applied. A missing number counts as infinitely far."""
    losses, norms = [0.0], [0.0]
    for record, plain in zip(records, expected, strict=True):
        if not record["skipped"]:
            losses.append(_gap(record["loss"], plain.loss))
            norms.append(_gap(record["grad_norm"], plain.grad_norm) / (plain.grad_norm or 1.0))
    return Tolerance(max(losses), max(norms))


def _gap(value: float | None, expected: float) -> float:
    return abs(value - expected) if value is not None and math.isfinite(expected) else math.inf


def bits_of(records: Sequence[Record]) -> list[tuple[Any, ...]]:
    """What two exact runs have in common."""
    return [(record["step"], record["loss"], record["grad_norm"], record["fingerprint"]) for record in records]
