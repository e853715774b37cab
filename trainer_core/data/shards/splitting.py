"""Splits a sharded corpus. Each shard gives its last documents, and they are found again by that shard's key."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from indexed_data.cache import cached_folder
from indexed_data.description import Description
from indexed_data.digests import digest_of
from indexed_data.splits import SPLIT_NAMES, parse_split
from trainer_core.data.shards.corpus import ShardedCorpus
from trainer_core.data.shards.rows import Span
from trainer_core.prefetch import in_threads

_CACHE_FROM = 32


def split_spans(corpus: ShardedCorpus, split: str, max_rows: int | None) -> dict[str, list[Span]]:
    """Returns the tokens of each split. It takes a look-up in each shard's index, so a node does that only once."""
    _, valid, test = parse_split(split)
    ends = [min(end, max_rows or end) for end in accumulate((shard.documents for shard in corpus.shards), initial=0)]

    def cuts(place: int) -> list[int]:
        # Rounded over all shards so far, so that many small shards also give their share.
        before, after = ends[place : place + 2]
        tested, held = (round(share * after) - round(share * before) for share in (test, valid + test))
        documents = (0, after - before - max(held, tested), after - before - tested, after - before)
        return [corpus.shards[place].token_start(max(document, 0)) for document in documents]

    def fill(folder: Path) -> None:
        (folder / "cuts.json").write_text(json.dumps(list(in_threads(cuts, range(len(corpus.shards)), at_once=64))))

    if len(corpus.shards) < _CACHE_FROM or not (valid or test):
        found = list(in_threads(cuts, range(len(corpus.shards))))
    else:
        folder = cached_folder("shard-splits", digest_of(corpus.fingerprint, valid, test, max_rows), fill)
        found = json.loads((folder / "cuts.json").read_bytes())
    spans: dict[str, list[Span]] = {name: [] for name in SPLIT_NAMES}
    for key, own in zip(corpus.by_key, found, strict=True):
        for name, (start, stop) in zip(SPLIT_NAMES, pairwise(own), strict=True):
            spans[name] += [(key, start, stop)] if start < stop else []
    return spans


def without(spans: Sequence[Span], held: Iterable[Span]) -> Iterator[Span]:
    """Yields the spans without the held-out tokens, which also go from any second copy of their shard."""
    gaps: dict[str, list[tuple[int, int]]] = {}
    for key, start, stop in held:
        gaps.setdefault(key.partition("#")[0], []).append((start, stop))
    for key, start, stop in spans:
        for first, last in [*sorted(gaps.get(key.partition("#")[0], ())), (stop, stop)]:
            if start < min(first, stop):
                yield key, start, min(first, stop)
            start = max(start, last)


def input_marks(described: Description | None) -> np.ndarray:
    """Returns a hash of the name and size of each file that a dataset was made from."""
    sources = (source for source in (described.sources if described else ()) if source.bytes)
    return np.array([int(digest_of(Path(one.path).name, one.bytes)[:15], 16) for one in sources], np.int64)
