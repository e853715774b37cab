"""Muon: momentum, made nearly orthogonal by Newton-Schulz iterations.

The momentum is elementwise, so it stays in the engine's shards. Only the direction goes to a matrix's owner.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trainer_core.model.fused import Parts
from trainer_core.model.weights.shards import Shard
from trainer_core.model.weights.slices import Shape
from trainer_core.optim.combined import NUMBER, Group, Method
from trainer_core.optim.owners import Owners, Piece, Round
from trainer_core.parallel.world import World
from trainer_core.recipe.optimizer import MuonArgs

_A, _B, _C = 3.4445, -4.7750, 2.0315
_LEAST_NORM = 1e-7
_MOMENTUM = "momentum_buffer"


class Muon(Method):
    """The Muon update. Outside Newton-Schulz, each operation rounds once, so results do not depend on the sharding."""

    def __init__(
        self,
        groups: list[Group],
        args: MuonArgs,
        dtype: torch.dtype,
        fused: Mapping[str, Parts],
        name_of: Mapping[Tensor, str],
    ) -> None:
        """`name_of` names the tensors for an engine that does not shard them, and so does not call `spread`."""
        super().__init__(groups)
        self._args, self._dtype, self._fused, self._name_of = args, dtype, fused, name_of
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
            if group[NUMBER] not in self._owners:
                shards = [Shard.whole(self._name_of[tensor], tensor) for tensor in group["params"]]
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
            wholes[unit] = self._orthogonalised(unit.name, whole.view(whole.shape[-2:])).view(whole.shape)
        for piece, direction in one.scatter(wholes, self._dtype):
            weight = piece.of(piece.shard.owner)
            rate = lr * 0.2 * math.sqrt(max(piece.shard.shape[-2:]))
            weight.mul_(1 - lr * group["weight_decay"]).sub_(direction.to(weight.device).float() * rate)

    def _orthogonalised(self, name: str, matrix: Tensor) -> Tensor:
        if (parts := self._fused.get(name)) is None or parts.largest == matrix.shape:
            return orthogonalised(matrix, self._args.ns_steps)
        for block, shape in parts.blocks(matrix):
            stack = orthogonalised(block.reshape(shape), self._args.ns_steps)
            # The learning rate is scaled for the whole matrix's shape, so correct it for each part's.
            block.copy_((stack * math.sqrt(max(shape) / max(matrix.shape))).reshape(block.shape))
        return matrix

    def _direction(self, state: Any, piece: Piece) -> Tensor:
        (mean, gradient), momentum = _mean_and_gradient(piece, state), self._args.momentum
        return (mean * momentum).add_(gradient * (1 - momentum)) if self._args.nesterov else mean


def _mean_and_gradient(piece: Piece, state: Any) -> tuple[Tensor, Tensor]:
    owner: Any = piece.shard.owner
    return piece.of(state[owner][_MOMENTUM]), piece.of(owner.grad)


def orthogonalised(matrix: Tensor, steps: int) -> Tensor:
    """Returns a matrix with the same singular vectors and singular values near 1. A stack is done matrix by matrix."""
    is_tall = matrix.shape[-2] > matrix.shape[-1]
    wide = matrix.mT if is_tall else matrix
    wide = wide / torch.linalg.vector_norm(wide, dim=(-2, -1), keepdim=True).clamp(min=_LEAST_NORM)
    for _ in range(steps):
        gram = _product(wide, wide.mT)
        wide = _product(_product(gram, gram, gram, _B, _C), wide, wide, _A)
    return wide.mT if is_tall else wide


def _product(left: Tensor, right: Tensor, added: Tensor | None = None, beta: float = 1, alpha: float = 1) -> Tensor:
    """Computes `addmm`. A CPU's fast fp32 product takes no factors, and bf16 is very slow without CPU support."""
    if left.is_cpu and not (left.dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()):
        product = left.float() @ right.float()
        return (product if added is None else product.mul_(alpha).add_(added, alpha=beta)).to(left.dtype)
    if added is None:
        return left @ right
    return (torch.addmm if left.ndim == 2 else torch.baddbmm)(added, left, right, beta=beta, alpha=alpha)


def _cost(shape: Shape) -> int:
    short, long = sorted(shape[-2:])
    return short * short * (2 * long + short)
