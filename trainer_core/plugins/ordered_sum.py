"""The gradient of an exact run: each element is the fp32 sum of the micro-batches' parts, one after another."""

from collections.abc import Hashable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer_core.errors import RunError


class OrderedSum:
    """Stands in for a reduce-scatter over all ranks. Micro-batch k is on rank k mod N, so rank order is their order."""

    def __init__(self) -> None:
        self._totals: dict[Hashable, Tensor] = {}
        self._pending: list[tuple[Any, Tensor, Tensor, Tensor]] = []
        self._added: set[Hashable] = set()
        self._real = 0

    def begin_round(self, real: int) -> None:
        """The core calls it before each pass. The first `real` ranks have a micro-batch, and the others a dummy."""
        self.wait()
        self._real = real
        self._added.clear()

    def add(self, key: Hashable, gradient: Tensor) -> None:
        """Start to send this rank's flat gradient of one unit: an equal part for each rank, in their order."""
        if key in self._added:
            raise RunError(
                "train.exact: the loss runs a block twice, and this engine would add the two gradients in an order "
                "that depends on the ranks; use another engine, or give the model both inputs in one batch"
            )
        self._added.add(key)
        ranks = dist.get_world_size()
        if key not in self._totals:
            self._totals[key] = gradient.new_zeros(len(gradient) // ranks, dtype=torch.float32)
        arrived, work = gradient, None
        if ranks > 1:
            arrived = torch.empty_like(gradient)
            work = dist.all_to_all_single(arrived, gradient, async_op=True)
        self._pending.append((work, gradient, arrived.view(ranks, -1), self._totals[key]))

    def wait(self) -> None:
        """Add what has been sent. Until then its buffers are held, and must not change."""
        for work, _, parts, total in self._pending:
            if work is not None:
                work.wait()
            for part in parts[: self._real]:
                total.add_(part)
        self._pending.clear()

    def take(self, key: Hashable) -> Tensor | None:
        """This rank's part of the step's sum. The next `add` starts from zero."""
        self.wait()
        return self._totals.pop(key, None)
