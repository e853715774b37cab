"""The rows of a sharded corpus, in the order of `indexed_data.lanes`, across all segments of a run."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from indexed_data.lanes import LaneOrder, Reads, Spans
from trainer_core.data.blend_counts import BlendCounts
from trainer_core.data.shards.shard import Shard

Span = tuple[str, int, int]
"""A shard's key, and a range of its tokens."""
_SHARD_BITS = 44


class Positions:
    """Gives each token of each shard a number of its own. No two shards' numbers adjoin."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}

    def within(self, key: str, starts: np.ndarray, stops: np.ndarray) -> Spans:
        return Spans(self._base(key) + starts, self._base(key) + stops)

    def _base(self, key: str) -> int:
        return self.numbers.setdefault(key, len(self.numbers)) << _SHARD_BITS

    def of(self, spans: Sequence[Span]) -> Spans:
        bases = [self._base(key) for key, _, _ in spans]
        return Spans(np.add(bases, [start for _, start, _ in spans]), np.add(bases, [stop for _, _, stop in spans]))


class ShardRows:
    """Item i is `{"input_ids": int64[seq_len + 1]}`. Any number of threads may read them at once."""

    def __init__(
        self, shards: Mapping[str, Shard], positions: Positions, order: LaneOrder, first: int, count: int
    ) -> None:
        self._shards = {number: shards[key] for key, number in positions.numbers.items() if key in shards}
        self._order, self._first, self._count = order, first, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, item: int) -> dict[str, np.ndarray]:
        return {"input_ids": np.concatenate([shard.read(*span) for shard, span in self._spans(item)], dtype=np.int64)}

    def pieces(self, item: int) -> list[np.ndarray]:
        """The row's tokens, in one array for each document that it takes from."""
        parts = (np.split(shard.read(*span), shard.documents_in(*span)[1]) for shard, span in self._spans(item))
        return [piece for pieces in parts for piece in pieces]

    def origin(self, item: int) -> dict[str, Any]:
        found = [(shard, shard.documents_in(*span)[0]) for shard, span in self._spans(item)]
        return {
            "shards": [shard.prefix.name for shard, documents in found for _ in documents],
            "documents": [document for _, documents in found for document in documents],
            "sources": [source for shard, documents in found for source in shard.sources(documents)],
        }

    def locate(self, item: int) -> tuple["ShardRows", int]:
        return self, item

    def _spans(self, item: int) -> Iterator[tuple[Shard, tuple[int, int]]]:
        for start, stop in self._order.row(self._first + range(self._count)[item]):
            number, offset = divmod(start, 1 << _SHARD_BITS)
            yield self._shards[number], (offset, offset + stop - start)


def one_pass(shards: Mapping[str, Shard], spans: Sequence[Span], seq_len: int, seed: int) -> ShardRows:
    tokens = (positions := Positions()).of(spans)
    return ShardRows(shards, positions, LaneOrder(tokens, seq_len, seed), 0, (tokens.size - 1) // seq_len)


def continued(
    corpora: Mapping[int, Mapping[str, Shard]],
    counts: BlendCounts,
    read_alone: Callable[[int], Iterable[tuple[str, np.ndarray, np.ndarray]]],
) -> dict[int, ShardRows]:
    """Returns the rows in the last segment of the sharded `corpora`, which are keyed by their places in the blend.

    A corpus keeps its order for as long as its tokens, the row length and the seed stay the same. After that, a new
    order begins with the tokens that the run has read least, under whatever name. `read_alone` gives what so many
    segments have read of any shard as a single dataset: its key, and the starts and stops of those tokens.
    """
    positions, taken, found = Positions(), dict[LaneOrder, int](), dict[int, tuple[LaneOrder, int, int]]()
    before: dict[object, LaneOrder] = {}
    for segment, parts in enumerate(counts.by_segment):
        now, earlier, found = dict[object, LaneOrder](), None, {}
        so_far = dict(taken)
        for part in (part for part in parts if "spans" in part.member):
            seq_len, seed, spans = part.segment.description["seq_len"], part.segment.seed, part.member["spans"]
            key = part.member["keys"][0], tuple(map(tuple, spans)), seq_len, seed
            if (order := before.get(key)) is None:
                if earlier is None:
                    alone = [(positions.within(*read), 1) for read in read_alone(segment)]
                    earlier = Reads([*alone, *(read for old, rows in so_far.items() for read in old.read_by(rows))])
                order = LaneOrder(positions.of(spans), seq_len, seed, earlier)
            now[key], first = order, taken.get(order, 0)
            taken[order], found[part.place] = first + part.taken, (order, first, part.taken)
        before = now
    return {place: ShardRows(shards, positions, *found[place]) for place, shards in corpora.items()}
