"""Hashes of a dataset's longest documents, by which the same text is recognised however it has been sharded."""

import hashlib
from heapq import nlargest

import numpy as np

from indexed_data.dataset import IndexedDataset

_AT_ONCE, _HASHED_TOKENS = 1 << 20, 1024


def landmarks_of(dataset: IndexedDataset, count: int) -> list[int]:
    longest: list[tuple[int, int]] = []
    for first in range(0, len(dataset), _AT_ONCE):
        lengths = dataset.lengths[first : first + _AT_ONCE].astype(np.int64)
        # The place breaks ties, so that the choice does not depend on numpy's algorithm.
        keys = lengths * _AT_ONCE + np.arange(len(lengths))
        places = np.argpartition(keys, max(len(keys) - count, 0))[-count:].tolist()
        longest = nlargest(count, [*longest, *((int(lengths[place]), first + place) for place in places)])
    ends = (dataset[place][-_HASHED_TOKENS:].astype("<i8").tobytes() for _, place in longest)
    return [int(hashlib.sha256(end).hexdigest()[:13], 16) for end in ends]


def share_text(one: np.ndarray, other: np.ndarray) -> bool:
    """Whether two corpora with these landmarks seem to come from the same documents. A stray copy does not count."""
    one, other = np.unique(one), np.unique(other)
    return bool(np.isin(one, other).sum() >= max(min(len(one), len(other)) / 4, 2))
