"""`trainer export`: a checkpoint as a folder that `from_pretrained` opens."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from indexed_data.streams import say
from trainer_core.cli.arguments import parse_size
from trainer_core.errors import UserError
from trainer_core.files import size_in_words, whole_folder

if TYPE_CHECKING:
    from trainer_core.storage.checkpoints.manifest import Manifest

SUMMARY = "Write a checkpoint's model as safetensors, with its config and tokenizer"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", type=Path, metavar="RUN_DIR|CHECKPOINT", help="a run's newest checkpoint, or this one"
    )
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--best", action="store_true", help="the checkpoint with the lowest validation loss")
    parser.add_argument("--merge", action="store_true", help="LoRA: write a whole model, not the adapter")
    parser.add_argument("--base", metavar="PATH", help="with --merge: where the run's starting model is now")
    parser.add_argument("--precision", choices=("fp32", "bf16", "fp16"), default="fp32", help="(default: fp32)")
    parser.add_argument("--shard-size", default="2GB", metavar="SIZE", help="the largest file (default: 2GB)")


def run(args: argparse.Namespace) -> int:
    from trainer_core.storage.checkpoints.finding import best_checkpoint, reading

    shard_bytes = parse_size(args.shard_size, "--shard-size", 1000)
    if args.output.exists() and (not args.output.is_dir() or any(args.output.iterdir())):
        raise UserError(f"{args.output} is not empty; give --output a new folder")
    if args.base and not args.merge:
        raise UserError("--base names the model to merge into; add --merge")
    with reading(best_checkpoint(args.source) if args.best else args.source) as manifest:
        _export(manifest, args, shard_bytes)
    return 0


def _export(manifest: "Manifest", args: argparse.Namespace, shard_bytes: int) -> None:
    from trainer_core.startup.devices import DTYPES
    from trainer_core.storage.checkpoints.export import export_model, is_adapter

    try:
        with whole_folder(args.output.resolve()) as scratch:
            export_model(
                manifest,
                scratch,
                DTYPES[args.precision],
                shard_bytes,
                merge=args.merge,
                base_path=args.base,
                notice=lambda text: say(f"note: {text}"),
            )
    except OSError as error:
        raise UserError(f"cannot write {args.output}: {error}; choose an --output that has room") from None
    written = size_in_words(sum(file.stat().st_size for file in args.output.iterdir()))
    what = "the adapter of " if is_adapter(manifest) and not args.merge else ""
    say(f"Wrote {what}step {manifest.progress.step} to {args.output} in {args.precision} ({written})")
