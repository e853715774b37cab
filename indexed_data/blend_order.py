"""Which corpus each position of a blend takes: FlagAI's and megatron-core's rule, to the last rounding.

Position i takes the corpus with the largest `weight * max(i, 1) - taken`, the first on a tie. Only the counts taken at
the start of each block of positions are stored, and a block is replayed when it is read.
"""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from indexed_data.cache import cached_folder
from indexed_data.digests import digest_of
from indexed_data.memory_maps import map_npy

_VERSION = 1
_BLOCK = 256
_LANES = 8192
# With fewer lanes than this, numpy's cost for each call outweighs what it saves.
_FEW_LANES = 24
_CACHE_FROM = 1_000_000


class BlendOrder:
    """The first `size` positions of a blend. Item i is position i's corpus, and how often it was chosen before."""

    def __init__(self, weights: Sequence[float], size: int, cache_dir: Path | None = None) -> None:
        self._weights = [float(weight) for weight in weights]
        self._size = size
        self._block = lru_cache(maxsize=16)(self._replayed)
        if size < _CACHE_FROM:
            self._starts = block_starts(self._weights, size)
            return

        def fill(folder: Path) -> None:
            np.save(folder / "starts.npy", block_starts(self._weights, size))

        folder = cached_folder("blends", digest_of(_VERSION, _BLOCK, self._weights, size), fill, cache_dir)
        self._starts = map_npy(folder / "starts.npy")

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, position: int) -> tuple[int, int]:
        block, offset = divmod(range(self._size)[position], _BLOCK)
        return self._block(block)[offset]

    def taken(self, positions: int) -> list[int]:
        """How many of the first `positions` each corpus gets."""
        block, offset = divmod(range(self._size + 1)[positions], _BLOCK)
        counts = self._starts[block].tolist()
        _replay(self._weights, counts, block * _BLOCK, offset)
        return counts

    def _replayed(self, block: int) -> list[tuple[int, int]]:
        return _replay(self._weights, self._starts[block].tolist(), block * _BLOCK, _BLOCK)


def block_starts(weights: list[float], size: int) -> np.ndarray:
    """Row b holds the count taken from each corpus before block b.

    The rule is sequential, but it soon forgets a wrong start. So many lanes start from guesses and run side by side.
    Each writes its result over the next block's row, and stops where that row already holds it. When all have stopped,
    every row follows from the one before, and the first is no guess: the result is exact.
    """
    blocks = size // _BLOCK + 1
    starts = np.full((blocks, len(weights)), -1, np.int64)
    lanes = np.arange(0, blocks, -(-blocks // _LANES))
    starts[lanes] = _guess(np.array(weights), lanes * _BLOCK)
    while len(lanes := lanes[lanes < blocks - 1]):
        ends = _advance(weights, starts[lanes], lanes * _BLOCK)
        changed = (ends != starts[lanes + 1]).any(axis=1)
        lanes = lanes[changed] + 1
        starts[lanes] = ends[changed]
    return starts


def _replay(weights: list[float], counts: list[int], first: int, steps: int) -> list[tuple[int, int]]:
    """Apply the blending rule to `steps` positions from `first`, and update `counts` in place."""
    served = []
    for position in range(first, first + steps):
        due = max(position, 1)
        behind = [weight * due - count for weight, count in zip(weights, counts, strict=True)]
        corpus = behind.index(max(behind))
        served.append((corpus, counts[corpus]))
        counts[corpus] += 1
    return served


def _guess(weights: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Each corpus's share rounded down, and the rest given to those that are furthest behind."""
    due = positions[:, None] * weights
    counts = np.floor(due).astype(np.int64)
    ranks = np.argsort(np.argsort(counts - due, axis=1, kind="stable"), axis=1)
    return counts + (ranks < (positions - counts.sum(axis=1))[:, None])


def _advance(weights: list[float], starts: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Apply the rule for one block in each lane."""
    if len(starts) < _FEW_LANES:
        rows = starts.tolist()
        for counts, first in zip(rows, positions.tolist(), strict=True):
            _replay(weights, counts, first, _BLOCK)
        return np.array(rows)

    lanes = np.arange(len(starts))
    counts, (position, behind, furthest) = _aligned_rows(len(weights), len(lanes)), _aligned_rows(3, len(lanes))
    counts[:, lanes], position[lanes] = starts.T, positions
    overtakes = np.zeros(counts.shape, bool)  # whether a corpus is further behind than all before it
    later = list(zip(map(np.array, weights), counts, overtakes, strict=True))[1:]
    corpora = np.arange(len(weights), dtype=np.min_scalar_type(len(weights)))[:, None]
    columns = np.arange(len(position))
    for step in range(_BLOCK):
        due = position if step else np.maximum(position, 1)
        np.multiply(due, weights[0], out=furthest)
        furthest -= counts[0]
        for weight, count, overtook in later:  # a row at a time stays in the processor's cache
            np.multiply(due, weight, out=behind)
            behind -= count
            np.greater(behind, furthest, out=overtook)
            np.maximum(behind, furthest, out=furthest)
        chosen = (overtakes.view(np.uint8) * corpora).max(axis=0)
        np.add.at(counts.reshape(-1), chosen.astype(np.intp) * len(columns) + columns, 1.0)
        position += 1
    return counts.T[lanes].astype(np.int64)


def _aligned_rows(rows: int, least_width: int) -> np.ndarray:
    """Zeros whose rows each start a cache line, which wide vector instructions need for their full speed."""
    width = -(-least_width // 8) * 8
    spare = np.zeros(rows * width + 8)
    first = -spare.ctypes.data % 64 // 8
    return spare[first : first + rows * width].reshape(rows, width)
