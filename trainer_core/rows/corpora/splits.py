"""A recipe's corpora, split and blended into pretraining rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from indexed_data.blends import BlendedDataset, member_samples
from indexed_data.digests import digest_of
from indexed_data.prefix import files_of
from indexed_data.samples import SampleDataset
from indexed_data.splits import SPLIT_NAMES, parse_split, split_ranges
from indexed_data.tokenizer import Tokenizer
from trainer_core.errors import Problem, UserError, blaming
from trainer_core.plugins.task import Datasets, Rows, RowsBy, Stretch
from trainer_core.recipe.data import Data
from trainer_core.recipe.schema import Recipe
from trainer_core.rows.corpora.continued import ContinuedBlend
from trainer_core.rows.corpora.opening import (
    Opened,
    check_start_tokens,
    check_tokenizers,
    documents_in_use,
    open_corpora,
)
from trainer_core.rows.dealing import corpus_of, told_apart


@dataclass(frozen=True)
class _Part:
    """The documents of one corpus that belong to one split."""

    corpus: Opened
    split: str
    documents: range

    @property
    def tokens(self) -> int:
        return self.corpus.dataset.tokens_in(self.documents)

    def samples(self, count: int, seq_len: int, seed: int) -> SampleDataset:
        with blaming(self.corpus.key):
            name = f"the {self.split} split"
            return SampleDataset(self.corpus.dataset, self.documents, count, seq_len, seed, name=name)


def open_datasets(recipe: Recipe, tokenizer: Tokenizer | None, vocabulary: int) -> Datasets:
    data = recipe.data
    train, valid = (open_corpora(data, key, tokenizer, vocabulary) for key in ("data.train", "data.valid"))
    if data.check_tokenizer:
        check_tokenizers([*train, *valid], tokenizer)
        check_start_tokens([*train, *valid], data, tokenizer)
    splits = _splits(data, train, valid)
    tokens = sum(part.tokens for part in splits["train"])

    def rows_in(epochs: float) -> int:
        return int((Fraction(str(epochs)) * tokens - 1) // data.seq_len)

    def summary(stretches: Sequence[Stretch] = ()) -> list[str]:
        sizes = (f"{sum(part.tokens for part in parts):,} {name} tokens" for name, parts in splits.items() if parts)
        use = _changed_use(splits["train"], stretches) if stretches else _planned_use(recipe, splits["train"])
        return [", ".join(sizes), *use, *_bad_row_notes([*train, *valid])]

    blended_valid = splits["valid"] if len(splits["valid"]) > 1 else []
    return Datasets(
        train=partial(_training_rows, data, splits["train"]),
        rows_in=rows_in,
        fingerprint=digest_of(
            [(part.corpus.dataset.fingerprint, part.documents.stop, part.corpus.share) for part in splits["train"]],
            data.seq_len,
        ),
        valid=_one_pass(recipe, splits["valid"]),
        valid_parts={
            part.corpus.name: _shaped(data, part.samples(0, data.seq_len, recipe.seed)) for part in blended_valid
        },
        test=_one_pass(recipe, splits["test"]),
        summary=summary(),
        makeup=_makeup(data, splits["train"]),
        summary_of=summary,
        corpus_of=corpus_of([part.corpus.name for part in splits["train"]]),
        documents_of=_documents_of(data, splits["train"]),
        typical_rows=lambda: [
            {"input_ids": np.zeros(data.seq_len + 1, np.int64), "position_ids": np.arange(data.seq_len + 1)}
        ],
    )


def _splits(data: Data, train: Sequence[Opened], valid: Sequence[Opened]) -> dict[str, list[_Part]]:
    splits: dict[str, list[_Part]] = {name: [] for name in SPLIT_NAMES}
    shares = parse_split(data.split)
    for corpus in train:
        ranges = split_ranges(data.split, documents_in_use(corpus.dataset, data), data.split_rounding)
        for name, share, documents in zip(SPLIT_NAMES, shares, ranges, strict=True):
            if share:
                splits[name].append(_Part(corpus, name, documents))
                _check_size(splits[name][-1], data, "data.split" if shares[0] < 1 else corpus.key)
    for corpus in valid:
        splits["valid"].append(_Part(corpus, "valid", range(documents_in_use(corpus.dataset, data))))
        _check_size(splits["valid"][-1], data, corpus.key)
    return splits


def _check_size(part: _Part, data: Data, key: str) -> None:
    if part.tokens > data.seq_len:
        return
    whose = f" of {part.corpus.name}" if part.corpus.share < 1 else ""
    message = f"the {part.split} split{whose} has {part.tokens:,} tokens in {len(part.documents):,} documents"
    fix = "give it a larger share, add data or lower data.seq_len"
    if len(part.corpus.dataset) == 1:
        fix += ". A text file is one document, unless data.text_unit is line or paragraph"
    raise UserError(Problem(f"{message}, and one sample needs {data.seq_len + 1:,}; {fix}", key))


def _shaped(data: Data, samples: SampleDataset | BlendedDataset | ContinuedBlend) -> Rows:
    def with_positions(index: int) -> dict[str, np.ndarray]:
        """They count from 0 in each document, and in the row's first even if it began earlier."""
        pieces = samples.pieces(index)
        positions = np.concatenate([np.arange(len(piece)) for piece in pieces])
        return {"input_ids": np.concatenate(pieces, dtype=np.int64), "position_ids": positions}

    return RowsBy(len(samples), with_positions) if data.separate_documents else samples


