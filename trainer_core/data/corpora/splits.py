"""Splits and blends a recipe's corpora into pretraining rows."""

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from indexed_data.blends import BlendedDataset, member_samples
from indexed_data.digests import digest_of
from indexed_data.prefix import files_of
from indexed_data.samples import SampleDataset
from indexed_data.tokenizer import Tokenizer
from trainer_core.data.blend_counts import BlendCounts, unique_keys
from trainer_core.data.corpora.continued import ContinuedBlend
from trainer_core.data.corpora.held_out import Part, divide
from trainer_core.data.corpora.opening import Opened, check_start_tokens, check_tokenizers, open_corpora
from trainer_core.errors import blaming
from trainer_core.plugins.datasets import Datasets, DataSource, Earlier, Rows, RowsBy, Sampler, Segment
from trainer_core.recipe.data import Data
from trainer_core.recipe.schema import Recipe

_Samples = SampleDataset | BlendedDataset | ContinuedBlend


def open_datasets(recipe: Recipe, tokenizer: Tokenizer | None, vocabulary: int, earlier: Earlier) -> Datasets:
    data = recipe.data
    train = open_corpora(data, "data.train", tokenizer, vocabulary)
    valid = open_corpora(data, "data.valid", tokenizer, vocabulary) if earlier.validates else []
    if data.check_tokenizer:
        check_tokenizers([*train, *valid], tokenizer)
    if data.check_tokenizer and not earlier.is_migrated:
        check_start_tokens([*train, *valid], data, tokenizer)
    division = divide(recipe, train, valid, earlier)
    splits, parts = division.splits, division.splits["train"]
    tokens = [part.tokens for part in parts]

    def rows_in(epochs: float) -> int:
        return int((Fraction(str(epochs)) * sum(tokens) - 1) // data.seq_len)

    def held_out(split: str, some: Sequence[Part]) -> Rows | None:
        return _one_pass(recipe, some, division.record[split]) if some else None

    blended_valid = splits["valid"] if len(splits["valid"]) > 1 else []
    return Datasets(
        train=_CorpusSampler(data, parts),
        rows_in=rows_in,
        fingerprint=digest_of(
            [(part.dataset.fingerprint, part.documents.stop, part.share) for part in parts], data.seq_len
        ),
        valid=held_out("valid", splits["valid"]),
        valid_parts={part.corpus.name: _one_pass(recipe, [part], division.record["valid"]) for part in blended_valid},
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


def _shaped(data: Data, samples: _Samples) -> Rows:
    def with_positions(index: int) -> dict[str, np.ndarray]:
        """Positions start at 0 in each document, even in a first document that began in an earlier row."""
        pieces = samples.pieces(index)
        positions = np.concatenate([np.arange(len(piece)) for piece in pieces])
        return {"input_ids": np.concatenate(pieces, dtype=np.int64), "position_ids": positions}

    return RowsBy(len(samples), with_positions) if data.separate_documents else samples


class _CorpusSampler(Sampler):
    def __init__(self, data: Data, parts: Sequence[Part]) -> None:
        self._data, self._parts = data, parts
        members = [
            {"keys": [key], "documents": part.documents.stop, "share": part.share}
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
        return RowsBy(count, lambda row: {"corpus": names[counts.locate(row)[0]], "documents": samples.documents(row)})

    def summary(self, count: int, seed: int, earlier: Sequence[Segment]) -> Iterator[str]:
        corpora = self._continued(count, seed, earlier).corpora if earlier else []
        for part, corpus in zip(self._parts, corpora, strict=False):
            if corpus.readings[-1].mapped_for is None and len({one.seq_len for one in corpus.readings[-2:]}) > 1:
                with blaming(part.corpus.key):
                    held = f"they hold {corpus.least_seen.untouched_tokens:,} tokens"
                yield f"{part.corpus.name}: seq_len has changed, so the documents not yet seen come first; {held}"

    def _samples(self, count: int, seed: int, earlier: Sequence[Segment]) -> _Samples:
        data, parts = self._data, self._parts
        if any(segment.description for segment in earlier):
            return self._continued(count, seed, earlier)
        if len(parts) == 1:
            return parts[0].samples(count, data.seq_len, seed)
        members = [
            part.samples(member_samples(count, part.share, data.split_rounding), data.seq_len, seed) for part in parts
        ]
        return BlendedDataset(members, [part.share for part in parts], count)

    def _continued(self, count: int, seed: int, earlier: Sequence[Segment]) -> ContinuedBlend:
        counts = BlendCounts(self.description, count, seed, earlier)
        return ContinuedBlend([part.dataset for part in self._parts], counts)


def _one_pass(recipe: Recipe, parts: Sequence[Part], record: Mapping[str, Any]) -> Rows:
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


def _summary(splits: Mapping[str, Sequence[Part]], corpora: Sequence[Opened]) -> Iterator[str]:
    yield ", ".join(f"{sum(part.tokens for part in some):,} {name} tokens" for name, some in splits.items() if some)
    for part in splits["train"]:
        if part.left_out:
            yield f"{part.corpus.name}: {part.left_out:,} of its documents are held out, and are not trained on"
    for corpus in corpora:
        if (described := corpus.dataset.description) and described.bad_rows:
            listing = files_of(corpus.dataset.prefix).bad_rows
            yield f"bad rows left out of {corpus.name}: {described.bad_rows:,}, listed in {listing}"
