"""Samples that start with the tokens which earlier samples have held least often.

Stored runs rest on these orders, so they must never change. A token counts as seen where a sample reads it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from indexed_data.cache import cached_folder
from indexed_data.dataset import IndexedDataset
from indexed_data.digests import digest_of
from indexed_data.mappings import CACHE_FROM, check_memory, load_mappings
from indexed_data.memory_maps import map_npy

_VERSION = 1


@dataclass(frozen=True)
class Reading:
    """The first `taken` samples of one order of a dataset's first `documents`."""

    documents: int
    seq_len: int
    seed: int
    mapped_for: int | None
    """The number of samples that Megatron's mapping was built for, or None for the least-seen-first order."""
    taken: int


class _Stream(NamedTuple):
    """Spans of tokens, joined. Sample k is the stream from `k * seq_len` on."""

    starts: np.ndarray  # of each span, in the dataset
    edges: np.ndarray  # of each span, in the stream; and the stream's end
    order: np.ndarray  # in which samples are served
    untouched: np.ndarray  # one number: the tokens of the documents that no earlier sample had a part of


class LeastSeenSamples:
    """The samples of the last reading, given those before it."""

    def __init__(self, dataset: IndexedDataset, readings: Sequence[Reading]) -> None:
        self._dataset, self._seq_len = dataset, readings[-1].seq_len
        tokens = max(dataset.tokens_in(range(len(dataset))), 1)
        epochs = sum(reading.taken * reading.seq_len for reading in readings) // tokens + 1
        size = epochs * len(dataset) + sum(reading.taken for reading in readings)

        def fill(folder: Path) -> None:
            check_memory(dataset, epochs, 64 * size)
            for name, array in _last_stream(dataset, readings)._asdict().items():
                np.save(folder / f"{name}.npy", array)

        if size < CACHE_FROM:
            self._stream = _last_stream(dataset, readings)
        else:
            key = digest_of(_VERSION, dataset.lengths_digest, list(map(astuple, readings)))
            folder = cached_folder("least-seen", key, fill)
            self._stream = _Stream(*(map_npy(folder / f"{name}.npy") for name in _Stream._fields))
        self.untouched_tokens = int(self._stream.untouched[0])

    def __getitem__(self, item: int) -> dict[str, np.ndarray]:
        return {"input_ids": np.concatenate(self.pieces(item), dtype=np.int64)}

    def pieces(self, item: int) -> list[np.ndarray]:
        self._dataset.check_unchanged()
        return self._dataset.verified([self._dataset.span(start, stop) for start, stop in self._spans(item)])

    def origin(self, item: int) -> dict[str, Any]:
        starts = [start for start, stop in self._spans(item) if start < stop]
        documents = (self._documents.searchsorted(starts, "right") - 1).tolist()
        return {"documents": documents, "sources": self._dataset.sources(documents)}

    @cached_property
    def _documents(self) -> np.ndarray:
        return _edges(self._dataset.lengths)

    def _spans(self, item: int) -> Iterator[tuple[int, int]]:
        starts, edges, order, _ = self._stream
        first = int(order[item]) * self._seq_len
        stop = first + self._seq_len + 1
        for span in range(int(edges.searchsorted(first, "right")) - 1, int(edges.searchsorted(stop))):
            shift = starts[span] - edges[span]
            yield max(first, edges[span]) + shift, min(stop, edges[span + 1]) + shift


def spans_read(dataset: IndexedDataset, readings: Sequence[Reading]) -> tuple[np.ndarray, np.ndarray]:
    """Return the offsets at which the readings' spans of tokens start, and those at which they stop, each sorted."""
    opens = closes = np.empty(0, np.int64)
    for number, reading in enumerate(readings):
        starts, stops = _spans_read(_stream(dataset, reading, number, opens, closes), reading)
        opens, closes = np.sort(np.r_[opens, starts]), np.sort(np.r_[closes, stops])
    return opens, closes


