"""`trainer export`: a checkpoint as a folder that `from_pretrained` opens, or as GGUF."""

from __future__ import annotations

import argparse
import json
import signal
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from indexed_data.streams import say
from trainer_core.cli.arguments import add_which, parse_size
from trainer_core.errors import UserError, how_to_install
from trainer_core.export.gguf.quantizer import LLAMA_CPP_TYPES, OWN_TYPE, find_quantizer
from trainer_core.export.staging import names_a_file

if TYPE_CHECKING:
    from trainer_core.run.checkpoints.manifest import Manifest

SUMMARY = "Write or upload a model as safetensors or GGUF, from a run, a checkpoint, or a model or adapter folder"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        type=Path,
        metavar="RUN_DIR|CHECKPOINT|FOLDER",
        help="a run folder, a checkpoint, or a model or adapter folder",
    )
    parser.add_argument(
        "--output",
        type=Path,
        metavar="DIR|FILE.gguf",
        help="where to write the model: a new or empty folder, or a new file for GGUF. Give --output, --push or both",
    )
    parser.add_argument(
        "--push",
        metavar="USER/MODEL",
        help="upload the model, with a model card, to this repository on the Hugging Face hub",
    )
    parser.add_argument(
        "--public", action="store_true", help="with --push, upload to a public repository (default: private)"
    )
    add_which(parser)
    parser.add_argument(
        "--ema", action="store_true", help="use the moving average of the weights, which callbacks.ema keeps"
    )
    parser.add_argument(
        "--average",
        type=int,
        default=1,
        metavar="N",
        help="export the mean of the weights of the newest N checkpoints (default: 1, which averages nothing)",
    )
    parser.add_argument(
        "--merge",
        action=argparse.BooleanOptionalAction,
        help="for LoRA, merge the adapter into its base model, or write only the adapter (default: the adapter, "
        "plus a merged model in DIR/merged if the adapter alone would behave differently in peft)",
    )
    parser.add_argument(
        "--base",
        action="append",
        default=[],
        metavar="original|PATH",
        help="with --merge, `original` merges a QLoRA adapter into the unquantised base, and a path says where the "
        "base has moved; repeat the flag for both (default: the base as it was during training)",
    )
    parser.add_argument(
        "--format",
        choices=("safetensors", "gguf"),
        default="safetensors",
        help="the file format; gguf is for llama.cpp and Ollama (default: safetensors)",
    )
    parser.add_argument(
        "--precision",
        choices=("fp32", "bf16", "fp16", "base"),
        help="the data type of the exported weights; `base` means that of the model that the run started from "
        "(default: fp32 for safetensors, and fp16 for gguf)",
    )
    parser.add_argument(
        "--quantize",
        type=str.lower,
        choices=(OWN_TYPE, *LLAMA_CPP_TYPES),
        metavar="TYPE",
        help=f"with --format gguf, quantise the weight matrices to {OWN_TYPE}, or with llama.cpp's llama-quantize to "
        f"one of {', '.join(LLAMA_CPP_TYPES)} (default: no quantisation)",
    )
    parser.add_argument("--shard-size", metavar="SIZE", help="the largest size of one safetensors file (default: 2GB)")
    parser.add_argument(
        "--no-check",
        action="store_true",
        help="skip the check that loads the export and compares it with the checkpoint, and the measures of "
        "what quantisation changed",
    )
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="allow the Python code in a model folder to run"
    )


def run(args: argparse.Namespace) -> int:
    shard_bytes = parse_size("2GB" if args.shard_size is None else args.shard_size, "--shard-size", 1000)
    _check_destination(args)
    _settle_format(args)
    _settle_base(args)
    if args.average < 1 or (args.average > 1 and args.which == "best"):
        raise UserError("--average takes a count of the newest checkpoints, 1 or more, and does not go with --best")
    if args.ema and args.average > 1:
        raise UserError("--ema and --average are two ways to average the weights; keep one")
    from trainer_core.jobs.exporting import Export
    from trainer_core.run.checkpoints.moving_average import with_moving_average

    repository = None
    if args.push is not None:
        from trainer_core.export.hub import Repository

        repository = Repository(args.push, args.public)
    with ExitStack() as held:
        # By default SIGTERM would skip the clean-up, and leave scratch files as large as the model.
        before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        held.callback(signal.signal, signal.SIGTERM, before)
        manifest = _open(args, held)
        if args.ema:
            manifest = with_moving_average(manifest)
        earlier = _averaged_with(manifest, args, held) if args.average > 1 else []
        output = args.output or Path(held.enter_context(tempfile.TemporaryDirectory(prefix="trainer-export-")), "model")
        reason = _why_merge_too(manifest) if args.merge is None else None
        if reason and repository:
            raise UserError(f"{reason}; add --merge to upload a merged model, or --no-merge for the adapter")
        export = Export(
            manifest=manifest,
            earlier=earlier,
            is_moving_average=args.ema,
            merge=bool(args.merge),
            base=args.base,
            into_original=args.original,
            is_gguf=args.format == "gguf",
            precision=args.precision,
            shard_bytes=shard_bytes,
            check=not args.no_check,
        )
        export.run(output, is_kept=args.output is not None, repository=repository)
        if reason:
            _note(f"{reason}, so a merged model is also written. Serve that one")
            replace(export, merge=True).run(output / "merged")
    return 0


