"""Chooses the held-out documents once in a run, and later finds them again in whichever corpus contains them.

The record of a split has `documents`, with an entry for each corpus, and the `seq_len` and `seed` of its rows. `known`
lists the training corpora at the time of the split. They are never searched, so their rows stay exactly FlagAI's.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from indexed_data.blends import shares_of
from indexed_data.dataset import IndexedDataset
from indexed_data.digests import digest_of
from indexed_data.recognising import find_marked, marks_of
from indexed_data.samples import SampleDataset
from indexed_data.selection import Selection
from indexed_data.splits import SPLIT_NAMES, parse_split, split_ranges
from trainer_core.data.corpora import sharded
from trainer_core.data.corpora.opening import Opened, documents_in_use
from trainer_core.data.corpora.sharded import ShardedPart
from trainer_core.data.shards.corpus import ShardedCorpus
from trainer_core.errors import Problem, UserError, blaming
from trainer_core.plugins.datasets import Earlier
from trainer_core.recipe.data import Data
from trainer_core.recipe.schema import Recipe

_SEED = 2023
"""The seed of the held-out rows, whatever the run's seed is. It is the default seed, so the rows match FlagAI's."""
_NONE = np.empty(0, np.int64)


@dataclass(frozen=True)
class Part:
    """The documents of one corpus that belong to one split."""

    corpus: Opened[IndexedDataset]
    split: str
    dataset: IndexedDataset
    documents: range
    share: float = 1.0
    left_out: int = 0
    """How many documents are excluded from training as held out, not counting this corpus's own held-out splits."""

    @property
    def tokens(self) -> int:
        return self.dataset.tokens_in(self.documents)

    def samples(self, count: int, seq_len: int, seed: int) -> SampleDataset:
        with blaming(self.corpus.key):
            return SampleDataset(self.dataset, self.documents, count, seq_len, seed, name=f"the {self.split} split")


AnyPart = Part | ShardedPart


@dataclass(frozen=True)
class Division:
    splits: dict[str, list[AnyPart]]
    record: dict[str, Any]
    found: float | None
    """The value for `Datasets.held_out_found`."""


def divide(recipe: Recipe, train: Sequence[Opened], named: Sequence[Opened], earlier: Earlier) -> Division:
    data, arrays = recipe.data, earlier.arrays
    record = {split: one for split, one in earlier.held_out.items() if "documents" in one}
    new = {"known": [one.dataset.fingerprint for one in train], "seq_len": data.seq_len}
    new["seed"] = recipe.seed if earlier.is_migrated else _SEED
    whole = [_whole(one, data) for one in named]
    splits: dict[str, list[AnyPart]] = {"train": [], "valid": _with_shares(whole, data), "test": []}
    if named:
        entries = [_entry(part, data, arrays) for part in splits["valid"]]
        record["valid"] = new | record.get("valid", {}) | {"documents": entries, "is_cut": False}
    for split, share in zip(SPLIT_NAMES[1:], parse_split(data.split)[1:], strict=True):
        if earlier.validates and share and split not in record:
            shares = [part.share for part in _with_shares([_cut(one, "train", data) for one in train], data)]
            parts = [replace(_cut(one, split, data), share=share) for one, share in zip(train, shares, strict=True)]
            for part in parts:
                check_size(part, data.seq_len, "data.split")
            record[split] = new | {"documents": [_entry(part, data, arrays) for part in parts], "is_cut": True}

    single = [one for one in train if isinstance(one.dataset, IndexedDataset)]
    in_shards = [one for one in train if isinstance(one.dataset, ShardedCorpus)]
    held: dict[str, list[np.ndarray]] = {one.key: [_NONE] for one in single}
    counts = []
    for split, one in record.items():
        for entry in one["documents"]:
            found = [_find(entry, corpus, data, one, arrays) for corpus in single]
            for corpus, (copies, _) in zip(single, found, strict=True):
                held[corpus.key].append(copies)
            if not one["is_cut"] or split not in splits:
                continue
            # Rows are found again only in data of their own kind, since the two kinds cut and order them differently.
            left: AnyPart | None
            if "spans" in entry:
                left = sharded.held_out_part(split, entry, in_shards)
                counts.append((left.tokens if left else 0, sum(stop - start for _, start, stop in entry["spans"])))
            else:
                places = [(corpus, numbers) for corpus, (_, numbers) in zip(single, found, strict=True)]
                if earlier.validates and (shard := sharded.dataset_among(entry, in_shards)):
                    places.append((shard, np.arange(entry["start"], entry["stop"])))
                left = _held_out_part(split, entry, places) if places else None
                counts.append((len(left.documents) if left else 0, entry["stop"] - entry["start"]))
            if earlier.validates and left and left.tokens > one["seq_len"]:
                splits[split].append(left)
    for part in splits["valid"] if named else ():
        check_size(part, record["valid"]["seq_len"], part.corpus.key)
    evaluated = [part for part in (*splits["valid"], *splits["test"]) if isinstance(part, Part)]
    parts = []
    for corpus in train:
        if isinstance(corpus.dataset, ShardedCorpus):
            parts.append(part := sharded.for_training(corpus, data, record, arrays))
            check_size(part, data.seq_len, corpus.key)
        else:
            documents = np.unique(np.concatenate(held[corpus.key]))
            parts.append(_for_training(corpus, data, documents, record, evaluated, earlier.is_migrated))
    splits["train"] = _with_shares(parts, data)
    kept, total = np.sum(counts, axis=0) if counts else (0, 0)
    return Division(splits, record, float(kept / total) if total else None)


