"""Finds some documents of one dataset again in another, such as one that they were merged into.

Checkpoints hold these marks, so the rules must never change. Documents are marked in blocks: one to a block, unless
there are very many. A search reads the `.idx`, and of the `.bin` only the places whose lengths match.
"""

import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from indexed_data.cache import cached_folder
from indexed_data.dataset import IndexedDataset
from indexed_data.digests import digest_of

_VERSION = 1
_MOST_SINGLES, _BLOCKS = 32_768, 4096
_LARGE = 2**30
"""A number of tokens. In a larger dataset too many documents share a length, so they are matched only in runs."""
_RUN = 6
_PROBES, _HASHED = 8, 2**16
_CHUNK, _CACHE_FROM = 2**20, 10_000
_LENGTHS, _PROBE, _CONTENT = range(3)


def block_size(documents: int) -> int:
    return 1 if documents <= _MOST_SINGLES else -(-documents // _BLOCKS)


def marks_of(dataset: IndexedDataset, documents: range) -> np.ndarray:
    """A row for each block: hashes of its lengths, of a few of its tokens, and of its tokens."""

    def mark() -> np.ndarray:
        size = block_size(len(documents))
        starts = documents.start + _block_starts(len(documents))
        sums = _window_sums(dataset.lengths[documents.start : documents.stop], size)[starts - documents.start]
        return np.stack([sums, _probes(dataset, starts), _contents(dataset, starts, size)], axis=1)

    return remembered(mark, len(documents), dataset.fingerprint, documents.start, documents.stop)


def find_marked(dataset: IndexedDataset, marks: np.ndarray, documents: int) -> tuple[np.ndarray, np.ndarray]:
    """Return every copy of the marked documents in the dataset, and one copy of each in their original order."""
    size, offsets = block_size(documents), _block_starts(documents)

    def search() -> np.ndarray:
        found = [np.empty((0, 2), np.uint64)]
        for starts in _candidates(dataset, marks, size):
            starts = starts[np.isin(_probes(dataset, starts), marks[:, _PROBE])]
            both = np.stack([starts.astype(np.uint64), _contents(dataset, starts, size)], axis=1)
            found.append(both[np.isin(both[:, 1], marks[:, _CONTENT])])
        return np.concatenate(found)

    key = hashlib.sha256(marks.tobytes()).hexdigest()
    starts, contents = remembered(search, len(dataset), dataset.fingerprint, key, documents).T
    place_of = dict(zip(contents.tolist(), starts.tolist(), strict=True))
    numbers = np.full(documents, -1)
    for offset, content in zip(offsets.tolist(), marks[:, _CONTENT].tolist(), strict=True):
        if content in place_of:
            numbers[offset : offset + size] = np.arange(size) + place_of[content]
    return np.unique(starts.astype(np.int64)[:, None] + np.arange(size)), numbers[numbers >= 0]


def _block_starts(documents: int) -> np.ndarray:
    """The last block overlaps the one before it, so that all have one size."""
    size = block_size(documents)
    return np.arange(0, documents, size).clip(max=documents - size)


def _candidates(dataset: IndexedDataset, marks: np.ndarray, size: int) -> Iterator[np.ndarray]:
    """Yield the documents at which a marked block may start, judging by lengths alone."""
    run = min(_RUN, len(marks)) if size == 1 and len(dataset.tokens) > _LARGE else 1
    wanted = np.sort(_running(marks[:, _LENGTHS], run))
    for first in range(0, len(dataset) - run * size + 1, _CHUNK):
        sums = _window_sums(dataset.lengths[first : first + _CHUNK + run * size - 1], run * size)
        is_like = wanted[wanted.searchsorted(sums).clip(max=len(wanted) - 1)] == sums
        yield first + np.unique(np.flatnonzero(is_like)[:, None] + np.arange(run))


def _window_sums(lengths: np.ndarray, size: int) -> np.ndarray:
    return _running(_scrambled(lengths), size)


def _running(values: np.ndarray, size: int) -> np.ndarray:
    totals = np.concatenate([np.zeros(1, np.uint64), np.cumsum(values, dtype=np.uint64)])
    return totals[size:] - totals[:-size]


def _scrambled(values: np.ndarray) -> np.ndarray:
    spread = (values.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    return (spread ^ spread >> np.uint64(31)) * np.uint64(0xD1342543DE82EF95)


def _probes(dataset: IndexedDataset, documents: np.ndarray) -> np.ndarray:
    """Hash a few tokens of each document, so that a corpus of equal-length documents need not be hashed in full."""
    starts, lengths = dataset.token_starts(documents), dataset.lengths[documents].astype(np.int64)
    probes = np.zeros(len(documents), np.uint64)
    for number in range(_PROBES):
        tokens = dataset.tokens.take(starts + lengths * number // _PROBES, mode="clip") * (lengths > 0)
        probes = _scrambled(probes + tokens.astype(np.uint64))
    return probes


def _contents(dataset: IndexedDataset, documents: np.ndarray, size: int) -> np.ndarray:
    """Hash each block's tokens and lengths. The result does not depend on the dtype in which tokens are stored."""
    hashes = np.empty(len(documents), np.uint64)
    starts = dataset.token_starts(documents).tolist()
    for at, (document, start) in enumerate(zip(documents.tolist(), starts, strict=True)):
        count = dataset.tokens_in(range(document, document + size))
        digest = hashlib.blake2b(dataset.tokens[start : start + min(count, _HASHED)].astype("<i4").data, digest_size=8)
        digest.update(dataset.lengths[document : document + size].astype("<i4").data)
        hashes[at] = int.from_bytes(digest.digest())
    return hashes


def remembered(make: Callable[[], np.ndarray], documents: int, *key: object) -> np.ndarray:
    """Return `make()`, through the cache if it goes over many documents."""
    if documents < _CACHE_FROM:
        return make()

    def fill(folder: Path) -> None:
        np.save(folder / "found.npy", make())

    return np.asarray(np.load(cached_folder("marks", digest_of(_VERSION, *key), fill) / "found.npy"))
