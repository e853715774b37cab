"""Splits and blends a recipe's corpora into pretraining rows."""

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import product, starmap
from typing import Any

import numpy as np

from indexed_data.blends import BlendedDataset, member_samples
from indexed_data.digests import digest_of
from indexed_data.prefix import files_of
from indexed_data.samples import SampleDataset
from indexed_data.tokenizer import Tokenizer
from trainer_core.data.blend_counts import BlendCounts, unique_keys
from trainer_core.data.corpora.continued import ContinuedBlend
from trainer_core.data.corpora.held_out import AnyPart, Part, divide
from trainer_core.data.corpora.opening import Opened, check_start_tokens, check_tokenizers, open_corpora
from trainer_core.data.corpora.sharded import ShardedPart
from trainer_core.data.shards.corpus import ShardedCorpus
from trainer_core.data.shards.rows import ShardRows
from trainer_core.errors import Problem, UserError, blaming
from trainer_core.files import counted
from trainer_core.plugins.datasets import Datasets, DataSource, Earlier, Rows, RowsBy, Sampler, Segment
from trainer_core.prefetch import in_threads
from trainer_core.recipe.data import Data
from trainer_core.recipe.schema import Recipe

_Samples = SampleDataset | BlendedDataset | ContinuedBlend | ShardRows
_EVALUATED_AT_ONCE = 256


