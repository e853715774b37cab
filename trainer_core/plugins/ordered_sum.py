"""The gradient of an exact run, in which the micro-batches' gradients are added in fp32 and in a fixed order."""

from collections.abc import Hashable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer_core.errors import RunError


class OrderedSum:
    """Sums gradients over all ranks in the order of the micro-batches. It replaces reduce-scatter in an exact run.

    An engine finds it in `Spec.exact`. Micro-batch k runs on rank k mod N, so rank order is micro-batch order.
    """

    def __init__(self) -> None:
        self._totals: dict[Hashable, Tensor] = {}
        self._pending: list[tuple[Any, Tensor, Tensor, Tensor]] = []
        self._added: set[Hashable] = set()
        self._real = 0

    def begin_round(self, real: int) -> None:
        """EnvTrainer calls this before each micro-batch. The first `real` ranks have data, and the others run a dummy
        batch."""
        self.wait()
        self._real = real
        self._added.clear()

    def add(self, key: Hashable, gradient: Tensor) -> None:
        """Start sending this rank's flattened gradient of the unit `key`, such as one block.

        The gradient is divided into one equal part for each rank, in rank order, so pad it to a multiple of their
        number.
        """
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
        """Finish the transfers, and add what has arrived. Until then, the gradients that were passed to `add` must not
        change."""
        for work, _, parts, total in self._pending:
            if work is not None:
                work.wait()
            for part in parts[: self._real]:
                total.add_(part)
        self._pending.clear()

    def take(self, key: Hashable) -> Tensor | None:
        """Return this rank's part of the step's sum for `key`, or None if nothing was added. The next `add` starts from
        zero."""
        self.wait()
        return self._totals.pop(key, None)
