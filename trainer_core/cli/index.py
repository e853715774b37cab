"""`trainer index`: tokenise raw files into a `.bin`/`.idx` dataset."""

import argparse
import re
import time
from pathlib import Path

from indexed_data.errors import DataError
from indexed_data.prefix import as_prefix, files_of
from indexed_data.read_options import FORMATS, TEXT_UNITS, ReadOptions
from indexed_data.sources import find_files
from indexed_data.streams import say, tell
from trainer_core.files import counted
from trainer_core.recipe.hub_datasets import refuse_hub_name
from trainer_core.stores import store_path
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
        help="the files (compressed or not), folders or globs to read, or - for standard input",
    )
    add("--output", required=True, metavar="PREFIX", help="write the dataset to PREFIX.bin and PREFIX.idx")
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
        help="skip rows that cannot be read, and list them in PREFIX.bad-rows.jsonl (default: stop with an error)",
    )
    add("--workers", type=_positive, metavar="N", help="the number of tokenizer processes (default: one for each core)")
    add(
        "--shard",
        type=_shard,
        metavar="I/N",
        help="index only shard I of N, counting from 0; join the shards afterwards with `trainer merge` (default: "
        "index everything)",
    )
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
    started = time.monotonic()
    output = store_path(output_prefix(args.output))
    prefix = output.path
    if isinstance(output, BucketPath):
        output.names()  # fail before indexing if the bucket cannot be used
        prefix = new_folder() / output.name
    fields = tuple(args.field or ["text"])
    options = ReadOptions(
        fields, args.text_unit, args.format, args.encoding, args.separator, args.header_line, not args.no_quotes
    )
    for pattern in args.inputs:
        refuse_hub_name(pattern, reads_hub=False)
    files = find_files(args.inputs, exclude=files_of(prefix))

    from indexed_data.indexing.indexer import index_files
    from indexed_data.tokenizer import load_tokenizer

    written = index_files(
        files,
        prefix,
        load_tokenizer(args.tokenizer),
        options,
        bos=args.bos,
        eos=not args.no_eos,
        skip_bad=args.skip_bad,
        shard=args.shard,
        workers=args.workers,
        say=tell,
    )
    if isinstance(output, BucketPath):
        _upload(prefix, output)
    share = "shard {}/{} of ".format(*args.shard) if args.shard else ""
    empty = f", {written.empty_documents:,} empty skipped" if written.empty_documents else ""
    say(
        f"Wrote {output}.bin and .idx: {counted(written.tokens, 'token')} in {counted(written.documents, 'document')} "
        f"from {share}{counted(len(files), 'file')}{empty} ({time.monotonic() - started:.1f} s)"
    )
    if written.bad_rows:
        say(f"Left out {counted(written.bad_rows, 'bad row')}, listed in {files_of(output.path).bad_rows}")
    return 0


def _upload(prefix: Path, output: BucketPath) -> None:
    # Delete the index first and upload it last, so that a mix of old and new files never looks complete.
    files = sorted(files_of(prefix), key=lambda path: path.suffix == ".idx")
    for path in reversed(files):
        if path.suffix != ".bin":
            (output.parent / path.name).delete_file()
    for path in filter(Path.exists, files):
        (output.parent / path.name).abort_uploads(after="")
        (output.parent / path.name).put(path)


def output_prefix(output: str) -> Path:
    if output.endswith("/") or Path(output).name in ("", ".."):
        raise DataError(f"--output {output} is a folder. Add a name for the files: {Path(output, 'corpus')}.")
    return as_prefix(output)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 0 to N-1: four shards are 0/4 to 3/4")
    return int(match[1]), int(match[2])
