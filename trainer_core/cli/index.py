"""`trainer index`: tokenise raw files into a `.bin`/`.idx` dataset."""

import argparse
import re
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

from indexed_data.errors import DataError
from indexed_data.prefix import as_prefix, files_of
from indexed_data.read_options import FORMATS, TEXT_UNITS, ReadOptions
from indexed_data.sources import find_files
from indexed_data.streams import say
from trainer_core.errors import UserError
from trainer_core.files import counted
from trainer_core.recipe.hub_datasets import local_corpus_paths
from trainer_core.recipe.values import expand_path, filled_in
from trainer_core.stores import StorePath, is_url, store_path
from trainer_core.stores.bucket import BucketPath
from trainer_core.stores.scratch import new_folder

SUMMARY = "Tokenise JSON, text, CSV, Parquet or Arrow files into a .bin/.idx dataset"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(writes_to_urls=True)
    add = parser.add_argument
    add(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="the files (compressed or not), folders, globs, URLs or hf:NAME:SPLIT datasets to read, or - for "
        "standard input",
    )
    add(
        "--output",
        required=True,
        metavar="PREFIX|FOLDER/",
        help="write the dataset to PREFIX.bin and PREFIX.idx or, with a slash at the end, as shards in that folder",
    )
    add(
        "--tokenizer",
        required=True,
        metavar="NAME",
        help="the tokenizer: a folder, a name on the Hugging Face hub, or `bytes`",
    )
    add(
        "--field",
        action="append",
        metavar="NAME",
        help="the field or column that holds the text (default: text). Use dots for nested fields, as in "
        "meta.body. Repeat the flag to join several fields into one document, with a blank line between them",
    )
    add(
        "--text-unit",
        choices=TEXT_UNITS,
        default="file",
        help="what counts as one document in a plain text file (default: file)",
    )
    add(
        "--bos",
        action=argparse.BooleanOptionalAction,
        help="whether to put the start (BOS) token before each document (default: as the tokenizer does)",
    )
    add("--no-eos", action="store_true", help="do not put the end (EOS) token after each document")
    add(
        "--skip-bad",
        action="store_true",
        help="skip rows that cannot be read, and list them in a .bad-rows.jsonl file beside the output "
        "(default: stop with an error)",
    )
    add("--workers", type=_positive, metavar="N", help="the number of tokenizer processes (default: one for each core)")
    add(
        "--shard",
        type=_shard,
        metavar="I/N",
        help="do only share I of N of the work, counting from 0, as in a Slurm array. The last job completes a folder, "
        "and `trainer merge` joins prefixes (default: index everything)",
    )
    add = parser.add_argument_group("for a folder of shards").add_argument
    add("--shard-tokens", type=_tokens, metavar="N", help="about how many tokens a shard holds (default: 1B)")
    add("--append", action="store_true", help="add the inputs that the folder does not hold yet, as new shards")
    add(
        "--dedup",
        choices=("exact", "near"),
        help="keep one of each group of identical documents, or with `near` also of those that share most runs of "
        "five words (default: keep all)",
    )
    add(
        "--filter",
        action="append",
        metavar="NAME|file.py:function",
        help="remove the documents that fail gopher_quality, gopher_repetition, fineweb, c4, or your own function; "
        "repeat the flag for several",
    )
    add(
        "--decontaminate",
        action="append",
        metavar="FILE|TASK",
        help="remove the documents that share 12 consecutive words with a row of this data file or lm-eval task; "
        "repeat the flag for several",
    )
    add("--ray", metavar="ADDRESS", help="run on the Ray cluster at this address, or `auto` (default: this machine)")
    add = parser.add_argument_group("input format, for files in which it is not detected correctly").add_argument
    add(
        "--format",
        choices=FORMATS,
        help="read every file in this format (default: detected from each file's name and first bytes)",
    )
    add(
        "--encoding",
        metavar="NAME",
        help="the text encoding of files that have no byte-order mark, such as cp1252 (default: utf-8)",
    )
    add(
        "--separator",
        metavar="CHAR",
        help="the character between the cells of a table; write `tab` for a tab (default: detected)",
    )
    add(
        "--header-line",
        type=_positive,
        metavar="N",
        help="the line that holds a table's column names, counting from 1 (default: detected)",
    )
    add("--no-quotes", action="store_true", help="treat quotes in a table as ordinary characters")


