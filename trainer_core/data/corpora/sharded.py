"""The splits of a sharded corpus, and how held-out tokens are found again in shards, or from shards in one dataset.

An entry of a split's record has `spans` if it was cut from shards. The run's arrays hold marks of its input files and
its landmarks, by which a corpus that was indexed or sharded anew is recognised.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from indexed_data.dataset import IndexedDataset
from indexed_data.digests import digest_of
from trainer_core.data.corpora.opening import Opened
from trainer_core.data.shards.corpus import ShardedCorpus
from trainer_core.data.shards.landmarks import have_landmarks, landmarks_of
from trainer_core.data.shards.rows import ShardRows, Span, one_pass
from trainer_core.data.shards.shard import Shard
from trainer_core.data.shards.splitting import input_marks, split_spans, without
from trainer_core.errors import Problem, UserError, blaming
from trainer_core.recipe.data import Data
from trainer_core.recipe.values import expand_path
from trainer_core.stores import store_path

Arrays = dict[str, np.ndarray]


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
        _note(name, self.corpus, self.corpus.dataset.by_key, self.spans, arrays)
        return {"name": self.corpus.name, "share": self.share, "spans": list(map(list, self.spans)), "array": name}


def cut(corpus: Opened[ShardedCorpus], split: str, data: Data, is_whole: bool = False) -> ShardedPart:
    with blaming(corpus.key):
        spans = split_spans(corpus.dataset, "100" if is_whole else data.split, data.max_rows)
    return ShardedPart(corpus, split, spans["train" if is_whole else split])


def note_dataset(name: str, corpus: Opened[IndexedDataset], documents: range, arrays: Arrays) -> None:
    shard = _as_shard(corpus.dataset)
    _note(name, corpus, {shard.key: shard}, [_span_of(shard.key, shard, documents.start, documents.stop)], arrays)


def held_out_part(split: str, entry: Mapping[str, Any], train: Sequence[Opened[ShardedCorpus]]) -> ShardedPart | None:
    """Returns what is left of an entry's tokens, in the corpus that has most of them."""
    found = []
    for one in train:
        spans = _spans_in(one.dataset, entry)
        found.append(ShardedPart(replace(one, name=entry["name"]), split, spans, entry["share"]))
    return max(found, key=lambda part: part.tokens, default=None)


def dataset_among(entry: Mapping[str, Any], train: Sequence[Opened[ShardedCorpus]]) -> Opened[IndexedDataset] | None:
    """Opens the single dataset that an entry was cut from, if it has become a shard, so that its rows stay the same."""
    for one in train:
        with blaming(one.key):
            for key, _, _ in _spans_in(one.dataset, entry):
                dataset = IndexedDataset(expand_path(str(one.dataset.by_key[key].prefix)))
                return Opened(one.key, one.name, one.path, one.weight, dataset)
    return None


def for_training(corpus: Opened[ShardedCorpus], data: Data, record: Mapping[str, Any], arrays: Arrays) -> ShardedPart:
    entries = [(entry, one) for one in record.values() for entry in one["documents"]]
    with blaming(corpus.key):
        found = [_spans_in(corpus.dataset, entry) for entry, _ in entries]
    held = [span for spans in found for span in spans]
    keys = {key.partition("#")[0] for key, _, _ in held}
    others = [shard for shard in corpus.dataset.shards if shard.key not in keys]
    for (entry, one), spans in zip(entries, found, strict=True):
        _refuse_if_indexed_again(corpus, others, entry, one, arrays, has_its_shards=bool(spans))
    whole = cut(corpus, "train", data, is_whole=True)
    return replace(whole, spans=list(without(whole.spans, held)))


def find_in_dataset(
    entry: Mapping[str, Any], corpus: Opened[IndexedDataset], record: Mapping[str, Any], arrays: Arrays
) -> np.ndarray:
    """Returns the documents that an entry of shards holds out from a single dataset, which may be one of them."""
    shard, ends = _as_shard(corpus.dataset), range(len(corpus.dataset) + 1)
    if not (spans := [span[1:] for span in entry["spans"] if span[0] == shard.key]):
        _refuse_if_indexed_again(corpus, [shard], entry, record, arrays, has_its_shards=False)
        return np.empty(0, np.int64)
    return np.arange(*(bisect_left(ends, at, key=lambda end: corpus.dataset.tokens_in(range(end))) for at in spans[0]))


def _note(name: str, corpus: Opened, shards: Mapping[str, Shard], spans: Sequence[Span], arrays: Arrays) -> None:
    if corpus.key.startswith("data.train") and f"{name}/landmarks" not in arrays:  # data.valid is never sought
        arrays[f"{name}/inputs"] = input_marks(corpus.dataset.description)
        with blaming(corpus.key):
            arrays[f"{name}/landmarks"] = landmarks_of(shards, [span for span in spans if span[1] < span[2]])


def _spans_in(corpus: ShardedCorpus, entry: Mapping[str, Any]) -> list[Span]:
    """Returns the entry's tokens in this corpus. An entry of a single dataset has some if that has become a shard."""
    if "spans" in entry:
        return [(key, start, stop) for key, start, stop in entry["spans"] if key in corpus.by_key]
    key = corpus.key_of_dataset(entry["corpus"], entry["read"]["documents"])
    return [_span_of(key, corpus.by_key[key], entry["start"], entry["stop"])] if key else []


def _span_of(key: str, shard: Shard, first: int, stop: int) -> Span:
    return key, shard.token_start(first), shard.token_start(stop)


def _as_shard(dataset: IndexedDataset) -> Shard:
    return Shard.at(store_path(dataset.prefix))[0]


def _refuse_if_indexed_again(
    corpus: Opened,
    shards: Sequence[Shard],
    entry: Mapping[str, Any],
    record: Mapping[str, Any],
    arrays: Arrays,
    has_its_shards: bool,
) -> None:
    """`shards` are those of the corpus from which nothing is held out."""
    if not record["is_cut"] or corpus.dataset.fingerprint in record["known"]:
        return
    if (landmarks := arrays.get(f"{entry['array']}/landmarks")) is None:  # earlier releases chose none
        has_text, is_alike = False, entry["read"]["documents"] == len(corpus.dataset)
    else:
        with blaming(corpus.key):
            has_text = have_landmarks(shards, landmarks)
        is_alike = bool(np.isin(input_marks(corpus.dataset.description), arrays[f"{entry['array']}/inputs"]).any())
    if has_text or (is_alike and not has_its_shards):
        message = f"{corpus.name} was merged, or indexed anew, from files that hold this run's validation documents"
        fix = "name the earlier shards with only the new ones, or name other validation rows in data.valid"
        raise UserError(Problem(f"{message}, which would now be trained on; {fix}", corpus.key))
