"""Tokenising raw files into a dataset."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

from indexed_data.description import Description, InputFile, Shard, read_description
from indexed_data.digests import digest_of
from indexed_data.errors import DataError
from indexed_data.idx_format import token_type
from indexed_data.indexing.batches import encode_in_order, read_batches
from indexed_data.indexing.draft import Draft
from indexed_data.indexing.encoder import Encoder
from indexed_data.indexing.finishing import finish_dataset
from indexed_data.indexing.parts import Part, line_span_of, share_of, whole_file
from indexed_data.indexing.progress import byte_bar
from indexed_data.indexing.staging import staged
from indexed_data.indexing.workers import usable_cores
from indexed_data.prefix import files_of
from indexed_data.read_options import ReadOptions, setting
from indexed_data.readers.formats import check_name
from indexed_data.sources import name_of
from indexed_data.streams import tell, with_urls
from indexed_data.tokenizer import Tokenizer, wants_bos

# Raise it whenever the same files and settings would give other tokens.
TOKENS_VERSION = 3
# With --skip-bad, a mistyped field would otherwise be found out only at the end of the corpus.
MOST_BAD_ROWS_AT_START = 10_000


def index_files(
    files: Sequence[Path],
    prefix: Path,
    tokenizer: Tokenizer,
    options: ReadOptions,
    *,
    bos: bool | None = None,
    eos: bool = True,
    skip_bad: bool = False,
    shard: tuple[int, int] | None = None,
    workers: int | None = None,
    resumable: bool = True,
) -> Description:
    """Write the documents of `files` as a dataset at `prefix`. After a failure, what was there is unchanged.

    If `bos` is None, documents get a start token if the tokenizer adds one by default.
    """
    encoder = make_encoder(tokenizer, options.fields, bos, eos)
    if not options.format:
        for path in files:
            check_name(path)
    whole = [replace(whole_file(path), source=source) for source, path in enumerate(files)]
    parts = share_of(whole, *shard) if shard else whole
    settings = digest_of(TOKENS_VERSION, tokenizer.cache_key, encoder.bos_id, encoder.eos_id, asdict(options))
    # Nodes may mount the corpus in different places, or hold their own copies.
    job = digest_of(TOKENS_VERSION, tokenizer.fingerprint, asdict(options), [(f.path.name, f.size) for f in whole])
    share = Shard(*shard, job) if shard else None

    with staged(prefix) as staging:
        _keep_other_shards(prefix, share)
        dtype = token_type(tokenizer.vocab_size)
        with closing(Draft(staging, parts, digest_of(settings, shard), dtype, skip_bad, resumable)) as draft:
            if draft.published and (published := read_description(files_of(prefix).description)):
                return published
            if draft.dropped_earlier_work:
                tell("Starting over: the unfinished job at this prefix had other files or settings.")
            elif draft.mark.inputs:
                tell(f"Continuing after {draft.mark.documents:,} documents.")
            try:
                first_bad = _fill(draft, parts, options, encoder, skip_bad, workers or usable_cores())
            except DataError as error:
                if staging.journal.exists():
                    raise DataError(f"{error} The work so far is kept in {staging.folder} for the next try.") from error
                raise
            if not draft.mark.documents and not shard:
                staging.journal.unlink(missing_ok=True)
                raise _no_text(files, first_bad)
            draft.finish()
        mark = draft.mark
        description = Description(
            dataset_fingerprint="",
            tokenizer_name=tokenizer.name,
            tokenizer_fingerprint=tokenizer.fingerprint,
            vocab_size=tokenizer.vocab_size,
            bos_id=encoder.bos_id,
            eos_id=encoder.eos_id,
            documents=mark.documents,
            tokens=mark.tokens,
            empty_documents=mark.empty_documents,
            bad_rows=mark.bad_rows,
            bin_sha256=mark.bin_sha256,
            idx_sha256="",
            shard=share,
            sources=tuple(
                InputFile(with_urls(name_of(file.path)), file.size if file.stamp else None) for file in whole
            ),
            line_span=line_span_of(parts, options),
        )
        description = finish_dataset(staging.new, description)
        staging.publish()
    return description


def make_encoder(tokenizer: Tokenizer, fields: tuple[str, ...], bos: bool | None, eos: bool) -> Encoder:
    if bos is None:
        bos = wants_bos(tokenizer, follows_eos=eos)
    if bos and tokenizer.bos_id is None:
        raise DataError(f"The tokenizer {tokenizer.name} has no start token. Leave out {setting('bos')}.")
    if eos and tokenizer.eos_id is None:
        raise DataError(
            f"The tokenizer {tokenizer.name} has no end token to close documents with. "
            "Set its eos_token, or run `trainer index` with --no-eos."
        )
    return Encoder(tokenizer, fields, tokenizer.bos_id if bos else None, tokenizer.eos_id if eos else None)


def _fill(
    draft: Draft, parts: Sequence[Part], options: ReadOptions, encoder: Encoder, skip_bad: bool, workers: int
) -> str | None:
    """Add all that is left of `parts`, and return the first bad row that was skipped."""
    mark = draft.mark
    sizes = [part.stop - part.start for part in parts]
    total = sum(sizes) if all(part.stamp for part in parts) else None
    first_bad = None
    with byte_bar("Indexing", total, sum(sizes[: mark.part])) as bar:
        batches = read_batches(parts, (mark.part, mark.records), options, skip_bad, bar.update)
        with closing(encode_in_order(batches, encoder, workers)) as results:
            for batch, encoded in results:
                for position, cause in encoded.faults:
                    reader, number = batch.origins[position]
                    place = reader.place(number)
                    if not skip_bad:
                        raise place.error(f"{cause} To leave such rows out, set {setting('skip_bad')}.")
                    first_bad = first_bad or str(place.error(cause))
                    draft.add_bad_row(place, cause)
                if batch.failure:
                    raise batch.failure
                draft.add(encoded, batch.origins_of(encoded.kept))
                if not mark.documents and mark.bad_rows >= MOST_BAD_ROWS_AT_START:
                    raise DataError(f"The first {MOST_BAD_ROWS_AT_START:,} rows are all bad. {first_bad}")
                if not batch.last:
                    draft.reached(*batch.end)
                bar.set_postfix_str(f"{bar.format_sizeof(mark.tokens)} tokens", refresh=False)
    return first_bad


def _keep_other_shards(prefix: Path, share: Shard | None) -> None:
    if share is None:
        return
    try:
        there = read_description(files_of(prefix).description)
    except DataError:
        return  # it is about to be replaced
    other = there.shard if there else None
    if other and (other.job, other.count) == (share.job, share.count) and other.index != share.index:
        raise DataError(
            f"{prefix} already holds shard {other.index}/{other.count} of this job. "
            f"Give each shard its own --output, such as {prefix}-{share.index}."
        )


def _no_text(files: Sequence[Path], first_bad: str | None) -> DataError:
    others = f" or the {len(files) - 1:,} other files" if len(files) > 1 else ""
    hint = first_bad or "Check the path, and that the field is the one with the text."
    return DataError(f"There is no text in {name_of(files[0])}{others}. {hint}")