def run(args: argparse.Namespace) -> int:
    started, fields = time.monotonic(), tuple(args.field or ["text"])
    options = ReadOptions(
        fields, args.text_unit, args.format, args.encoding, args.separator, args.header_line, not args.no_quotes
    )
    if args.output.endswith("/"):
        return _index_shards(args, options, started)
    for flag in ("shard_tokens", "append", "dedup", "filter", "decontaminate", "ray"):
        if getattr(args, flag):
            fix = f"end --output with a slash, as in {args.output}/"
            raise UserError(f"--{flag.replace('_', '-')} is for a folder of shards; {fix}")
    output, prefix = output_prefix(args.output)
    files = find_files(local_corpus_paths(args.inputs), exclude=files_of(prefix))

    from indexed_data.indexing.indexer import index_files
    from indexed_data.tokenizer import load_tokenizer

    written = index_files(
        files,
        prefix,
        load_tokenizer(expand_path(args.tokenizer)),
        options,
        bos=args.bos,
        eos=not args.no_eos,
        skip_bad=args.skip_bad,
        shard=args.shard,
        workers=args.workers,
    )
    upload(prefix, output)
    share = "shard {}/{} of ".format(*args.shard) if args.shard else ""
    empty = f", {written.empty_documents:,} empty skipped" if written.empty_documents else ""
    say(
        f"Wrote {output}.bin and .idx: {counted(written.tokens, 'token')} in {counted(written.documents, 'document')} "
        f"from {share}{counted(len(files), 'file')}{empty} ({time.monotonic() - started:.1f} s)"
    )
    if written.bad_rows:
        say(f"Left out {counted(written.bad_rows, 'bad row')}, listed in {files_of(output.path).bad_rows}")
    return 0


def _index_shards(args: argparse.Namespace, options: ReadOptions, started: float) -> int:
    from indexed_data.indexing.indexer import make_encoder
    from indexed_data.indexing.workers import usable_cores
    from indexed_data.tokenizer import load_tokenizer
    from trainer_core.cli.inspect_shards import stage_table
    from trainer_core.index.corpus import REMOVED, Request, index_corpus
    from trainer_core.index.curation import make_curator
    from trainer_core.index.planning import find_inputs

    if args.ray and args.workers:
        raise UserError("--workers is for this machine, and Ray runs one task on each CPU of its cluster; remove it")
    output = store_path(filled_in(args.output))
    inputs = find_inputs(args.inputs, output, options)
    encoder = make_encoder(load_tokenizer(expand_path(args.tokenizer)), options.fields, args.bos, not args.no_eos)
    curation = {flag: getattr(args, flag) for flag in ("filter", "decontaminate", "dedup") if getattr(args, flag)}
    request = Request(
        output=output,
        encoder=replace(encoder, curate=make_curator(args.filter or (), args.decontaminate or (), args.dedup)),
        options=options,
        curation=curation,
        skip_bad=args.skip_bad,
        shard_tokens=args.shard_tokens or 10**9,
        append=args.append,
        workers=args.workers or usable_cores(),
        ray=args.ray,
        share=args.shard,
    )
    if (result := index_corpus(request, inputs)) is None:
        say("Share {}/{} is done. The job that finishes last completes {}/.".format(*args.shard, output))
        return 0
    before, after = result
    shards, counts = after.shards[len(before.shards) :], Counter(after.counts) - Counter(before.counts)
    tokens, documents = (sum(getattr(shard, name) for shard in shards) for name in ("tokens", "documents"))
    say(
        f"{'Added to' if before.shards else 'Wrote'} {output}/: {counted(tokens, 'token')} in "
        f"{counted(documents, 'document')}, in {counted(len(shards), 'shard')} ({time.monotonic() - started:.1f} s)"
    )
    if counts and (curation or counts["read"] > documents):
        say("\n".join(["", *stage_table(counts, curation), ""]))
    if counts["bad"]:
        say(f"The bad rows are listed in {output}/*.bad-rows.jsonl")
    if counts.keys() - {"read", "bad", "empty"}:
        say(f"Samples of what was removed are in {output / REMOVED}")
    return 0


def upload(prefix: Path, output: StorePath) -> None:
    if not isinstance(output, BucketPath):
        return
    # Delete the index first and upload it last, so that a mix of old and new files never looks complete.
    files = sorted(files_of(prefix), key=lambda path: path.suffix == ".idx")
    for path in reversed(files):
        if path.suffix != ".bin":
            (output.parent / path.name).delete_file()
    for path in filter(Path.exists, files):
        (output.parent / path.name).abort_uploads(after="")
        (output.parent / path.name).put(path)


def output_prefix(text: str) -> tuple[StorePath, Path]:
    """Returns where a dataset goes, and the local prefix to write it to, which `upload` then sends to a bucket."""
    if text.endswith("/") or Path(text).name in ("", "..") or (is_url(text) and len(Path(text).parts) < 3):
        raise DataError(f"--output {text} is a folder. Add a name for the files: {text.rstrip('/')}/corpus.")
    from trainer_core.data.shards.manifest import read_manifest

    if read_manifest(output := store_path(as_prefix(text)))[0]:
        raise DataError(
            f"{output} is a folder of shards. To add to it, write {output}/ and --append to `trainer index`."
        )
    return output, output.path if output.is_local else new_folder() / output.name


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _tokens(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?(?:E\d+)?)([KMBT]?)", text.upper().replace("_", ""))):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of tokens; write it as in 500M or 1B")
    return _positive(str(int(float(match[1]) * 1000 ** (" KMBT".index(match[2] or " ")))))


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 0 to N-1: four shards are 0/4 to 3/4")
    return int(match[1]), int(match[2])
