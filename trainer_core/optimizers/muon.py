"""Muon: momentum, made nearly orthogonal by Newton-Schulz iterations.

The momentum is elementwise, so it stays in the engine's shards. Only the direction goes to a matrix's owner.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trainer_core.models.weights.shards import Shard
from trainer_core.models.weights.slices import Shape
from trainer_core.optimizers.combined import NUMBER, Group, Method
from trainer_core.optimizers.owners import Owners, Piece, Round
from trainer_core.processes.world import World
from trainer_core.recipe.optimizer import MuonArgs

_A, _B, _C = 3.4445, -4.7750, 2.0315
_LEAST_NORM = 1e-7
_MOMENTUM = "momentum_buffer"


class Muon(Method):
    """Outside the iterations, each operation rounds once, so an element's result is the same wherever it lies."""

    def __init__(self, groups: list[Group], args: MuonArgs, dtype: torch.dtype) -> None:
        super().__init__(groups)
        self._args, self._dtype = args, dtype
        self._owners: dict[int, Owners] = {}
        self._world: World | None = None

    def spread(self, shards: Mapping[int, Sequence[Shard]], world: World) -> None:
        self._world, totals = world, dict[int, int]()
        for number, own in shards.items():
            self._owners[number] = Owners(own, world, cost=_cost, by_matrix=True, totals=totals)

    def step(self, groups: list[Group], state: Any) -> None:
        for group in groups:
            if not (tensors := [tensor for tensor in group["params"] if tensor.grad is not None]):
                continue
            if group[NUMBER] not in self._owners:  # the engine has them whole, and does not share the work
                shards = [Shard.whole(str(number), tensor) for number, tensor in enumerate(group["params"])]
                self._owners[group[NUMBER]] = Owners(shards, None, by_matrix=True)
            for tensor in tensors:
                if _MOMENTUM not in state[tensor]:
                    state[tensor][_MOMENTUM] = torch.zeros_like(tensor)
            for one in self._owners[group[NUMBER]].rounds(tensors):
                self._update(one, group, state, self._world.device if self._world else tensors[0].device)

    def _update(self, one: Round, group: Group, state: Any, device: torch.device) -> None:
        momentum, lr = self._args.momentum, group["lr"]
        for piece in one.pieces():
            mean, gradient = _mean_and_gradient(piece, state)
            mean.mul_(momentum).add_(gradient * (1 - momentum))
        wholes = one.gather(partial(self._direction, state), self._dtype, device)
        for unit, whole in wholes.items():
            wholes[unit] = orthogonalised(whole.view(whole.shape[-2:]), self._args.ns_steps).view(whole.shape)
        for piece, direction in one.scatter(wholes, self._dtype):
            weight = piece.of(piece.shard.owner)
            rate = lr * 0.2 * math.sqrt(max(piece.shard.shape[-2:]))
            weight.mul_(1 - lr * group["weight_decay"]).sub_(direction.to(weight.device).float() * rate)

    def _direction(self, state: Any, piece: Piece) -> Tensor:
        (mean, gradient), momentum = _mean_and_gradient(piece, state), self._args.momentum
        return (mean * momentum).add_(gradient * (1 - momentum)) if self._args.nesterov else mean


def _mean_and_gradient(piece: Piece, state: Any) -> tuple[Tensor, Tensor]:
    owner: Any = piece.shard.owner
    return piece.of(state[owner][_MOMENTUM]), piece.of(owner.grad)


def orthogonalised(matrix: Tensor, steps: int) -> Tensor:
    """With the same singular vectors, and singular values near 1."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if is_tall else matrix
    wide = wide / wide.norm().clamp(min=_LEAST_NORM)
    for _ in range(steps):
        gram = _product(wide, wide.T)
        wide = _product(_product(gram, gram, gram, _B, _C), wide, wide, _A)
    return wide.T if is_tall else wide


def _product(left: Tensor, right: Tensor, added: Tensor | None = None, beta: float = 1, alpha: float = 1) -> Tensor:
    """`addmm`. A CPU's fast fp32 product takes no factors, and its bf16 one is very slow without the instructions."""
    if left.is_cpu and not (left.dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()):
        product = left.float() @ right.float()
        return (product if added is None else product.mul_(alpha).add_(added, alpha=beta)).to(left.dtype)
    return left @ right if added is None else torch.addmm(added, left, right, beta=beta, alpha=alpha)


def _cost(shape: Shape) -> int:
    short, long = sorted(shape[-2:])
    return short * short * (2 * long + short)