def _open(args: argparse.Namespace, held: ExitStack) -> Manifest:
    from trainer_core.jobs.sources import ModelFolder, find_source, its_checkpoint
    from trainer_core.run.checkpoints.choosing import reading_model

    source = find_source(args.source)
    if not isinstance(source, ModelFolder):
        return held.enter_context(reading_model(source, "last" if args.average > 1 else args.which, _note))
    source.refuse_choices(last=args.which == "last", best=args.which == "best", ema=args.ema, average=args.average > 1)
    if not source.is_adapter:
        if args.merge is False or args.base or args.original:
            flag = "--no-merge" if args.merge is False else "--base"
            raise UserError(f"{flag} is for an adapter, and {source.path} holds a full model; remove the flag")
        args.merge = True  # a run's merged/ was written from the checkpoint of an adapter
    if (checkpoint := held.enter_context(its_checkpoint(source, _note))) is not None:
        return checkpoint
    from trainer_core.jobs.model_folders import as_checkpoint

    overrides = [f"model.path={json.dumps(args.base, ensure_ascii=False)}"] if args.base else []
    if args.trust_remote_code:
        overrides.append("model.trust_remote_code=true")
    return held.enter_context(as_checkpoint(source, overrides, _note))


def _why_merge_too(manifest: Manifest) -> str | None:
    from trainer_core.export.safetensors import why_merge

    try:
        return why_merge(manifest)
    except UserError as error:
        _note(f"the adapter is not compared with its base: {error}")
        return None


def _averaged_with(manifest: Manifest, args: argparse.Namespace, held: ExitStack) -> list[Manifest]:
    from trainer_core.export.averaging import reading_earlier
    from trainer_core.export.safetensors import is_adapter

    if is_adapter(manifest) and not args.merge:
        raise UserError("--average: the mean of adapters does not give the mean of their models; add --merge")
    return held.enter_context(reading_earlier(manifest, args.average))


def _check_destination(args: argparse.Namespace) -> None:
    if args.public and args.push is None:
        raise UserError("--public goes with --push")
    if args.output is None:
        if args.push is None:
            raise UserError("say where the model goes: --output DIR, --push REPO, or both")
    elif names_a_file(args.output):
        if args.format != "gguf":
            raise UserError(f"{args.output} names a GGUF file; add --format gguf")
        if args.output.exists() or args.output.is_symlink() or not args.output.name.isprintable():
            raise UserError(f"{args.output} exists, or has a control character; give --output a new name")
    elif args.output.exists() and (not args.output.is_dir() or any(args.output.iterdir())):
        raise UserError(f"{args.output} is not empty; give --output a new folder")


def _settle_format(args: argparse.Namespace) -> None:
    is_gguf = args.format == "gguf"
    if args.quantize and (args.precision or not is_gguf):
        raise UserError("--quantize goes with --format gguf, in place of --precision")
    if is_gguf and args.shard_size:
        raise UserError("--format gguf writes one file; remove --shard-size")
    if is_gguf and find_spec("gguf") is None:
        raise UserError(f"--format gguf needs the gguf package; {how_to_install('gguf')}")
    if args.quantize in LLAMA_CPP_TYPES:
        find_quantizer(args.quantize)
    args.precision = args.quantize or args.precision or ("fp16" if is_gguf else "fp32")
    if is_gguf and args.merge is False:
        raise UserError("--format gguf always writes a merged model; remove --no-merge")
    if is_gguf:
        args.merge = True


def _settle_base(args: argparse.Namespace) -> None:
    if args.base and not args.merge:
        raise UserError("--base names the model to merge into; add --merge")
    paths = [one for one in args.base if one != "original"]
    if len(paths) > 1:
        raise UserError("--base takes one path, and may be repeated only for `original`")
    args.original, args.base = "original" in args.base, next(iter(paths), None)


def _note(text: str) -> None:
    say(f"note: {text}")
