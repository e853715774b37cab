"""Decides which examples share a row, and the order of the rows in each epoch."""

import hashlib
from bisect import bisect_left, insort
from collections import defaultdict
from functools import lru_cache
from pathlib import Path

import numpy as np

from indexed_data.cache import cached_folder
from indexed_data.digests import digest_of
from trainer_core.seeds import derive_seed

_VERSION = 1
_CACHE_FROM = 100_000


class Packing:
    """Packs examples of the given lengths into rows, and shuffles the rows for each epoch.

    Rows are planned once, by length alone, so every epoch has as many. Examples of one length trade places between
    epochs, which changes their neighbours.
    """

    def __init__(self, lengths: np.ndarray, capacity: int | None) -> None:
        """With no `capacity`, each example has a row to itself."""
        self.capacity = capacity
        self.lengths = lengths = lengths.astype(np.int64)
        if capacity is None:
            homes = np.arange(len(lengths))
        elif len(lengths) < _CACHE_FROM:
            homes = best_fit(lengths, capacity)
        else:

            def fill(folder: Path) -> None:
                np.save(folder / "homes.npy", best_fit(lengths, capacity))

            key = digest_of(_VERSION, hashlib.sha256(lengths.data).hexdigest(), capacity)
            homes = np.load(cached_folder("packings", key, fill) / "homes.npy")
        self._ranks = np.argsort(homes, kind="stable")
        self._starts = np.concatenate([[0], np.cumsum(np.bincount(homes))])
        self._epoch = lru_cache(maxsize=2)(self._shuffled)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def row(self, number: int, seed: int) -> np.ndarray:
        """Returns the indices of the examples in row `number`, which counts on through the epochs."""
        epoch, place = divmod(number, len(self))
        rows, longest_first = self._epoch(derive_seed(seed, "epoch", epoch))
        ranks = self._ranks[self._starts[rows[place]] : self._starts[rows[place] + 1]]
        return longest_first[ranks]

    def times_seen(self, taken: int, seed: int) -> np.ndarray:
        """Returns how often each example occurs in the first `taken` rows."""
        epochs, place = divmod(taken, len(self))
        rows, longest_first = self._epoch(derive_seed(seed, "epoch", epochs))
        is_taken = np.zeros(len(self), bool)
        is_taken[rows[:place]] = True
        times = np.zeros(len(self.lengths), np.int64)
        times[longest_first[self._ranks]] = epochs + is_taken.repeat(np.diff(self._starts))
        return times

    def _shuffled(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        random = np.random.RandomState(seed)  # NumPy guarantees that this generator's output never changes
        return random.permutation(len(self)), np.lexsort((random.permutation(len(self.lengths)), -self.lengths))


def best_fit(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Returns the row of each example, longest first. Each goes into the fullest row that has space for it."""
    rows_with: dict[int, list[int]] = defaultdict(list)
    spaces: list[int] = []
    homes, count = [], 0
    for length in np.sort(lengths)[::-1].tolist():
        if (at := bisect_left(spaces, length)) == len(spaces):
            row, space, count = count, capacity, count + 1
        else:
            space = spaces[at]
            row = rows_with[space].pop()
            if not rows_with[space]:
                del spaces[at]
        homes.append(row)
        if not rows_with[space - length]:
            insort(spaces, space - length)
        rows_with[space - length].append(row)
    return np.array(homes, np.int64)
