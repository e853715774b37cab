"""Tokenises units of work. Their batches go to the worker processes in one stream, so no core waits between units."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from indexed_data.description import InputFile, LineSpan
from indexed_data.errors import DataError
from indexed_data.indexing.batches import Batch, encode_in_order, read_batches
from indexed_data.indexing.draft import bad_row_line
from indexed_data.indexing.encoder import Encoded
from indexed_data.indexing.indexer import MOST_BAD_ROWS_AT_START
from indexed_data.indexing.parts import line_span_of, whole_file
from indexed_data.read_options import setting
from indexed_data.streams import show_as, with_urls
from trainer_core.index.duplicates import SignatureWriter
from trainer_core.index.job import IndexJob, UnitResult, local_copies
from trainer_core.index.planning import Unit, digest_between
from trainer_core.index.writer import ShardWriter
from trainer_core.prefetch import in_background
from trainer_core.stores import store_path

SAMPLES = 5
OVERFLOW = 1.25
"""A unit's size is an estimate. With this margin it seldom writes a second shard that is nearly empty."""


def shard_prefix(unit: Unit) -> str:
    return f"shard-{unit.number:05d}"


def tokenise(job: IndexJob, units: Sequence[Unit], workers: int = 0, advance: Callable[[int], object] = int) -> None:
    """Writes the units' shards and records each unit when it is complete. With no `workers`, this process encodes."""
    read: dict[int, UnitResult] = {}
    batches = (batch for unit in units for batch in _batches_of(job, unit, advance, read))
    by_number = {unit.number: unit for unit in units}
    with closing(encode_in_order(batches, job.encoder, workers)) as results:
        for number, own in groupby(results, lambda pair: pair[0].unit):
            _write(job, by_number[number], own, read[number])


def _batches_of(
    job: IndexJob, unit: Unit, advance: Callable[[int], object], read: dict[int, UnitResult]
) -> Iterator[Batch]:
    """It also begins the unit's result in `read`, with what is known of its files."""
    first = unit.inputs[0]
    result = read[unit.number] = UnitResult(line_span=LineSpan(continues=0 if first.start else None))
    with ExitStack() as copy:

        def parts() -> Iterator[Any]:
            for source, one in enumerate(unit.inputs):
                copy.close()  # a worker holds one downloaded file at a time
                path = (
                    one.file.path if one.file.is_local else copy.enter_context(local_copies([one.file])) / one.file.name
                )
                show_as(str(path), one.name)
                if (part := whole_file(path)).size != one.size or not path.is_file():
                    raise DataError(f"{one.name} has changed since the job began, or this machine cannot see it.")
                digest = in_background(partial(digest_between, store_path(path), one.start, one.stop))
                yield (part := replace(part, start=one.start, stop=one.stop, source=source))
                result.input_digests.append(digest.result())
                if one.stop < one.size:
                    result.line_span = replace(line_span_of([part], job.options), continues=0 if first.start else None)

        for batch in read_batches(parts(), (0, 0), job.options, job.skip_bad, advance, job.encoder.needs_all_fields):
            batch.unit = unit.number
            yield batch


def _write(job: IndexJob, unit: Unit, results: Iterator[tuple[Batch, Encoded]], read: UnitResult) -> None:
    counts, sampled, samples, kept = Counter[str](), Counter[tuple[str, str]](), [], 0
    sources = tuple(InputFile(one.name, one.size) for one in unit.inputs)
    continues = LineSpan(continues=0 if unit.inputs[0].start else None)
    described = replace(job.earlier.description(), sources=sources, empty_documents=0, bad_rows=0, line_span=continues)
    # Shards that may hold duplicates stay among the unfinished files.
    with job.writing(job.work if job.dedup else job.output) as folder, ExitStack() as stack:
        writer = stack.enter_context(ShardWriter(folder / shard_prefix(unit), described, OVERFLOW * job.shard_tokens))
        signatures = stack.enter_context(SignatureWriter(folder, unit))
        for batch, encoded in results:
            _note_faults(job, batch, encoded, folder / f"{shard_prefix(unit)}.bad-rows.jsonl", counts, kept)
            writer.add(encoded.tokens, encoded.lengths, batch.origins_of(encoded.kept))
            signatures.add(encoded.signatures)
            kept += len(encoded.lengths)
            counts.update(read=len(batch.contents), empty=encoded.empty)
            for position, stage, reason, text in encoded.removed:
                counts[stage] += 1
                sampled[stage, reason] += 1
                if sampled[stage, reason] <= SAMPLES:
                    source, line = batch.origins_of([position])[0].tolist()
                    samples.append({"stage": stage, "reason": reason, "source": source, "line": line, "text": text})
            if batch.last:
                break  # or the unit would wait for the next one's first batch, which may fail
        writer.finish()
        signatures.finish()
    result = read.model_copy(update={"shards": writer.shards, "counts": counts, "samples": samples})
    job.record(f"tokenised-{unit.number:05d}", job.key_of(unit), result.model_dump())


def _note_faults(job: IndexJob, batch: Batch, encoded: Encoded, listing: Path, counts: Counter[str], kept: int) -> None:
    for position, cause in encoded.faults:
        reader, number = batch.origins[position]
        place = reader.place(number)
        if not job.skip_bad:
            raise DataError(with_urls(f"{place}: {cause} To leave such rows out, set {setting('skip_bad')}."))
        counts["bad"] += 1
        if counts["bad"] >= MOST_BAD_ROWS_AT_START and not kept and not len(encoded.lengths) and not encoded.removed:
            raise DataError(with_urls(f"{counts['bad']:,} rows are bad, and none so far is good. {place}: {cause}"))
        with listing.open("ab") as file:
            file.write(bad_row_line(place, cause))
    if encoded.failure:
        position, message = encoded.failure
        reader, number = batch.origins[position]
        raise DataError(with_urls(f"{reader.place(number)}: {message}"))
    if batch.failure:
        raise DataError(with_urls(str(batch.failure)))
