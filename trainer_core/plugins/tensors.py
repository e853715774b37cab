"""Lets a hook read statistics of the weights and gradients, however the engine has sharded them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch

from trainer_core.errors import UserError, nearest
from trainer_core.model.weights.slices import Slice
from trainer_core.parallel.world import World

_AT_ONCE = 1 << 22
_NOTHING = [0.0, 0.0, 0.0, 0.0, -math.inf, -math.inf]

Slices = Callable[[], Iterable[Slice]]


@dataclass(frozen=True)
class Statistics:
    """Summary statistics of a whole tensor, computed over all its shards."""

    count: int
    """The number of elements."""
    norm: float
    """The L2 norm."""
    mean: float
    std: float
    """The population standard deviation."""
    min: float
    max: float


class Tensors:
    """Gives a hook the statistics of any weight or gradient, however the engine has sharded it.

    Every rank must make the same calls in the same order. Each call waits for the device.
    """

    def __init__(
        self, names: Sequence[str], world: World, weights: Slices, gradients: Slices | str, scale: float
    ) -> None:
        """EnvTrainer creates it for the hooks. If there are no gradients to read, `gradients` is the reason."""
        self.names = names
        """The names of the trainable parameters."""
        self.has_gradients = not isinstance(gradients, str)
        """Whether `gradient` can be called."""
        self._world, self._scale = world, scale
        self._sources = {"weight": weights, "gradient": gradients}
        self._held: dict[str, dict[str, list[Slice]]] = {}

    def weight(self, name: str) -> Statistics:
        """Return the statistics of the parameter `name`."""
        return self._statistics("weight", name, 1.0)

    def gradient(self, name: str) -> Statistics:
        """Return the statistics of the global batch's gradient for the parameter `name`, unscaled and before clipping.
        It is available only in `trainer_before_update`."""
        return self._statistics("gradient", name, self._scale)

    def _statistics(self, kind: str, name: str, scale: float) -> Statistics:
        if isinstance(source := self._sources[kind], str):
            raise UserError(f"a plugin asks for the gradient of {name}, and {source}")
        if kind not in self._held:
            self._held[kind] = defaultdict(list)
            for part in source():
                self._held[kind][part.name].append(part)
        parts = [part for part in self._held[kind][name] if part.region.numel]
        own = torch.tensor([_NOTHING, *map(_sums, parts)], dtype=torch.float64)
        count, total, squares = self._world.sum(own[:, :3].sum(0).tolist())
        if not count:
            guess = nearest(name, self.names)
            fix = f"did you mean {guess}?" if guess and guess != name else "see `tensors.names`"
            raise UserError(f"a plugin asks for the {kind} of {name}, and there is none; {fix}")
        numel, negated_lowest, highest = self._world.max(own[:, 3:].amax(0).tolist())
        spread = math.sqrt(max(squares / count - (total / count) * (total / count), 0.0))
        # Ranks that hold the same region count once.
        values = math.sqrt(squares * numel / count), total / count, spread, -negated_lowest, highest
        return Statistics(int(numel), *(value / scale for value in values))


def _sums(part: Slice) -> list[float]:
    """Returns three numbers that add up over a tensor's pieces, and three of which the highest counts."""
    chunks = (chunk.double() for chunk in part.tensor.detach().flatten().split(_AT_ONCE))
    each = torch.stack([torch.stack([one.sum(), one.square().sum(), -one.min(), one.max()]) for one in chunks])
    total, squares, *extremes = torch.cat([each[:, :2].sum(0), each[:, 2:].amax(0)]).tolist()
    return [part.region.numel, total, squares, math.prod(part.shape), *extremes]
