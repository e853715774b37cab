"""Joining datasets end to end."""

import hashlib
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from indexed_data.dataset import IndexedDataset
from indexed_data.description import Description, LineSpan, check_same_tokenizer
from indexed_data.errors import DataError
from indexed_data.idx_format import RECOPY, write_index
from indexed_data.indexing.finishing import finish_dataset
from indexed_data.indexing.progress import byte_bar
from indexed_data.indexing.staging import staged
from indexed_data.memory_maps import map_array
from indexed_data.origins import ORIGIN, lines_before
from indexed_data.prefix import files_of

_PIECE_TOKENS = 1 << 22


def merge_datasets(prefixes: Sequence[Path], prefix: Path) -> IndexedDataset:
    """Join datasets in the order given or, if they are the shards of one job, in that job's order."""
    with staged(prefix) as staging:
        datasets = _in_order([IndexedDataset(source) for source in prefixes])
        check_same_tokenizer([(dataset.prefix, dataset.description) for dataset in datasets if dataset.description])
        if not any(map(len, datasets)):
            raise DataError(f"There are no documents in {prefixes[0]} or the others. Check what was indexed.")
        dtype = np.result_type(*(dataset.tokens.dtype for dataset in datasets))
        dtype = dtype if dtype.kind in "iu" else np.dtype("<i8")
        staging.journal.unlink(missing_ok=True)
        new = files_of(staging.new)
        new.bad_rows.unlink(missing_ok=True)
        new.origins.unlink(missing_ok=True)
        checksum = _join_tokens(datasets, new.bin, dtype)
        with new.idx.open("wb") as file:
            boundaries = [dataset.boundaries for dataset in datasets]
            write_index(file, [dataset.lengths for dataset in datasets], dtype, boundaries)
        for dataset in datasets:
            if (listed := files_of(dataset.prefix).bad_rows).exists():
                with listed.open("rb") as source, new.bad_rows.open("ab") as target:
                    shutil.copyfileobj(source, target)
        described = [dataset.description for dataset in datasets if dataset.description]
        if len(described) == len(datasets):
            _join_origins(datasets, described, new.origins)
            finish_dataset(staging.new, replace(_summed(described), bin_sha256=checksum))
        staging.publish()
    return IndexedDataset(prefix)


def _in_order(datasets: list[IndexedDataset]) -> list[IndexedDataset]:
    shards = {d: d.description.shard for d in datasets if d.description and d.description.shard}
    if not shards:
        return datasets
    first, model = next(iter(shards.items()))
    by_index: dict[int, IndexedDataset] = {}
    for dataset in datasets:
        shard = shards.get(dataset)
        if shard is None or (shard.job, shard.count) != (model.job, model.count):
            raise DataError(
                f"{first.prefix} is a shard of a job that {dataset.prefix} is not part of. Merge one job's shards "
                "at a time; each must be indexed from the same files with the same settings and the same N."
            )
        if by_index.setdefault(shard.index, dataset) is not dataset:
            raise DataError(
                f"{by_index[shard.index].prefix} and {dataset.prefix} are both shard {shard.index}/{shard.count}. "
                "Leave one out."
            )
    if missing := [f"{index}/{model.count}" for index in range(model.count) if index not in by_index]:
        listed = ", ".join(missing[:20]) + (", ..." if len(missing) > 20 else "")
        raise DataError(f"These shards are missing: {listed}. Index them with --shard, and name them all.")
    return [by_index[index] for index in range(model.count)]


def _join_origins(datasets: Sequence[IndexedDataset], described: Sequence[Description], path: Path) -> None:
    """Writes the joined `.origins`, if every dataset has one whose lines can be counted from their files' starts."""
    is_one_job = described[0].shard is not None
    for dataset, own in zip(datasets, described, strict=True):
        is_known = is_one_job or own.line_span.continues is None
        if not (own.origins_sha256 and is_known and files_of(dataset.prefix).origins.exists()):
            return
    sources = 0
    earlier_lines = lines_before(one.line_span for one in described)
    with path.open("wb") as file:
        for dataset, own, before in zip(datasets, described, earlier_lines, strict=True):
            origins = map_array(files_of(dataset.prefix).origins, ORIGIN)
            for first in range(0, len(origins), _PIECE_TOKENS):
                piece = origins[first : first + _PIECE_TOKENS].copy()
                piece["line"][piece["source"] == own.line_span.continues] += before
                piece["source"] += sources
                file.write(piece.tobytes())
            sources += 0 if is_one_job else len(own.sources)


def _join_tokens(datasets: Sequence[IndexedDataset], path: Path, dtype: np.dtype) -> str:
    """Copy the tokens, checking each source on the way, and return the checksum of the result."""
    joined = hashlib.sha256()
    with path.open("wb") as target, byte_bar("Merging", sum(dataset.tokens.nbytes for dataset in datasets)) as bar:
        for dataset in datasets:
            own = hashlib.sha256()
            for first in range(0, len(dataset.tokens), _PIECE_TOKENS):
                piece = dataset.tokens[first : first + _PIECE_TOKENS]
                own.update(piece.data)
                widened = piece.astype(dtype, copy=False)
                joined.update(widened.data)
                target.write(widened.data)
                bar.update(piece.nbytes)
            if dataset.description and dataset.description.bin_sha256 != own.hexdigest():
                raise DataError(f"{files_of(dataset.prefix).bin} is damaged: its checksum has changed. {RECOPY}")
    return joined.hexdigest()


def _summed(described: Sequence[Description]) -> Description:
    first = described[0]
    return replace(
        first,
        documents=sum(each.documents for each in described),
        tokens=sum(each.tokens for each in described),
        empty_documents=sum(each.empty_documents for each in described),
        bad_rows=sum(each.bad_rows for each in described),
        shard=None,
        line_span=LineSpan(),
        # Each shard lists all the sources of its job.
        sources=first.sources if first.shard else tuple(source for each in described for source in each.sources),
    )