def _last_stream(dataset: IndexedDataset, readings: Sequence[Reading]) -> _Stream:
    return _stream(dataset, readings[-1], len(readings) - 1, *spans_read(dataset, readings[:-1]))


def _stream(dataset: IndexedDataset, reading: Reading, number: int, opens: np.ndarray, closes: np.ndarray) -> _Stream:
    documents = _edges(dataset.lengths)
    if reading.mapped_for is None:
        random = np.random.RandomState([reading.seed, number])
        return _least_seen_first(documents[: reading.documents + 1], opens, closes, reading, random)
    shape = range(reading.documents), reading.mapped_for, reading.seq_len, reading.seed
    doc_idx, _, order = load_mappings(dataset, *shape, None)
    return _Stream(documents[doc_idx], _edges(dataset.lengths[doc_idx]), order, np.zeros(1))


def _spans_read(stream: _Stream, reading: Reading) -> tuple[np.ndarray, np.ndarray]:
    """Return the dataset offsets at which the spans that `reading` consumed start and stop."""
    is_read = np.zeros(stream.edges[-1] // reading.seq_len + 1, bool)
    is_read[stream.order[: reading.taken]] = True
    cuts = _joined(stream.edges, np.flatnonzero(np.diff(is_read, prepend=False)) * reading.seq_len)
    chosen = is_read[cuts[:-1] // reading.seq_len]
    starts, stops = cuts[:-1][chosen], cuts[1:][chosen]
    spans = stream.edges.searchsorted(starts, "right") - 1
    shifts = stream.starts[spans] - stream.edges[spans]
    return starts + shifts, stops + shifts


def _least_seen_first(
    documents: np.ndarray, opens: np.ndarray, closes: np.ndarray, reading: Reading, random: np.random.RandomState
) -> _Stream:
    """Order the tokens in passes. Each takes the least seen: complete documents first, then partly read ones."""
    cuts = _joined(documents, opens[opens < documents[-1]], closes[closes < documents[-1]])
    seen = opens.searchsorted(cuts[:-1], "right") - closes.searchsorted(cuts[:-1], "right")
    between_documents = np.zeros(len(cuts), bool)
    between_documents[cuts.searchsorted(documents)] = True
    starts, lengths, orders = [], [], []
    length, tokens, ordered, untouched = reading.seq_len, 0, 0, 0
    for times in count(int(seen.min())):
        due = np.r_[False, seen <= times, False]
        first = np.flatnonzero(due[1:] & (between_documents | ~due[:-1]))
        last = np.flatnonzero(due[:-1] & (between_documents | ~due[1:]))
        whole = between_documents[first] & between_documents[last]
        untouched += int((cuts[last] - cuts[first])[whole].sum()) if times == 0 else 0
        for group in (whole, ~whole):
            spans = random.permutation(np.flatnonzero(group))
            starts.append(cuts[first[spans]])
            lengths.append(cuts[last[spans]] - starts[-1])
            # A sample that reaches from one group into the next stays between them.
            inside, tokens = -(-tokens // length), tokens + int(lengths[-1].sum())
            order = np.arange(ordered, max(tokens - 1, 0) // length)
            random.shuffle(order[inside - ordered :])
            orders.append(order)
            if (ordered := ordered + len(order)) >= reading.taken:
                edges = _edges(np.concatenate(lengths))
                return _Stream(np.concatenate(starts), edges, np.concatenate(orders), np.array([untouched]))
    raise AssertionError


def _edges(lengths: np.ndarray) -> np.ndarray:
    return np.r_[0, np.cumsum(lengths, dtype=np.int64)]


def _joined(*ordered: np.ndarray) -> np.ndarray:
    """Merge sorted arrays and drop duplicates. A stable sort is fast on sorted runs, and np.unique is not."""
    values = np.sort(np.concatenate(ordered), kind="stable")
    return values[np.r_[True, values[1:] != values[:-1]]]
