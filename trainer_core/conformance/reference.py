"""The reference that every engine must match: training in one process, in fp32, with plain PyTorch."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from trainer_core.jobs.tolerances import Tolerance
from trainer_core.plugins.observer import Record


@dataclass(frozen=True)
class ReferenceStep:
    loss: float
    grad_norm: float


class ReferenceMuon(torch.optim.Optimizer):
    """Muon in fp32, on unsharded tensors. A tensor with three dimensions is a stack of matrices."""

    def __init__(self, params: Any, lr: float = 1e-3, weight_decay: float = 0.0) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                mean = self.state[weight].setdefault("momentum_buffer", torch.zeros_like(weight))
                x = weight.grad.lerp(mean.lerp_(weight.grad, 0.05), 0.95)
                x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
                for _ in range(5):
                    gram = x @ x.mT
                    x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
                weight *= 1 - group["lr"] * group["weight_decay"]
                weight -= group["lr"] * 0.2 * math.sqrt(max(weight.shape[-2:])) * x


class ChainedOptimizer(torch.optim.Optimizer):
    """Combines optimizers over different parameters into one."""

    def __init__(self, *optimizers: torch.optim.Optimizer) -> None:
        super().__init__([{"params": []}], {})
        self._optimizers = optimizers
        self.param_groups = [group for optimizer in optimizers for group in optimizer.param_groups]

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for optimizer in self._optimizers:
            optimizer.step()
            self.state.update(optimizer.state)


def reference_step(
    optimizer: torch.optim.Optimizer,
    shares: Iterable[torch.Tensor],
    clip_norm: float | None,
    clip_value: float | None = None,
    apply: bool = True,
) -> ReferenceStep:
    """Take one optimizer step. `shares` yields the parts of the step's loss one at a time."""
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
    return ReferenceStep(loss, norm.item())


def largest_gaps(records: Sequence[Record], expected: Sequence[ReferenceStep]) -> Tolerance:
    """The largest errors in loss and gradient norm over the applied steps. A missing number is an infinite error."""
    losses, norms = [0.0], [0.0]
    for record, reference in zip(records, expected, strict=True):
        if not record["skipped"]:
            losses.append(_gap(record["loss"], reference.loss))
            norms.append(_gap(record["grad_norm"], reference.grad_norm) / (reference.grad_norm or 1.0))
    return Tolerance(max(losses), max(norms))


def _gap(value: float | None, expected: float) -> float:
    return abs(value - expected) if value is not None and math.isfinite(expected) else math.inf


def bits_of(records: Sequence[Record]) -> list[tuple[Any, ...]]:
    """The values in the records that must be identical between two exact runs."""
    return [(record["step"], record["loss"], record["grad_norm"], record["fingerprint"]) for record in records]
