"""`trainer index`: tokenise raw files into a `.bin`/`.idx` dataset."""

import argparse
import os
import time
from pathlib import Path

from indexed_data.errors import DataError
from indexed_data.prefix import as_prefix, files_of
from indexed_data.readers import TEXT_UNITS, ReadOptions
from indexed_data.sources import find_files

SUMMARY = "Tokenise JSONL or plain text into a .bin/.idx dataset"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="JSONL or text files, folders or globs")
    parser.add_argument("--output", required=True, metavar="PREFIX", help="write PREFIX.bin and PREFIX.idx")
    parser.add_argument("--tokenizer", required=True, metavar="NAME", help="a folder, a hub name, or `bytes`")
    parser.add_argument("--field", default="text", help="the field of a JSONL row that holds its text (default: text)")
    parser.add_argument(
        "--text-unit", choices=TEXT_UNITS, default="file", help="what one document of plain text is (default: file)"
    )
    parser.add_argument("--workers", type=_positive, metavar="N", help="tokenizer threads (default: one for each core)")
    parser.add_argument("--bos", action="store_true", help="put the tokenizer's start token before each document")
    parser.add_argument("--no-eos", action="store_true", help="do not put its end token after each document")


def run(args: argparse.Namespace) -> int:
    started = time.monotonic()
    if args.output.endswith("/") or Path(args.output).name in ("", ".."):
        raise DataError(f"--output {args.output} is a folder. Add a name for the files: {Path(args.output, 'corpus')}.")
    prefix = as_prefix(args.output)
    files = find_files(args.inputs, exclude=files_of(prefix))
    if args.workers:
        # `tokenizers` has no other way to size its thread pool.
        os.environ.update(RAYON_NUM_THREADS=str(args.workers), TOKENIZERS_PARALLELISM="true")

    from indexed_data.indexer import index_files
    from indexed_data.tokenizer import load_tokenizer

    tokenizer = load_tokenizer(args.tokenizer)
    options = ReadOptions(args.field, args.text_unit)
    try:
        written = index_files(files, prefix, tokenizer, options, bos=args.bos, eos=not args.no_eos)
    except OSError as error:
        raise DataError(f"Cannot write {prefix}: {error}. Choose an --output that is writable and has room.") from error
    skipped = f", {written.empty_documents:,} empty skipped" if written.empty_documents else ""
    print(
        f"Wrote {prefix}.bin and .idx: {_count(written.tokens, 'token')} in {_count(written.documents, 'document')} "
        f"from {_count(len(files), 'file')}{skipped} ({time.monotonic() - started:.1f} s)"
    )
    return 0


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)
