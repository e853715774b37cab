"""Landmarks are a few long held-out documents. By them a run recognises its held-out text in shards that any tool has
merged, cut or shuffled. Checkpoints hold them, so the rules must never change.

Choosing them takes a few reads. A search reads the new shards' lengths, and tokens only where a length matches.
"""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np

from indexed_data.digests import digest_of
from indexed_data.errors import DataError
from indexed_data.recognising import remembered
from trainer_core.data.shards.rows import Span
from trainer_core.data.shards.shard import Shard
from trainer_core.prefetch import in_threads

_SPANS, _WANTED, _FEWEST_IN_A_SPAN, _AMONG_TOKENS = 64, 128, 8, 1 << 20
_HALF_WINDOW, _MOST_COMPARED = 16, 1_000_000
_SLACK = (-1, 0, 1)  # a start token may have been added or left out
_SPAN, _LENGTH, _HASH = range(3)


def landmarks_of(shards: Mapping[str, Shard], spans: Sequence[Span]) -> np.ndarray:
    """Returns a row for each landmark: the number of its span, its length, and a hash of the tokens in its middle."""
    spans = spans[:: -(-len(spans) // _SPANS) or 1]

    def longest(number: int) -> list[tuple[int, int, int]]:
        key, start, stop = spans[number]
        shard, first = shards[key], max(start, stop - _AMONG_TOKENS)
        edges = np.r_[first, first + shard.documents_in(first, stop)[1], stop][int(first > start) :]
        lengths = np.diff(edges).tolist()
        chosen = np.argsort(lengths, kind="stable")[-max(_WANTED // len(spans), _FEWEST_IN_A_SPAN) :].tolist()
        return [(number, lengths[at], _middle(shard, int(edges[at]), lengths[at])) for at in chosen if lengths[at] > 8]

    found = [row for rows in in_threads(longest, range(len(spans)), at_once=64) for row in rows]
    return np.array(found, np.int64).reshape(-1, 3)


def have_landmarks(shards: Sequence[Shard], landmarks: np.ndarray) -> bool:
    """Whether the shards have a quarter of the landmarks, or all of one span's. Stray copies do not count."""
    if not shards or not len(landmarks):
        return False
    key = digest_of([shard.key for shard in shards], landmarks.tolist())
    hashes = remembered(lambda: _search(shards, landmarks), sum(shard.documents for shard in shards), key)
    is_found = np.isin(landmarks[:, _HASH], hashes)
    in_spans = np.bincount(landmarks[:, _SPAN], is_found), np.bincount(landmarks[:, _SPAN])
    has_a_span = ((in_spans[0] == in_spans[1]) & (in_spans[1] >= _FEWEST_IN_A_SPAN)).any()
    return bool(has_a_span or is_found.mean() >= 1 / 4)


def _search(shards: Sequence[Shard], landmarks: np.ndarray) -> np.ndarray:
    wanted = set(landmarks[:, _LENGTH].tolist())

    def alike(shard: Shard) -> tuple[np.ndarray, np.ndarray]:
        lengths = shard.lengths()
        chosen = np.isin(lengths, np.add.outer(list(wanted), _SLACK))
        return (np.cumsum(lengths, dtype=np.int64) - lengths)[chosen], lengths[chosen]

    def hashes_at(place: tuple[Shard, int, int]) -> list[int]:
        shard, start, length = place
        return [_middle(shard, start + more, length - more) for more in _SLACK if length - more in wanted]

    places: list[tuple[Shard, int, int]] = []
    for shard, (starts, lengths) in zip(shards, in_threads(alike, shards), strict=True):
        if len(places) + len(starts) > _MOST_COMPARED:
            raise DataError(
                f"Over {_MOST_COMPARED:,} documents in {shard.prefix.parent} are as long as this run's validation "
                "documents, which is too many to search for copies of those. Name other validation rows in data.valid."
            )
        places += ((shard, *place) for place in zip(starts.tolist(), lengths.tolist(), strict=True))
    found = [one for hashes in in_threads(hashes_at, places, at_once=64) for one in hashes]
    return np.intersect1d(np.array(found, np.int64), landmarks[:, _HASH])


def _middle(shard: Shard, start: int, length: int) -> int:
    first, stop = max(length // 2 - _HALF_WINDOW, 1), min(length // 2 + _HALF_WINDOW, length - 1)
    return int(hashlib.sha256(shard.read(start + first, start + stop).astype("<i8").tobytes()).hexdigest()[:15], 16)
