"""The splits of a sharded corpus, and how held-out tokens are found again in shards, or from shards in one dataset.

An entry of a split's record has `spans` if it was cut from shards. For one that was cut from a single dataset, the
run's arrays hold the span, in case that dataset is later listed as a shard. They also hold marks of the input files
and of the longest documents, by which a corpus that was indexed anew is recognised.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from indexed_data.dataset import IndexedDataset
from indexed_data.digests import digest_of
from indexed_data.landmarks import landmarks_of, share_text
from trainer_core.data.corpora.opening import Opened
from trainer_core.data.shards.corpus import ShardedCorpus
from trainer_core.data.shards.rows import ShardRows, Span, one_pass
from trainer_core.data.shards.shard import KEY_LENGTH, Shard
from trainer_core.data.shards.splitting import input_marks, split_spans, without
from trainer_core.errors import Problem, UserError, blaming
from trainer_core.recipe.data import Data
from trainer_core.stores import store_path

Arrays = dict[str, np.ndarray]
_LANDMARKS_OF_A_PREFIX = 256  # it may be as large as many shards


@dataclass(frozen=True)
class ShardedPart:
    """The tokens of a sharded corpus that belong to one split."""

    corpus: Opened[ShardedCorpus]
    split: str
    spans: list[Span]
    share: float = 1.0

    @property
    def tokens(self) -> int:
        return sum(stop - start for _, start, stop in self.spans)

    def samples(self, _count: int, seq_len: int, seed: int) -> ShardRows:
        """Returns one pass, to evaluate on."""
        return one_pass(self.corpus.dataset.by_key, self.spans, seq_len, seed)

    def entry(self, arrays: Arrays) -> dict[str, Any]:
        name = f"held-out/{digest_of(self.spans)}"
        arrays.setdefault(f"{name}/inputs", input_marks(self.corpus.dataset.description))
        arrays.setdefault(f"{name}/landmarks", _landmarks(self.corpus.dataset))
        return {"name": self.corpus.name, "share": self.share, "spans": list(map(list, self.spans)), "array": name}


def cut(corpus: Opened[ShardedCorpus], split: str, data: Data, is_whole: bool = False) -> ShardedPart:
    with blaming(corpus.key):
        spans = split_spans(corpus.dataset, "100" if is_whole else data.split, data.max_rows)
    return ShardedPart(corpus, split, spans["train" if is_whole else split])


def note_dataset(name: str, dataset: IndexedDataset, documents: range, arrays: Arrays) -> None:
    if f"{name}/span" not in arrays:
        span = [dataset.tokens_in(range(end)) for end in (documents.start, documents.stop)]
        arrays[f"{name}/span"] = np.array([int(_key_of(dataset), 16), *span], np.uint64)
        arrays[f"{name}/inputs"] = input_marks(dataset.description)
        arrays[f"{name}/landmarks"] = _landmarks(dataset)


def held_out_part(split: str, entry: Mapping[str, Any], train: Sequence[Opened[ShardedCorpus]]) -> ShardedPart | None:
    """Returns what is left of an entry's tokens, in the corpus that has most of them."""
    found = []
    for one in train:
        spans = [span for span in _spans_of(entry, {}) if span[0] in one.dataset.by_key]
        found.append(ShardedPart(replace(one, name=entry["name"]), split, spans, entry["share"]))
    return max(found, key=lambda part: part.tokens, default=None)


def for_training(corpus: Opened[ShardedCorpus], data: Data, record: Mapping[str, Any], arrays: Arrays) -> ShardedPart:
    held = []
    for one in record.values():
        for entry in one["documents"]:
            held += (spans := _spans_of(entry, arrays))
            if not any(key in corpus.dataset.by_key for key, _, _ in spans):
                _refuse_if_indexed_again(corpus, entry, one, arrays)
    whole = cut(corpus, "train", data, is_whole=True)
    return replace(whole, spans=list(without(whole.spans, held)))


def find_in_dataset(
    entry: Mapping[str, Any], corpus: Opened[IndexedDataset], record: Mapping[str, Any], arrays: Arrays
) -> np.ndarray:
    """Returns the documents that an entry of shards holds out from a single dataset, which may be one of them."""
    key, ends = _key_of(corpus.dataset), range(len(corpus.dataset) + 1)
    if not (spans := [span[1:] for span in entry["spans"] if span[0] == key]):
        _refuse_if_indexed_again(corpus, entry, record, arrays)
        return np.empty(0, np.int64)
    return np.arange(*(bisect_left(ends, at, key=lambda end: corpus.dataset.tokens_in(range(end))) for at in spans[0]))


def _spans_of(entry: Mapping[str, Any], arrays: Arrays) -> list[Span]:
    if (known := arrays.get(f"{entry['array']}/span")) is not None:
        key, start, stop = known.tolist()
        return [(f"{key:0{KEY_LENGTH}x}", start, stop)]
    return [(key, start, stop) for key, start, stop in entry.get("spans", ())]


def _landmarks(dataset: IndexedDataset | ShardedCorpus) -> np.ndarray:
    if isinstance(dataset, IndexedDataset):
        return np.array(landmarks_of(dataset, _LANDMARKS_OF_A_PREFIX), np.int64)
    return np.array(dataset.description.landmarks if dataset.description else (), np.int64)


def _key_of(dataset: IndexedDataset) -> str:
    if dataset.description:
        return dataset.description.bin_sha256[:KEY_LENGTH]
    return Shard.at(store_path(dataset.prefix))[0].key


def _refuse_if_indexed_again(
    corpus: Opened, entry: Mapping[str, Any], record: Mapping[str, Any], arrays: Arrays
) -> None:
    inputs = arrays.get(f"{entry['array']}/inputs")
    if inputs is None or not record["is_cut"] or corpus.dataset.fingerprint in record["known"]:
        return
    has_same_files = np.isin(input_marks(corpus.dataset.description), inputs).any()
    if has_same_files or share_text(_landmarks(corpus.dataset), arrays[f"{entry['array']}/landmarks"]):
        message = f"{corpus.name} was merged, or indexed anew, from files that hold this run's validation documents"
        fix = "name the earlier data together with any new shards, or name other validation rows in data.valid"
        raise UserError(Problem(f"{message}, which would now be trained on; {fix}", corpus.key))
