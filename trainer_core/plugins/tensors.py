"""What a hook inside a step can read of the model, whatever the engine has done to it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch

from trainer_core.errors import UserError, nearest
from trainer_core.model.weights.slices import Slice
from trainer_core.parallel.world import World

_AT_ONCE = 1 << 22

Slices = Callable[[], Iterable[Slice]]


@dataclass(frozen=True)
class Statistics:
    """Of a whole tensor, over all its shards."""

    count: int
    norm: float
    mean: float
    std: float
    min: float
    max: float


class Tensors:
    """Every rank must make the same calls in the same order. Each call waits for the device."""

    def __init__(
        self, names: Sequence[str], world: World, weights: Slices, gradients: Slices | str, scale: float
    ) -> None:
        """`gradients` is the reason, where there are none."""
        self.names = names
        """Of the parameters that train."""
        self.has_gradients = not isinstance(gradients, str)
        self._world, self._scale = world, scale
        self._sources = {"weight": weights, "gradient": gradients}
        self._held: dict[str, dict[str, list[Slice]]] = {}

    def weight(self, name: str) -> Statistics:
        return self._statistics("weight", name, 1.0)

    def gradient(self, name: str) -> Statistics:
        """The global batch's, unscaled and before clipping. It exists in `trainer_before_update` alone."""
        return self._statistics("gradient", name, self._scale)

    def _statistics(self, kind: str, name: str, scale: float) -> Statistics:
        if isinstance(source := self._sources[kind], str):
            raise UserError(f"a plugin asks for the gradient of {name}, and {source}")
        if kind not in self._held:
            self._held[kind] = defaultdict(list)
            for part in source():
                self._held[kind][part.name].append(part)
        own = {repr(part.region): _sums(part.tensor) for part in self._held[kind][name] if part.region.numel}
        # Ranks that hold the same region count once.
        pieces = {region: sums for theirs in self._world.gather(own) for region, sums in theirs.items()}
        if not pieces:
            guess = nearest(name, self.names)
            fix = f"did you mean {guess}?" if guess and guess != name else "see `tensors.names`"
            raise UserError(f"a plugin asks for the {kind} of {name}, and there is none; {fix}")
        columns = torch.tensor(list(pieces.values()), dtype=torch.float64).T
        count, total, squares = columns[:3].sum(1).tolist()
        spread = math.sqrt(max(squares / count - (total / count) * (total / count), 0.0))
        values = math.sqrt(squares), total / count, spread, columns[3].min().item(), columns[4].max().item()
        return Statistics(int(count), *(value / scale for value in values))


def _sums(tensor: torch.Tensor) -> list[float]:
    chunks = (chunk.double() for chunk in tensor.detach().flatten().split(_AT_ONCE))
    each = torch.stack([torch.stack([one.sum(), one.square().sum(), *one.aminmax()]) for one in chunks])
    return [tensor.numel(), *torch.stack([*each[:, :2].sum(0), each[:, 2].min(), each[:, 3].max()]).tolist()]