def check_size(part: AnyPart, seq_len: int, key: str) -> None:
    if part.tokens > seq_len:
        return
    whose = f" of {part.corpus.name}" if part.corpus.key.count(".") > 1 else ""
    message = f"the {part.split} split{whose} has {part.tokens:,} tokens"
    message += f" in {len(part.documents):,} documents" if isinstance(part, Part) else ""
    fix = "give it a larger share, add data or lower data.seq_len"
    if len(part.corpus.dataset) == 1:
        fix = "the corpus is a single document, so split a text file by setting data.text_unit to line or paragraph"
    raise UserError(Problem(f"{message}, and one sample needs {seq_len + 1:,}; {fix}", key))


def _whole(corpus: Opened, data: Data) -> AnyPart:
    if isinstance(corpus.dataset, ShardedCorpus):
        return sharded.cut(corpus, "valid", data, is_whole=True)
    return Part(corpus, "valid", corpus.dataset, range(documents_in_use(corpus.dataset, data)))


def _cut(corpus: Opened, split: str, data: Data) -> AnyPart:
    if isinstance(corpus.dataset, ShardedCorpus):
        return sharded.cut(corpus, split, data)
    ranges = split_ranges(data.split, documents_in_use(corpus.dataset, data), data.split_rounding)
    return Part(corpus, split, corpus.dataset, ranges[SPLIT_NAMES.index(split)])


def _with_shares(parts: Sequence[AnyPart], data: Data) -> list[AnyPart]:
    if not parts:
        return []
    with blaming(".".join(parts[0].corpus.key.split(".")[:2])):
        # The weight is never 0, so that an empty corpus is reported as empty, and not as having a bad weight.
        shares = shares_of([part.corpus.weight or max(part.tokens, 1) for part in parts], data.split_rounding)
    return [replace(part, share=share) for part, share in zip(parts, shares, strict=True)]


