"""The order in which a dataset's rows are trained on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol

import numpy as np

from trainer_core.plugins.datasets import Stretch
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


class Epochs:
    """`count` rows of a dataset, epoch after epoch, from where the run has come to in them."""

    def __init__(
        self, dataset: Any, order: Order, fingerprint: str, count: int, seed: int, cursor: Sequence[Stretch] = ()
    ) -> None:
        self._first = sum(stretch.rows for stretch in cursor if stretch.makeup == fingerprint)
        self._dataset, self._count, self._length = dataset, count, order.rows_per_epoch
        self._epoch = lru_cache(maxsize=2)(lambda number: order.epoch(number, seed))

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, row: int) -> Any:
        epoch, place = divmod(self._first + row, self._length)
        return self._dataset[int(self._epoch(epoch)[place])]
