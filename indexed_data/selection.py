"""A subset of a dataset's documents, from which samples can be drawn."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from indexed_data.dataset import IndexedDataset
from indexed_data.digests import digest_of


class Selection(IndexedDataset):
    """Document i is the first `lengths[i]` tokens of the dataset's `numbers[i]`, or else of its document i."""

    def __init__(self, dataset: IndexedDataset, lengths: np.ndarray, numbers: np.ndarray | None = None) -> None:
        self._whole, self._lengths, self._numbers = dataset, lengths, numbers
        self.prefix, self.description = dataset.prefix, dataset.description
        self.lengths_digest = hashlib.sha256(np.ascontiguousarray(lengths, "<i4").data).hexdigest()

    @classmethod
    def without(cls, dataset: IndexedDataset, documents: np.ndarray) -> "Selection":
        """Return `dataset` with `documents` made empty, so that the other documents keep their indices."""
        lengths = np.array(dataset.lengths)
        lengths[documents] = 0
        return cls(dataset, lengths)

    def __len__(self) -> int:
        return len(self._lengths)

    def __getitem__(self, document: int) -> np.ndarray:
        number = document if self._numbers is None else int(self._numbers[document])
        return self._whole[number][: self._lengths[document]]

    def __reduce__(self) -> Any:
        return type(self), (self._whole, self._lengths, self._numbers)

    @property
    def lengths(self) -> np.ndarray:
        return self._lengths

    def span(self, start: int, stop: int) -> np.ndarray:
        document = min(int(self._edges.searchsorted(start, "right")), len(self)) - 1
        return self[document][start - self._edges[document] : stop - self._edges[document]]

    def verified(self, pieces: list[np.ndarray]) -> list[np.ndarray]:
        return self._whole.verified(pieces)

    def sources(self, documents: Sequence[int]) -> list[dict[str, Any]]:
        return self._whole.sources(documents if self._numbers is None else self._numbers[list(documents)].tolist())

    def tokens_in(self, documents: range) -> int:
        return int(self._lengths[documents.start : documents.stop].sum(dtype=np.int64))

    def check_unchanged(self) -> None:
        self._whole.check_unchanged()

    def _fingerprint(self) -> str:
        numbers = None if self._numbers is None else hashlib.sha256(self._numbers.astype("<i8").data).hexdigest()
        return digest_of(self._whole.fingerprint, self.lengths_digest, numbers)

    @cached_property
    def _edges(self) -> np.ndarray:
        return np.r_[0, np.cumsum(self._lengths, dtype=np.int64)]
