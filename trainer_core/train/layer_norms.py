"""`log.layers`: the norms of each layer's weights, gradient and update, over all shards."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import product

import torch

from trainer_core.model.weights.slices import Slice
from trainer_core.parallel.world import World
from trainer_core.plugins.backend import Engine, Spec
from trainer_core.plugins.tensors import Slices

_AT_ONCE = 1 << 22
_KINDS = ("grad_norm", "weight_norm", "update_norm")


class LayerNorms:
    """Measures the norms of one step. A layer is a block, or else a module, and only trainable weights count."""

    def __init__(self, engine: Engine, spec: Spec, world: World) -> None:
        self._engine, self._spec, self._world = engine, spec, world
        self._layers = {
            name: next(
                (block for block in spec.blocks if name.startswith(f"{block}.")), name.rpartition(".")[0] or name
            )
            for group in spec.groups
            for name in group.names
        }
        self._squares: list[tuple[tuple[str, str], float, torch.Tensor]] = []
        """For each piece: the kind of norm and the tensor's name, its share of the tensor, and its sum of squares."""
        # On the host, so that looking cannot exhaust a device.
        self._before = [part.tensor.to("cpu", copy=True) for part in self._own(engine.weights)]

    def before_update(self, gradients: Slices) -> None:
        for part in self._own(gradients):
            self._note("grad_norm", part, _sum_of_squares(part.tensor) / self._spec.loss_scale.value**2)

    def after_update(self) -> dict[str, float]:
        for part, before in zip(self._own(self._engine.weights), self._before, strict=True):
            self._note("weight_norm", part, _sum_of_squares(part.tensor))
            self._note("update_norm", part, _sum_of_squares(part.tensor - before.to(part.tensor.device)))
        keys = list(product(_KINDS, self._layers))
        own = {key: [0.0, 0.0] for key in keys}
        for key, share, squares in self._squares:
            own[key] = [own[key][0] + share, own[key][1] + squares.item()]
        added = self._world.sum([value for key in keys for value in own[key]])
        totals = defaultdict[str, float](float)
        for (kind, name), copies, total in zip(keys, added[::2], added[1::2], strict=True):
            if copies:  # ranks that hold the same piece count once
                totals[f"{kind}/{self._layers[name]}"] += total / copies
        return {field: math.sqrt(total) for field, total in sorted(totals.items())}

    def _own(self, slices: Slices) -> Iterator[Slice]:
        return (part for part in slices() if part.name in self._layers and part.region.numel)

    def _note(self, kind: str, part: Slice, squares: torch.Tensor) -> None:
        self._squares.append(((kind, part.name), part.region.numel / math.prod(part.shape), squares))


def _sum_of_squares(tensor: torch.Tensor) -> torch.Tensor:
    return torch.stack([chunk.double().square().sum() for chunk in tensor.flatten().split(_AT_ONCE)]).sum()
