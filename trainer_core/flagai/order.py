"""The order in which FlagAI's loaders serve a dataset."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from trainer_core.errors import UserError
from trainer_core.jobs.objects.order import Order
from trainer_core.parallel.world import from_every_rank
from trainer_core.recipe.convert.flagai_flags import Flags
from trainer_core.run.run_folder import RunFolder
from trainer_core.seeds import derive_seed


@dataclass(frozen=True, kw_only=True)
class SharedData:
    """The order of torch's DistributedSampler, without the last partial batch of each epoch."""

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


def choose_order(flags: Flags, ranks: int, rows: int, rank_split: bool, run: RunFolder) -> tuple[Order, dict[str, Any]]:
    """Return the data order, and the settings that a resumed run needs to reproduce it."""
    order = None
    shape: dict[str, Any] = {"ranks": ranks, "batch": flags.batch_size, "shuffle": flags.shuffle_dataset}
    if rank_split and ranks > 1:
        if not dist.is_initialized():
            raise UserError("rank_split needs an initialised process group; let the script launch itself")
        per_step, fewest = flags.batch_size * flags.gradient_accumulation_steps, min(from_every_rank(rows))
        order = SplitData(
            rows=rows,
            fewest_rows=fewest,
            ranks=ranks,
            rows_per_step=per_step,
            shuffle=flags.shuffle_dataset,
        )
    elif (earlier := run.newest_manifest()) is not None:
        # FlagAI's order depends on these. A run keeps its first one, and so can continue on other ranks.
        first = earlier.recipe["tasks"].get("python", {}).get("order", {})
        shape |= {key: first[key] for key in ("ranks", "batch") if key in first}
    found = order or SharedData(rows=rows, first_seed=flags.seed, **shape)
    if not found.rows_per_epoch:
        raise UserError(f"train_dataset has {rows} rows, less than a batch for each rank; lower batch_size")
    return found, shape | {"rank_split": order is not None}


def _indices(rows: int, seed: int | None) -> np.ndarray:
    if seed is None:
        return np.arange(rows)
    return torch.randperm(rows, generator=torch.Generator().manual_seed(seed)).numpy()
