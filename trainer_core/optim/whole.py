"""Any torch optimizer that needs whole tensors, on an engine that shards them.

Each tensor has an optimizer of its own on its owner, which keeps the state. Weights and gradients are there only
while it steps.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainer_core.errors import RunError
from trainer_core.model.weights.shards import Holder, Shard
from trainer_core.optim.combined import NUMBER, Group, Make, Method
from trainer_core.optim.group_state import GroupState
from trainer_core.optim.owners import Owners, Round
from trainer_core.parallel.world import World


class _OwnedTensor:
    def __init__(self, shard: Shard, group: Group, make: Make, device: torch.device) -> None:
        self.parameter = nn.Parameter(torch.zeros(shard.shape, device=device))
        self._group_state, self._given = GroupState(make), set(group)
        self.optimizer = self._group_state.make([group | {"params": [self.parameter], "param_names": [shard.name]}])
        self._release()

    def take_over(self, group: Group) -> None:
        """Copies the values that a checkpoint restored into the engine's group to this tensor's optimizer."""
        for key in group.keys() - self._given:
            value = group[key].to(self.parameter.device, copy=True) if isinstance(group[key], Tensor) else group[key]
            self.optimizer.param_groups[0][key] = value

    def step(self, weight: Tensor, gradient: Tensor, lr: float) -> Tensor:
        self.parameter.data, self.parameter.grad = weight, gradient
        self.optimizer.param_groups[0]["lr"] = lr
        self.optimizer.step()
        updated = self.parameter.data
        self._release()
        return updated

    def changed(self) -> Group:
        return {key: self.optimizer.param_groups[0][key] for key in self._group_state.changed()[0]}

    def _release(self) -> None:
        self.parameter.grad = None
        self.parameter.data = self.parameter.new_zeros(()).expand(self.parameter.shape)


@dataclass
class _Spread:
    owners: Owners
    device: torch.device
    owned: dict[str, _OwnedTensor]
    has_stepped: bool = False


class OnOwners(Method):
    def __init__(self, groups: list[Group], make: Make, has_group_state: bool, exact: bool) -> None:
        super().__init__(groups)
        self._make, self._has_group_state, self._exact = make, has_group_state, exact
        self._spread: dict[int, _Spread] = {}

    def spread(self, shards: Mapping[int, Sequence[Shard]], world: World) -> None:
        # Rank 0 saves the counters that are kept in a group, so it must step one of each group's tensors.
        totals = None if self._has_group_state else dict[int, int]()
        for group in self.groups:
            own = shards[group[NUMBER]]
            owners = Owners(own, world, totals=totals)
            # Offloaded weights are updated on the host, whose sums are not bit-identical to a GPU's.
            device = world.device if self._exact else own[0].owner.device
            owned = {one.name: _OwnedTensor(one, group, self._make, device) for one in own if one.name in owners.names}
            self._spread[group[NUMBER]] = _Spread(owners, device, owned)

    def step(self, groups: list[Group], state: Any) -> None:
        for group in groups:
            if (spread := self._spread.get(group[NUMBER])) is None:
                raise RunError("the engine makes its optimizer with cut=True, and must then call api.spread_owners")
            for tensor in () if spread.has_stepped else spread.owned.values():
                tensor.take_over(group)
            spread.has_stepped = True
            for one in spread.owners.rounds(group["params"]):
                self._update(one, spread, group)

    def _update(self, one: Round, spread: _Spread, group: Group) -> None:
        # An exact run copies, since a kernel's rounding may depend on where in a buffer a tensor starts.
        gather = partial(one.gather, dtype=torch.float32, device=spread.device, copy=self._exact)
        weights = gather(lambda piece: piece.of(piece.shard.owner))
        gradients = gather(lambda piece: piece.of(_gradient(piece.shard)))
        for unit, weight in weights.items():
            weights[unit] = spread.owned[unit.name].step(weight, gradients.pop(unit), group["lr"])
            if self._has_group_state:
                group.update(spread.owned[unit.name].changed())
        for piece, updated in one.scatter(weights, torch.float32):
            piece.of(piece.shard.owner).copy_(updated)

    def holder_of(self, shard: Shard, outer: torch.optim.Optimizer) -> Holder | None:
        for spread in self._spread.values():
            if (tensor := spread.owned.get(shard.name)) is not None:
                return Shard.whole(shard.name, tensor.parameter), tensor.optimizer
        return None


def _gradient(shard: Shard) -> Tensor:
    return torch.zeros_like(shard.owner) if shard.owner.grad is None else shard.owner.grad
