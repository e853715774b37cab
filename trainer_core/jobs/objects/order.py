"""The order in which a dataset's rows are trained on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol

import numpy as np

from trainer_core.plugins.datasets import Rows, RowsBy
from trainer_core.seeds import derive_seed


class Order(Protocol):
    @property
    def rows_per_epoch(self) -> int: ...

    def epoch(self, number: int, seed: int) -> Sequence[int] | np.ndarray:
        """The dataset's indices in one epoch."""


@dataclass(frozen=True)
class Shuffled:
    """Every row once in each epoch."""

    rows_per_epoch: int
    shuffle: bool

    def epoch(self, number: int, seed: int) -> Sequence[int] | np.ndarray:
        if not self.shuffle:
            return range(self.rows_per_epoch)
        return np.random.RandomState(derive_seed(seed, "epoch", number)).permutation(self.rows_per_epoch)


def in_epochs(dataset: Any, order: Order, count: int, seed: int) -> Rows:
    """`count` rows of a dataset, epoch after epoch."""
    indices = lru_cache(maxsize=2)(lambda epoch: order.epoch(epoch, seed))

    def row(number: int) -> Any:
        epoch, place = divmod(number, order.rows_per_epoch)
        return dataset[int(indices(epoch)[place])]

    return RowsBy(count, row)
