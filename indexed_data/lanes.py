"""The order of the rows of a sharded corpus. Stored runs rest on it, so it must never change.

The tokens to be read are joined, and cut into a bounded number of lanes of consecutive rows. Each round takes the next
row of every lane, in a new random order. What a run has read is therefore one range of each lane, and the rest can be
cut into rows of another length, or joined with new shards, without a table of rows or documents.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np

_FEWEST_LANES, _MOST_LANES, _ROWS_IN_A_LANE = 1024, 65536, 32


class Spans:
    """Ranges of token positions, joined end to end. A position past the end wraps round."""

    def __init__(self, starts: Sequence[int] | np.ndarray, stops: Sequence[int] | np.ndarray) -> None:
        starts, stops = np.asarray(starts, np.int64), np.asarray(stops, np.int64)
        self.starts, self.stops = starts[starts < stops], stops[starts < stops]
        self._edges = np.r_[0, np.cumsum(self.stops - self.starts)]
        self.size = int(self._edges[-1])

    def between(self, first: int, stop: int) -> Iterator[tuple[int, int]]:
        """Yields the ranges that make up the joined tokens from `first` up to `stop`."""
        while first < stop:
            span = int(self._edges.searchsorted(first % self.size, "right")) - 1
            start = int(self.starts[span] + first % self.size - self._edges[span])
            count = min(stop - first, int(self.stops[span]) - start)
            yield start, start + count
            first += count

    def seen_at_most(self, times: int, read: "Reads") -> "Spans":
        starts, stops, seen = self.cut_by(read)
        starts, stops = starts[seen <= times], stops[seen <= times]
        is_first = np.r_[True, starts[1:] != stops[:-1]]
        return Spans(starts[is_first], stops[np.r_[is_first[1:], True]])

    def cut_by(self, read: "Reads") -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns these tokens in order, as ranges within which all have been read equally often, and how often."""
        inside = read.cuts.searchsorted(self.starts, "right"), read.cuts.searchsorted(self.stops)
        cuts = [read.cuts[first:stop] for first, stop in zip(*inside, strict=True)]
        starts = np.concatenate([part for start, own in zip(self.starts, cuts, strict=True) for part in ([start], own)])
        stops = np.concatenate([part for stop, own in zip(self.stops, cuts, strict=True) for part in (own, [stop])])
        return starts, stops, read.times[read.cuts.searchsorted(starts, "right")]


class Reads:
    """How often each token has been read, given ranges and the times that each was."""

    def __init__(self, read: Iterable[tuple[Spans, int]] = ()) -> None:
        places, changes = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        for spans, times in read:
            places += [spans.starts, spans.stops]
            changes += [np.full(len(spans.starts), times), np.full(len(spans.stops), -times)]
        self.cuts, which = np.unique(np.concatenate(places), return_inverse=True)
        self.times = np.r_[0, np.cumsum(np.bincount(which, np.concatenate(changes), len(self.cuts)))].astype(np.int64)


class _Pass:
    """One pass over some tokens. Those that do not fill a last row are left out."""

    def __init__(self, spans: Spans, seq_len: int, seed: tuple[int, ...]) -> None:
        self.spans, self._seq_len, self._seed, self.rows = spans, seq_len, seed, spans.size // seq_len
        lanes = min(self.rows, max(_FEWEST_LANES, min(_MOST_LANES, self.rows // _ROWS_IN_A_LANE)))
        self._edges = np.arange(lanes + 1) * self.rows // max(lanes, 1)
        self._offset = int(np.random.RandomState(seed).randint(spans.size, dtype=np.int64))
        self._round = lru_cache(4)(self._lanes_of)

    def _lanes_of(self, number: int) -> np.ndarray:
        return np.random.RandomState([*self._seed, number]).permutation(np.flatnonzero(np.diff(self._edges) > number))

    def row(self, number: int) -> list[tuple[int, int]]:
        turn, place = divmod(number, len(self._edges) - 1)
        first = self._offset + (int(self._edges[self._round(turn)[place]]) + turn) * self._seq_len
        return list(self.spans.between(first, first + self._seq_len + 1))

    def read_by(self, rows: int) -> Spans:
        turns, more = divmod(rows, len(self._edges) - 1)
        taken = np.full(len(self._edges) - 1, turns)
        taken[self._round(turns)[:more]] += 1
        firsts = (self._offset + self._edges[:-1] * self._seq_len).tolist()
        lanes = zip(firsts, (taken * self._seq_len).tolist(), strict=True)
        found = [span for first, count in lanes for span in self.spans.between(first, first + count)]
        return Spans(*np.array(found, np.int64).reshape(-1, 2).T)


class LaneOrder:
    """An endless order of rows. Each pass takes the tokens that have been read least, until all are level."""

    def __init__(self, spans: Spans, seq_len: int, seed: int, earlier: Reads | None = None) -> None:
        self._spans, self._seq_len, self._seed, self._earlier = spans, seq_len, seed, earlier or Reads()
        self._levels = np.unique(spans.cut_by(self._earlier)[2]).tolist()
        self._pool = lru_cache(None)(lambda level: self._spans.seen_at_most(level, self._earlier))
        self._pass = lru_cache(2)(lambda level, times: _Pass(self._pool(level), seq_len, (seed, times)))

    def _passes(self, rows: int) -> tuple[list[tuple[Spans, int]], _Pass, int]:
        """Returns the passes that this many rows complete, the one that follows, and its rows among them."""
        done: list[tuple[Spans, int]] = []
        for level, following in zip(self._levels, [*self._levels[1:], None], strict=True):
            each = (pool := self._pool(level)).size // self._seq_len
            if following is None or rows < each * (following - level):
                return [*done, (pool, rows // each)], self._pass(level, level + rows // each), rows % each
            done.append((pool, following - level))
            rows -= each * (following - level)
        raise AssertionError

    def row(self, number: int) -> list[tuple[int, int]]:
        """Returns the ranges of a row's `seq_len + 1` tokens. The last token is the first of its lane's next row."""
        _, current, place = self._passes(number)
        return current.row(place)

    def read_by(self, rows: int) -> list[tuple[Spans, int]]:
        done, current, place = self._passes(rows)
        return [*done, (current.read_by(place), 1)]
