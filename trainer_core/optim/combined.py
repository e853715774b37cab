"""One torch optimizer, as engines expect, in which each group is updated by a method of its own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from trainer_core.model.weights.shards import Holder, Shard, StateElsewhere
from trainer_core.parallel.world import World

Group = dict[str, Any]
Make = Callable[[list[Group]], torch.optim.Optimizer]
NUMBER = "group_number"


class Method(ABC):
    """An update rule for some of the parameter groups."""

    def __init__(self, groups: list[Group]) -> None:
        self.groups = groups

    @abstractmethod
    def step(self, groups: list[Group], state: Any) -> None:
        """Updates the weights. An engine may pass only some of the groups, with only some of their tensors."""

    def spread(self, shards: Mapping[int, Sequence[Shard]], world: World) -> None:  # noqa: B027
        """Assigns tensors to owner ranks, if the method needs that. `shards` holds each group's shards by its
        number."""

    def holder_of(self, shard: Shard, outer: torch.optim.Optimizer) -> Holder | None:
        return shard, outer


class InPlace(Method):
    """A torch optimizer over the engine's own tensors."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(optimizer.param_groups)
        self.optimizer = optimizer

    def step(self, groups: list[Group], state: Any) -> None:
        self.optimizer.param_groups = groups
        self.optimizer.step()

    def holder_of(self, shard: Shard, outer: torch.optim.Optimizer) -> Holder:
        return shard, self.optimizer


class Combined(torch.optim.Optimizer, StateElsewhere):
    """An optimizer over the groups of several methods. Each group stores its index under `NUMBER`."""

    def __init__(self, methods: Sequence[Method], names: Sequence[Sequence[str]]) -> None:
        self._methods, self._names = methods, names
        self._method_of = {group[NUMBER]: method for method in methods for group in method.groups}
        self._number_of = {name: number for number, group in enumerate(names) for name in group}
        groups = sorted((group for method in methods for group in method.groups), key=lambda group: group[NUMBER])
        super().__init__([{"params": []}], {})
        self.param_groups = groups  # torch would insist that all have names, or none
        for method in methods:
            if isinstance(method, InPlace):  # engines that move state between devices look for it here
                self.state.update(method.optimizer.state)
                method.optimizer.state = self.state

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for method in self._methods:
            if groups := [group for group in self.param_groups if self._method_of[group[NUMBER]] is method]:
                method.step(groups, self.state)

    def spread(self, shards: Sequence[Shard], world: World) -> None:
        by_name = {shard.name: shard for shard in shards}
        for method in self._methods:
            numbers = [group[NUMBER] for group in method.groups]
            method.spread({number: [by_name[name] for name in self._names[number]] for number in numbers}, world)

    def holder_of(self, shard: Shard) -> Holder | None:
        number = self._number_of.get(shard.name)
        return None if number is None else self._method_of[number].holder_of(shard, self)


def spread_owners(shards: Sequence[Shard], optimizer: torch.optim.Optimizer, world: World) -> None:
    """Assigns each tensor to one rank, which gathers and updates it, for optimizers that need whole tensors, such as
    Muon.

    Call it once on every rank, before `load_shards`, with a shard of every trainable parameter. Pass an empty shard
    where the rank holds nothing. From then on, every rank must step the optimizer over the same parameters at the same
    time. It does nothing for elementwise optimizers such as AdamW.
    """
    if isinstance(optimizer, Combined):
        optimizer.spread(shards, world)
