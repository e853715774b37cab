"""`trainer export`: a checkpoint as a folder that `from_pretrained` opens, or as GGUF."""

from __future__ import annotations

import argparse
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from indexed_data.streams import say
from trainer_core.cli.arguments import add_which, parse_size
from trainer_core.errors import UserError, how_to_install
from trainer_core.files import publish, scratch_beside, size_in_words, unused_name, whole_folder

if TYPE_CHECKING:
    from trainer_core.export.hub import Repository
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
        metavar="PATH",
        help="with --merge, the location of the base model, if it has moved (default: where it was during training)",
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
        choices=("q8_0",),
        help="with --format gguf, quantise the weight matrices to 8 bits (default: no quantisation)",
    )
    parser.add_argument("--shard-size", metavar="SIZE", help="the largest size of one safetensors file (default: 2GB)")
    parser.add_argument(
        "--no-check",
        action="store_true",
        help="skip the check that loads the export and compares it with the checkpoint",
    )
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="allow the Python code in a model folder to run"
    )


def run(args: argparse.Namespace) -> int:
    from trainer_core.run.checkpoints.moving_average import with_moving_average

    shard_bytes = parse_size("2GB" if args.shard_size is None else args.shard_size, "--shard-size", 1000)
    _check_destination(args)
    _settle_format(args)
    if args.base and not args.merge:
        raise UserError("--base names the model to merge into; add --merge")
    if args.average < 1 or (args.average > 1 and args.which == "best"):
        raise UserError("--average takes a count of the newest checkpoints, 1 or more, and does not go with --best")
    if args.ema and args.average > 1:
        raise UserError("--ema and --average are two ways to average the weights; keep one")
    repository = None
    if args.push is not None:
        from trainer_core.export.hub import Repository

        repository = Repository(args.push, args.public)
    with ExitStack() as held:
        manifest = _open(args, held)
        if args.ema:
            manifest = with_moving_average(manifest)
        earlier = _averaged_with(manifest, args, held) if args.average > 1 else []
        output = args.output or Path(held.enter_context(tempfile.TemporaryDirectory(prefix="trainer-export-")), "model")
        reason = _why_merge_too(manifest) if args.merge is None else None
        if reason and repository:
            raise UserError(f"{reason}; add --merge to upload a merged model, or --no-merge for the adapter")
        _export(manifest, earlier, args, output, shard_bytes, repository)
        if reason:
            _note(f"{reason}, so a merged model is also written. Serve that one")
            args.merge = True
            _export(manifest, earlier, args, output / "merged", shard_bytes, None)
    return 0


def _open(args: argparse.Namespace, held: ExitStack) -> Manifest:
    from trainer_core.jobs.sources import ModelFolder, find_source, its_checkpoint
    from trainer_core.run.checkpoints.choosing import reading_model

    source = find_source(args.source)
    if not isinstance(source, ModelFolder):
        return held.enter_context(reading_model(source, "last" if args.average > 1 else args.which, _note))
    source.refuse_choices(last=args.which == "last", best=args.which == "best", ema=args.ema, average=args.average > 1)
    if not source.is_adapter:
        if args.merge is False or args.base:
            flag = "--base" if args.base else "--no-merge"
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


def _names_a_file(output: Path) -> bool:
    return output.suffix.lower() == ".gguf" and not output.is_dir()


def _check_destination(args: argparse.Namespace) -> None:
    if args.public and args.push is None:
        raise UserError("--public goes with --push")
    if args.output is None:
        if args.push is None:
            raise UserError("say where the model goes: --output DIR, --push REPO, or both")
    elif _names_a_file(args.output):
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
    args.precision = args.quantize or args.precision or ("fp16" if is_gguf else "fp32")
    if is_gguf and args.merge is False:
        raise UserError("--format gguf always writes a merged model; remove --no-merge")
    if is_gguf:
        args.merge = True


def _note(text: str) -> None:
    say(f"note: {text}")


