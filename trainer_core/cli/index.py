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
from trainer_core.stores.addresses import address_of, is_address, key_of

SUMMARY = "Tokenise JSON, text, CSV, Parquet or Arrow files into a .bin/.idx dataset"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(writes_to_urls=True)
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="files (compressed or not), folders, globs, or - for standard input")
    add("--output", required=True, metavar="PREFIX", help="write PREFIX.bin and PREFIX.idx")
    add("--tokenizer", required=True, metavar="NAME", help="a folder, a hub name, or `bytes`")
    add(
        "--field",
        action="append",
        help="the field or column with the text (default: text). Dots lead into objects. "
        "Repeat it to join several into one document, with a blank line between them",
    )
    add("--text-unit", choices=TEXT_UNITS, default="file", help="what one document of plain text is (default: file)")
    add(
        "--bos",
        action=argparse.BooleanOptionalAction,
        help="put the start token before each document (default: as the tokenizer does)",
    )
    add("--no-eos", action="store_true", help="do not put its end token after each document")
    add("--skip-bad", action="store_true", help="leave bad rows out, and list them in PREFIX.bad-rows.jsonl")
    add("--workers", type=_positive, metavar="N", help="tokenizer processes (default: one for each core)")
    add("--shard", type=_shard, metavar="I/N", help="index only share I of N, counted from 0, for `trainer merge`")
    add = parser.add_argument_group("where a file's name and first bytes do not tell").add_argument
    add("--format", choices=FORMATS, help="read every file as this")
    add("--encoding", metavar="NAME", help="of files with no byte-order mark, such as cp1252 (default: utf-8)")
    add("--separator", metavar="CHAR", help="between the cells of a table; `tab` for a tab")
    add("--header-line", type=_positive, metavar="N", help="the line that holds a table's column names")
    add("--no-quotes", action="store_true", help="quotes in a table are ordinary characters")


def run(args: argparse.Namespace) -> int:
    from trainer_core.stores.bucket import bucket
    from trainer_core.stores.copies import working_path

    started = time.monotonic()
    prefix = output_prefix(args.output)
    if key := is_address(args.output) and key_of(prefix):
        bucket().list(key)  # a store that cannot be used is found before the work
        prefix = working_path(key)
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
    if key:
        files_made = [path for path in files_of(prefix) if path.exists()]
        for path in files_of(Path(key)):  # the index goes first and comes last, so that no mixture looks whole
            if path.suffix != ".bin":
                bucket().delete(str(path))
        for path in sorted(files_made, key=lambda path: path.suffix == ".idx"):
            bucket().upload(path, key_of(address_of(path)))
    share = "shard {}/{} of ".format(*args.shard) if args.shard else ""
    empty = f", {written.empty_documents:,} empty skipped" if written.empty_documents else ""
    say(
        f"Wrote {prefix}.bin and .idx: {counted(written.tokens, 'token')} in {counted(written.documents, 'document')} "
        f"from {share}{counted(len(files), 'file')}{empty} ({time.monotonic() - started:.1f} s)"
    )
    if written.bad_rows:
        say(f"Left out {counted(written.bad_rows, 'bad row')}, listed in {files_of(prefix).bad_rows}")
    return 0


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
