"""`trainer merge`: join datasets, such as the shards of one corpus."""

import argparse
import glob
from pathlib import Path

from indexed_data.errors import DataError
from indexed_data.prefix import as_prefix, names_dataset, prefix_of
from indexed_data.streams import say
from trainer_core.cli.index import output_prefix, upload
from trainer_core.files import counted
from trainer_core.recipe.values import expand_path
from trainer_core.stores import store_path

SUMMARY = "Join indexed datasets, or the parts of one, into a single dataset"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(writes_to_urls=True)
    parser.add_argument(
        "prefixes",
        nargs="+",
        metavar="PREFIX",
        help="the datasets to join, each given by its prefix, one of its files, or a glob",
    )
    parser.add_argument(
        "--output", required=True, metavar="PREFIX", help="write the joined dataset to PREFIX.bin and PREFIX.idx"
    )


def run(args: argparse.Namespace) -> int:
    output, written = output_prefix(args.output)
    from trainer_core.data.shards.manifest import read_manifest

    if folder := next((one for one in args.prefixes if read_manifest(store_path(one))[0]), None):
        fix = f"To join its shards all the same, name '{folder.rstrip('/')}/*.idx'"
        raise DataError(f"{folder} is a folder of shards, which trains as it is. {fix}.")
    # A glob such as part-* matches several files of each dataset.
    found = {prefix.resolve(): prefix for pattern in args.prefixes for prefix in _prefixes(expand_path(pattern))}
    if written.resolve() in found:
        raise DataError(f"{output} is both the output and an input. Choose another --output, or remove that input.")

    from indexed_data.indexing.merge import merge_datasets

    merged = merge_datasets(list(found.values()), written)
    upload(written, output)
    say(
        f"Wrote {output}.bin and .idx: {counted(len(merged.tokens), 'token')} in {counted(len(merged), 'document')} "
        f"from {counted(len(found), 'dataset')}"
    )
    if not merged.description:
        say("Not every input has a description, so their tokenizers were not compared, and the result has none.")
    elif not merged.description.origins_sha256:
        say("The result does not record its documents' files and lines, because not every input has them in full.")
    return 0


def _prefixes(pattern: str) -> list[Path]:
    names = [] if names_dataset(pattern) else sorted(glob.glob(pattern))  # noqa: PTH207
    return [prefix_of(Path(name)) or as_prefix(name) for name in names or [pattern]]