def _makeup(data: Data, parts: Sequence[_Part]) -> dict[str, Any]:
    shares = np.array([part.corpus.share for part in parts])
    members = [
        {"keys": [key], "documents": part.documents.stop, "share": part.corpus.share}
        for part, key in zip(parts, told_apart(part.corpus.dataset.fingerprint for part in parts), strict=True)
    ]
    dealt = (shares / shares.sum()).tolist()  # as BlendedDataset has them, to the last bit
    return {"shares": dealt, "members": members, "seq_len": data.seq_len, "rounding": data.split_rounding}


def _training_rows(data: Data, parts: Sequence[_Part], count: int, seed: int, cursor: Sequence[Stretch] = ()) -> Rows:
    return _shaped(data, _samples(data, parts, count, seed, cursor))


def _samples(
    data: Data, parts: Sequence[_Part], count: int, seed: int, cursor: Sequence[Stretch]
) -> SampleDataset | BlendedDataset | ContinuedBlend:
    if cursor:
        stretches = [*cursor, Stretch(_makeup(data, parts), count, seed, count, had_cursor=True)]
        return ContinuedBlend([part.corpus.dataset for part in parts], stretches)
    if len(parts) == 1:
        return parts[0].samples(count, data.seq_len, seed)
    members = [
        part.samples(member_samples(count, part.corpus.share, data.split_rounding), data.seq_len, seed)
        for part in parts
    ]
    return BlendedDataset(members, [part.corpus.share for part in parts], count)


def _documents_of(data: Data, parts: Sequence[_Part]) -> Callable[[Sequence[Stretch], int], list[int]]:
    opened: dict[int, SampleDataset | BlendedDataset | ContinuedBlend] = {}

    def documents(stretches: Sequence[Stretch], row: int) -> list[int]:
        *earlier, last = stretches
        if len(earlier) not in opened:
            opened[len(earlier)] = _samples(data, parts, last.count, last.seed, earlier if last.had_cursor else ())
        return opened[len(earlier)].documents(row)

    return documents


def _one_pass(recipe: Recipe, parts: Sequence[_Part]) -> Rows | None:
    """Rows to evaluate on. A corpus that runs out gives no more, so that none of its samples counts twice."""
    members = [part.samples(0, recipe.data.seq_len, recipe.seed) for part in parts]
    if len(members) < 2:
        return _shaped(recipe.data, members[0]) if members else None
    size = min(recipe.eval.max_samples, sum(map(len, members)))
    blend = BlendedDataset(members, [part.corpus.share for part in parts], size)
    served = (blend.order[number] for number in range(size))
    unseen = [number for number, (corpus, taken) in enumerate(served) if taken < len(members[corpus])]
    rows = _shaped(recipe.data, blend)
    return RowsBy(len(unseen), lambda index: rows[unseen[index]])


def _planned_use(recipe: Recipe, parts: Sequence[_Part]) -> Iterator[str]:
    train, step_tokens = recipe.train, recipe.train.global_batch * recipe.data.seq_len
    if train.epochs is not None:
        total = train.epochs * sum(part.tokens for part in parts)
    else:
        total = (train.steps or -(-(train.tokens or 0) // step_tokens)) * step_tokens
    return _epoch_table(parts, [total * part.corpus.share for part in parts])


def _changed_use(parts: Sequence[_Part], stretches: Sequence[Stretch]) -> Iterator[str]:
    corpora = ContinuedBlend([part.corpus.dataset for part in parts], stretches).corpora
    yield from _epoch_table(parts, [sum(one.taken * one.seq_len for one in corpus.readings) for corpus in corpora])
    for part, corpus in zip(parts, corpora, strict=True):
        if corpus.readings[-1].mapped_for is None and len({one.seq_len for one in corpus.readings[-2:]}) > 1:
            with blaming(part.corpus.key):
                untouched = corpus.least_seen.untouched_tokens
            yield f"{part.corpus.name}: at this seq_len, untouched documents come first; they hold {untouched:,} tokens"


def _epoch_table(parts: Sequence[_Part], tokens_read: Sequence[float]) -> Iterator[str]:
    if len(parts) < 2:
        return
    width = max(len("corpus"), *(len(part.corpus.name) for part in parts))
    yield f"{'corpus':<{width}}  {'share':>7}  {'train tokens':>17}  {'epochs':>8}"
    for part, read in zip(parts, tokens_read, strict=True):
        name, share, epochs = part.corpus.name, part.corpus.share, read / part.tokens
        shown = f"{epochs:.3g}" if epochs < 100 else f"{epochs:,.0f}"
        yield f"{name:<{width}}  {share:>7.2%}  {part.tokens:>17,}  {shown:>8}"


def _bad_row_notes(corpora: Sequence[Opened]) -> Iterator[str]:
    for corpus in corpora:
        if (described := corpus.dataset.description) and described.bad_rows:
            listing = files_of(corpus.dataset.prefix).bad_rows
            yield f"bad rows left out of {corpus.name}: {described.bad_rows:,}, listed in {listing}"
