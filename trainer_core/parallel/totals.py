"""Adds up losses and metrics over micro-batches and replicas."""

import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction

import torch

from trainer_core.parallel.world import World, exact_sums


class Totals:
    def __init__(self, world: World, exact: bool) -> None:
        self._world, self._exact = world, exact
        self._terms: dict[str, list[torch.Tensor]] = {}

    def add(self, values: Mapping[str, torch.Tensor], counts: bool) -> None:
        for name, value in values.items():
            terms = self._terms.setdefault(name, [])
            if self._exact or not terms:
                terms.append(torch.zeros((), dtype=torch.float64, device=self._world.device))
            if counts:
                terms[-1] += value.detach() if isinstance(value, torch.Tensor) else value

    def sent(self) -> Callable[[], dict[str, float]]:
        """Start copying the totals to the CPU. Return a function that waits for them and sums over the replicas."""
        terms = dict(sorted(self._terms.items()))
        own = _sent_to_host(torch.stack([term for name in terms for term in terms[name]]))

        def totals() -> dict[str, float]:
            values = iter(own())
            found = sums([[next(values) for _ in terms[name]] for name in terms], self._world, self._exact)
            return dict.fromkeys(self._terms, 0.0) | dict(zip(terms, found, strict=True))

        return totals


class ExpertLoad:
    """Counts the tokens that each layer's experts get in a step."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._counts: list[torch.Tensor] = []

    def add(self, found: Sequence[torch.Tensor], counts: bool) -> None:
        self._counts += [one.double() * counts for one in found]

    def sent(self) -> Callable[[], torch.Tensor | None]:
        """Returns a function that waits for the counts, and gives their sums over the replicas by layer and expert."""
        if not self._counts:
            return lambda: None
        own, layers = _sent_to_host(torch.stack(self._counts).sum(0).flatten()), len(self._counts[0])
        return lambda: torch.tensor(self._world.sum_over_replicas(own()), dtype=torch.float64).view(layers, -1)


def sums(terms: Sequence[Sequence[float]], world: World, exact: bool) -> list[float]:
    """Return the sum of each list over the replicas. In an exact run, each sum is rounded only once."""
    if not exact:
        return world.sum_over_replicas([sum(own) for own in terms])
    finite = exact_sums(world, [sum(map(Fraction, filter(math.isfinite, own)), Fraction()) for own in terms])
    others = world.sum([sum(term for term in own if not math.isfinite(term)) for own in terms])
    return [float(total) + other for total, other in zip(finite, others, strict=True)]


def _sent_to_host(values: torch.Tensor) -> Callable[[], list[float]]:
    """Start an asynchronous copy to the CPU, and return a function that waits for it.

    The values arrive while the engine waits for the gradient norm, so the GPU can update the weights while the CPU logs
    this step and begins the next.
    """
    if values.is_cpu:
        return values.tolist
    copy, arrived = values.to("cpu", non_blocking=True), torch.cuda.Event()
    arrived.record()

    def read() -> list[float]:
        arrived.synchronize()
        return copy.tolist()

    return read
