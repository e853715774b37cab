"""`trainer export`: a checkpoint as a folder that `from_pretrained` opens, or as GGUF."""

import argparse
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from indexed_data.streams import say
from trainer_core.cli.arguments import parse_size
from trainer_core.errors import UserError, how_to_install
from trainer_core.files import size_in_words, whole_folder

if TYPE_CHECKING:
    from trainer_core.storage.checkpoints.manifest import Manifest

SUMMARY = "Write a checkpoint's model as safetensors, with its config and tokenizer, or as GGUF"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", type=Path, metavar="RUN_DIR|CHECKPOINT", help="a run's newest checkpoint, or this one"
    )
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--best", action="store_true", help="the checkpoint with the lowest validation loss")
    parser.add_argument("--merge", action="store_true", help="LoRA: write a whole model, not the adapter")
    parser.add_argument("--base", metavar="PATH", help="with --merge: where the run's starting model is now")
    parser.add_argument(
        "--format", choices=("safetensors", "gguf"), default="safetensors", help="gguf is for llama.cpp and Ollama"
    )
    parser.add_argument("--precision", choices=("fp32", "bf16", "fp16"), help="(default: fp32, and fp16 for gguf)")
    parser.add_argument("--quantize", choices=("q8_0",), help="gguf: store the matrices in eight bits")
    parser.add_argument("--shard-size", metavar="SIZE", help="safetensors: the largest file (default: 2GB)")


def run(args: argparse.Namespace) -> int:
    from trainer_core.storage.checkpoints.finding import best_checkpoint, reading

    shard_bytes = parse_size("2GB" if args.shard_size is None else args.shard_size, "--shard-size", 1000)
    if args.output.exists() and (not args.output.is_dir() or any(args.output.iterdir())):
        raise UserError(f"{args.output} is not empty; give --output a new folder")
    _settle_format(args)
    if args.base and not args.merge:
        raise UserError("--base names the model to merge into; add --merge")
    with reading(best_checkpoint(args.source) if args.best else args.source) as manifest:
        _export(manifest, args, shard_bytes)
    return 0


def _settle_format(args: argparse.Namespace) -> None:
    is_gguf = args.format == "gguf"
    if args.quantize and (args.precision or not is_gguf):
        raise UserError("--quantize goes with --format gguf, in place of --precision")
    if is_gguf and args.shard_size:
        raise UserError("--format gguf writes one file; remove --shard-size")
    if is_gguf and find_spec("gguf") is None:
        raise UserError(f"--format gguf needs the gguf package; {how_to_install('gguf')}")
    args.precision = args.quantize or args.precision or ("fp16" if is_gguf else "fp32")
    args.merge |= is_gguf


def _note(text: str) -> None:
    say(f"note: {text}")


def _export(manifest: "Manifest", args: argparse.Namespace, shard_bytes: int) -> None:
    from trainer_core.startup.devices import DTYPES
    from trainer_core.storage.checkpoints.export import export_model, is_adapter

    try:
        with whole_folder(args.output.resolve()) as scratch:
            if args.format == "gguf":
                from trainer_core.storage.gguf.export import export_gguf

                export_gguf(manifest, scratch, args.precision, args.base, _note)
            else:
                dtype = DTYPES[args.precision]
                export_model(manifest, scratch, dtype, shard_bytes, merge=args.merge, base_path=args.base, notice=_note)
    except OSError as error:
        raise UserError(f"cannot write {args.output}: {error}; choose an --output that has room") from None
    written = size_in_words(sum(file.stat().st_size for file in args.output.iterdir()))
    what = "the adapter of " if is_adapter(manifest) and not args.merge else ""
    say(f"Wrote {what}step {manifest.progress.step} to {args.output} in {args.precision} ({written})")