def _export(
    manifest: Manifest,
    earlier: list[Manifest],
    args: argparse.Namespace,
    output: Path,
    shard_bytes: int,
    repository: Repository | None,
) -> None:
    from trainer_core.export.model_card import hub_base, model_card
    from trainer_core.export.safetensors import is_adapter
    from trainer_core.jobs.export_check import check_export
    from trainer_core.jobs.trained import recipe_of
    from trainer_core.model.precision import settled_precision

    as_adapter = is_adapter(manifest) and not args.merge
    if repository and as_adapter and not hub_base(manifest):
        raise UserError("this adapter's base is a local folder, which no one on the hub could load; add --merge")
    if (precision := args.precision) == "base":
        precision = settled_precision(precision, recipe_of(manifest, args.base).model, "--precision base")
    files: dict[str, Path] = {}
    try:
        with _staged(output, files) as scratch:
            name = output.name if _names_a_file(output) else "model.gguf"
            written = _write(manifest, earlier, args, precision, scratch / name, shard_bytes)
            verdict = None if args.no_check else check_export(manifest, written, precision, args.base, _note, earlier)
    except OSError as error:
        raise UserError(f"cannot write {output}: {error}; choose an --output that has room") from None
    what = f"the adapter of step {manifest.progress.step}" if as_adapter else f"step {manifest.progress.step}"
    if manifest.from_folder:
        what = "the adapter" if as_adapter else "the merged model" if is_adapter(manifest) else "the model"
    if args.ema:
        what = f"the moving average up to step {manifest.progress.step}"
    if earlier:
        what = f"the mean of steps {', '.join(str(one.progress.step) for one in earlier)} and {manifest.progress.step}"
    how = f"in {precision} ({size_in_words(sum(file.stat().st_size for file in files.values()))})"
    if args.output:
        say(f"Wrote {what} to {output} {how}" + (f", and {files['Modelfile']} for Ollama" if output.is_file() else ""))
    if verdict:
        say(verdict, flush=True)
    if repository:
        library = "gguf" if args.format == "gguf" else "peft" if as_adapter else "transformers"
        weights = precision
        if earlier or args.ema:
            weights += f", {what}; the results are those of the last step's own weights"
        card = model_card(manifest, repository.name.partition("/")[2], library, weights)
        address = repository.upload({**files, "README.md": card.encode()}, f"Upload {what} in {precision}", _note)
        say(f"Uploaded {what} to {address} {how}, where it is {'public' if args.public else 'private'}")


def _write(
    manifest: Manifest,
    earlier: list[Manifest],
    args: argparse.Namespace,
    precision: str,
    gguf_file: Path,
    shard_bytes: int,
) -> Path:
    """Writes the export. Returns `gguf_file`, or for safetensors the folder that contains that path."""
    from trainer_core.export.safetensors import export_model
    from trainer_core.startup.devices import DTYPES

    if args.format == "gguf":
        from trainer_core.export.gguf.export import export_gguf

        export_gguf(manifest, gguf_file, precision, args.base, _note, earlier)
        return gguf_file
    folder, dtype = gguf_file.parent, DTYPES[precision]
    export_model(
        manifest, folder, dtype, shard_bytes, merge=bool(args.merge), base_path=args.base, notice=_note, earlier=earlier
    )
    return folder


@contextmanager
def _staged(output: Path, files: dict[str, Path]) -> Iterator[Path]:
    """Yields a scratch folder. On success, moves its files to `output` and records their final paths in `files`."""
    if not _names_a_file(output):
        with whole_folder(place := output.resolve()) as scratch:
            yield scratch
        files |= {file.relative_to(place).as_posix(): file for file in sorted(place.rglob("*")) if file.is_file()}
        return
    (scratch := scratch_beside(output)).mkdir(parents=True)
    try:
        yield scratch
        if output.exists():
            raise UserError(f"{output} was created by something else during the export; give --output a new name")
        plain, own = output.with_name("Modelfile"), output.with_suffix(".Modelfile")
        files |= {output.name: output, "Modelfile": unused_name(own) if plain.exists() else plain}
        for name, path in files.items():
            publish(scratch / name, path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
