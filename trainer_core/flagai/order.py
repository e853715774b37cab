"""The order in which FlagAI's loaders serve a dataset."""

from dataclasses import dataclass

import numpy as np
import torch

from trainer_core.seeds import derive_seed


@dataclass(frozen=True, kw_only=True)
class SharedData:
    """That of torch's DistributedSampler, with the last partial batch of each epoch left out."""

    rows: int
    ranks: int
    batch: int
    shuffle: bool
    first_seed: int

    @property
    def rows_per_epoch(self) -> int:
        return -(-self.rows // self.ranks) // self.batch * self.batch * self.ranks

    def epoch(self, number: int, seed: int) -> np.ndarray:
        # Epochs that are added to a run come with another seed, and must not repeat the first ones.
        key = number + self.ranks if seed == self.first_seed else derive_seed(seed, number)
        return np.resize(_indices(self.rows, key if self.shuffle else None), self.rows_per_epoch)


@dataclass(frozen=True, kw_only=True)
class SplitData:
    """Each rank has its own dataset. It reads only its own part of a global batch, so the other parts are copies."""

    rows: int
    fewest_rows: int
    ranks: int
    rows_per_step: int
    shuffle: bool

    @property
    def rows_per_epoch(self) -> int:
        return self.fewest_rows // self.rows_per_step * self.rows_per_step * self.ranks

    def epoch(self, number: int, seed: int) -> np.ndarray:
        own = _indices(self.rows, derive_seed(seed, number) if self.shuffle else None)
        steps = own[: self.rows_per_epoch // self.ranks].reshape(-1, self.rows_per_step)
        return np.tile(steps, self.ranks).reshape(-1)


def _indices(rows: int, seed: int | None) -> np.ndarray:
    if seed is None:
        return np.arange(rows)
    return torch.randperm(rows, generator=torch.Generator().manual_seed(seed)).numpy()