def open_datasets(recipe: Recipe, tokenizer: Tokenizer | None, vocabulary: int, earlier: Earlier) -> Datasets:
    data = recipe.data
    train = open_corpora(data, "data.train", tokenizer, vocabulary, earlier)
    valid = open_corpora(data, "data.valid", tokenizer, vocabulary, earlier) if earlier.validates else []
    if data.check_tokenizer:
        check_tokenizers([*train, *valid], tokenizer)
    if data.check_tokenizer and not earlier.is_migrated:
        check_start_tokens([*train, *valid], data, tokenizer)
    division = divide(recipe, train, valid, earlier)
    splits, parts = division.splits, division.splits["train"]
    tokens = [part.tokens for part in parts]

    def rows_in(epochs: float) -> int:
        return int((Fraction(str(epochs)) * sum(tokens) - 1) // data.seq_len)

    def held_out(split: str, some: Sequence[AnyPart]) -> Rows | None:
        rows = _one_pass(recipe, some, division.record[split]) if some else None
        return _fetched_together(rows, recipe.eval.max_samples) if rows and _has_shards(some) else rows

    blended_valid = splits["valid"] if len(splits["valid"]) > 1 else []
    return Datasets(
        train=_CorpusSampler(data, parts, division.record),
        rows_in=rows_in,
        fingerprint=digest_of([(*_identity(part), part.share) for part in parts], data.seq_len),
        is_fetched=_has_shards(parts),
        valid=held_out("valid", splits["valid"]),
        valid_parts={part.corpus.name: rows for part in blended_valid if (rows := held_out("valid", [part]))},
        test=held_out("test", splits["test"]),
        held_out=division.record,
        held_out_found=division.found,
        sources=[
            DataSource(
                name=part.corpus.name,
                path=part.corpus.path,
                fingerprint=part.corpus.dataset.fingerprint,
                share=part.share,
                rows=size / data.seq_len,
                tokens=size,
            )
            for part, size in zip(parts, tokens, strict=True)
        ],
        summary=list(_summary(splits, [*train, *valid])),
        row_name="sequence",
    )


def _identity(part: AnyPart) -> tuple[str, object]:
    if isinstance(part, ShardedPart):
        return part.corpus.dataset.fingerprint, part.spans
    return part.dataset.fingerprint, part.documents.stop


def _has_shards(parts: Sequence[AnyPart]) -> bool:
    return any(isinstance(part, ShardedPart) for part in parts)


def _shaped(data: Data, samples: _Samples) -> Rows:
    def with_positions(index: int) -> dict[str, np.ndarray]:
        """Positions start at 0 in each document, even in a first document that began in an earlier row."""
        pieces = samples.pieces(index)
        positions = np.concatenate([np.arange(len(piece)) for piece in pieces])
        return {"input_ids": np.concatenate(pieces, dtype=np.int64), "position_ids": positions}

    return RowsBy(len(samples), with_positions) if data.separate_documents else samples


def _extent(part: AnyPart) -> dict[str, Any]:
    if isinstance(part, ShardedPart):
        return {"spans": list(map(list, part.spans))}
    return {"documents": part.documents.stop} | ({"filtered_from": len(part.corpus.dataset)} if part.left_out else {})


class _CorpusSampler(Sampler):
    def __init__(self, data: Data, parts: Sequence[AnyPart], held_out: Mapping[str, Any]) -> None:
        self._data, self._parts = data, parts
        entries = (entry for one in held_out.values() for entry in one["documents"] if "corpus" in entry)
        self._documents_of = {entry["corpus"]: entry["read"]["documents"] for entry in entries}
        members = [
            {"keys": [key], **_extent(part), "share": part.share}
            for part, key in zip(parts, unique_keys(part.corpus.dataset.fingerprint for part in parts), strict=True)
        ]
        given = np.array([part.share for part in parts])
        shares = (given / given.sum()).tolist()  # normalised exactly as BlendedDataset does it
        self.description = {
            "shares": shares,
            "members": members,
            "seq_len": data.seq_len,
            "rounding": data.split_rounding,
        }

    def rows(self, count: int, seed: int, earlier: Sequence[Segment]) -> Rows:
        return _shaped(self._data, self._samples(count, seed, earlier))

    def origins(self, count: int, seed: int, earlier: Sequence[Segment]) -> Rows:
        counts, samples = BlendCounts(self.description, count, seed, earlier), self._samples(count, seed, earlier)
        names = [part.corpus.name for part in self._parts]
        return RowsBy(count, lambda row: {"corpus": names[counts.locate(row)[0]], **samples.origin(row)})

    def summary(self, count: int, seed: int, earlier: Sequence[Segment]) -> Iterator[str]:
        corpora = self._continued(count, seed, earlier).corpora if earlier else []
        for part, corpus in zip(self._parts, corpora, strict=False):
            if isinstance(corpus, ShardRows):
                continue
            if corpus.readings[-1].mapped_for is None and len({one.seq_len for one in corpus.readings[-2:]}) > 1:
                with blaming(part.corpus.key):
                    held = f"they hold {corpus.least_seen.untouched_tokens:,} tokens"
                yield f"{part.corpus.name}: seq_len has changed, so the documents not yet seen come first; {held}"

    def rows_unseen_again(self, seed: int, earlier: Sequence[Segment]) -> float | None:
        """Shards that were added leave the rows read so far as they are, so an epoch now ends with the new ones."""
        then, now = earlier[-1].description, self.description
        if "seq_len" not in then or len(then["members"]) != len(now["members"]):
            return None
        pairs = [
            pair for pair in zip(then["members"], now["members"], strict=True) if pair[0]["keys"] != pair[1]["keys"]
        ]
        as_shards = self._as_shards(earlier[-1:])

        def has_grown(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
            spans = set(map(tuple, new.get("spans", ())))
            if "spans" in old:
                return set(map(tuple, old["spans"])) < spans
            return as_shards.get(old["keys"][0]) in {key for key, _, _ in spans}

        if not pairs or not all(starmap(has_grown, pairs)):
            return None
        tokens = sum(one.rows * (one.description or then).get("seq_len", then["seq_len"]) for one in earlier)
        return float(tokens / then["seq_len"] - tokens / now["seq_len"])  # they count as rows of the present length

    def _samples(self, count: int, seed: int, earlier: Sequence[Segment]) -> _Samples:
        data, parts = self._data, self._parts
        if _has_shards(parts) or any(segment.description for segment in earlier):
            return self._continued(count, seed, earlier)
        if len(parts) == 1:
            return parts[0].samples(count, data.seq_len, seed)
        members = [
            part.samples(member_samples(count, part.share, data.split_rounding), data.seq_len, seed) for part in parts
        ]
        return BlendedDataset(members, [part.share for part in parts], count)

    def _continued(self, count: int, seed: int, earlier: Sequence[Segment]) -> ContinuedBlend:
        counts = BlendCounts(self.description, count, seed, earlier)
        datasets = [part.dataset if isinstance(part, Part) else part.corpus.dataset for part in self._parts]
        return ContinuedBlend(datasets, counts, self._as_shards(earlier))

    def _as_shards(self, earlier: Sequence[Segment]) -> dict[str, str]:
        """Returns the shard's key for each single dataset of these segments that is now one of the shards."""
        members = (member for one in earlier if one.description for member in one.description["members"])
        singles = {member["keys"][0]: member for member in members if "documents" in member}
        found = {}
        for (name, member), part in product(singles.items(), self._parts):
            if not isinstance(part, ShardedPart):
                continue
            fingerprint = name.partition("#")[0]
            documents = member.get("filtered_from") or self._documents_of.get(fingerprint, member["documents"])
            if not (key := part.corpus.dataset.key_of_dataset(fingerprint, documents)):
                continue
            if "filtered_from" in member:
                prefix = part.corpus.dataset.by_key[key].prefix
                message = f"{prefix} holds copies of validation documents, which cannot be left out of a shard"
                fix = "keep it as a corpus of its own, in a blend with the other shards"
                raise UserError(Problem(f"{message}; {fix}", part.corpus.key))
            found[name] = key
        return found


def _one_pass(recipe: Recipe, parts: Sequence[AnyPart], record: Mapping[str, Any]) -> Rows:
    """Returns the rows to evaluate on. An exhausted corpus is not repeated, so that no sample counts twice."""
    members = [part.samples(0, record["seq_len"], record["seed"]) for part in parts]
    if len(members) < 2:
        return _shaped(recipe.data, members[0])
    size = min(recipe.eval.max_samples, sum(map(len, members)))
    blend = BlendedDataset(members, [part.share for part in parts], size)
    served = (blend.order[number] for number in range(size))
    unseen = [number for number, (corpus, taken) in enumerate(served) if taken < len(members[corpus])]
    rows = _shaped(recipe.data, blend)
    return RowsBy(len(unseen), lambda index: rows[unseen[index]])


def _fetched_together(rows: Rows, evaluated: int) -> Rows:
    """An evaluation reads the same first rows each time, one after another, so they are fetched at once and kept."""
    count = min(len(rows), evaluated)

    @lru_cache(8)
    def some(first: int) -> list[Any]:
        with blaming("data.train"):
            return list(in_threads(rows.__getitem__, range(first, min(first + _EVALUATED_AT_ONCE, count)), at_once=32))

    def row(index: int) -> Any:
        return some(index - index % _EVALUATED_AT_ONCE)[index % _EVALUATED_AT_ONCE] if index < count else rows[index]

    return RowsBy(len(rows), row)


def _summary(splits: Mapping[str, Sequence[AnyPart]], corpora: Sequence[Opened]) -> Iterator[str]:
    yield ", ".join(f"{sum(part.tokens for part in some):,} {name} tokens" for name, some in splits.items() if some)
    for part in splits["train"]:
        if isinstance(part, Part) and part.left_out:
            yield f"{part.corpus.name}: {part.left_out:,} of its documents are held out, and are not trained on"
    for corpus in corpora:
        listing = files_of(corpus.dataset.prefix).bad_rows
        if isinstance(corpus.dataset, ShardedCorpus):
            listing = corpus.dataset.prefix / "*.bad-rows.jsonl"
            if corpus.dataset.appended:
                added = counted(corpus.dataset.appended, "shard")
                yield f"{corpus.name} has grown by {added}; to read those too, pass --allow-change data.train"
        if (described := corpus.dataset.description) and described.bad_rows:
            yield f"bad rows left out of {corpus.name}: {described.bad_rows:,}, listed in {listing}"