def _entry(part: AnyPart, data: Data, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    if isinstance(part, ShardedPart):
        return part.entry(arrays)
    place = {"corpus": part.dataset.fingerprint, "start": part.documents.start, "stop": part.documents.stop}
    if (name := f"held-out/{digest_of(place)[:32]}") not in arrays and part.tokens:
        arrays[name] = marks_of(part.dataset, part.documents)
    sharded.note_dataset(name, part.corpus, part.documents, arrays)
    return {"name": part.corpus.name, "share": part.share, **place, "array": name, "read": _how_read(part.corpus, data)}


def _how_read(corpus: Opened, data: Data) -> dict[str, Any]:
    """Describes how a corpus was read, so that its documents can be recognised after they are tokenised differently."""
    described, own = corpus.dataset.description, (data.corpora("data.train") | data.corpora("data.valid"))[corpus.key]
    how = {
        "path": digest_of(corpus.path)[:32],
        "documents": len(corpus.dataset),
        "unit": data.reading(own)["text_unit"],
    }
    return how | {"has_start": described and described.bos_id is not None}


def _find(
    entry: Mapping[str, Any], corpus: Opened, data: Data, record: Mapping[str, Any], arrays: dict[str, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Locates a record entry's held-out documents in a corpus, and returns the same two arrays as `find_marked`."""
    if "spans" in entry:
        return sharded.find_in_dataset(entry, corpus, record, arrays), _NONE
    fingerprint = corpus.dataset.fingerprint
    if fingerprint == entry["corpus"] and (record["is_cut"] or fingerprint not in record["known"]):
        return (documents := np.arange(entry["start"], entry["stop"])), documents
    if fingerprint in record["known"] or entry["array"] not in arrays:
        return _NONE, _NONE
    copies, numbers = find_marked(corpus.dataset, arrays[entry["array"]], entry["stop"] - entry["start"])
    then, now = entry["read"], _how_read(corpus, data)
    if len(copies) or not record["is_cut"]:
        return copies, numbers
    if then["path"] == now["path"] and then["unit"] != now["unit"]:
        message = f"now splits {corpus.name} into different documents, so held-out text would be trained on"
        raise UserError(Problem(f"{message}; change it back, or name other rows in data.valid", "data.text_unit"))
    if then["documents"] == now["documents"] and (then["path"] == now["path"] or then["has_start"] != now["has_start"]):
        return (documents := np.arange(entry["start"], entry["stop"])), documents
    return _NONE, _NONE


def _held_out_part(split: str, entry: Mapping[str, Any], places: Sequence[tuple[Opened, np.ndarray]]) -> Part:
    corpus, numbers = max(places, key=lambda pair: (len(pair[1]), pair[0].name == entry["name"]))
    dataset, documents = corpus.dataset, range(entry["start"], entry["stop"])
    if dataset.fingerprint != entry["corpus"]:
        dataset, documents = Selection(dataset, dataset.lengths[numbers], numbers), range(len(numbers))
    return Part(replace(corpus, name=entry["name"]), split, dataset, documents, entry["share"])


def _for_training(
    corpus: Opened,
    data: Data,
    held: np.ndarray,
    record: Mapping[str, Any],
    evaluated: Sequence[Part],
    by_position: bool,
) -> Part:
    dataset, stop = corpus.dataset, documents_in_use(corpus.dataset, data)
    is_known = all(dataset.fingerprint in one["known"] for one in record.values())
    if by_position and (is_known or not len(held)):
        stop = split_ranges(data.split, stop, data.split_rounding)[0].stop
    held = held[held < stop]
    left_out = max(len(held) - sum(len(part.documents) for part in evaluated if part.corpus.key == corpus.key), 0)
    at_the_end = int((held == np.arange(stop - len(held), stop)).sum())
    if at_the_end < len(held):
        dataset = Selection.without(dataset, held)
    part = Part(corpus, "train", dataset, range(stop - at_the_end), left_out=left_out)
    if left_out and not part.tokens:
        message = f"every document of {corpus.name} is held out for validation, so none is left to train on"
        raise UserError(Problem(f"{message}; name another corpus, or other documents in data.valid", corpus.key))
    check_size(part, data.seq_len, "data.split" if len(held) and not left_out else corpus.key)
    return part
