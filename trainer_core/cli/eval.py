"""`trainer eval`: a checkpoint's loss on the validation and test data, its answers, and its benchmark scores."""

from __future__ import annotations

import argparse
import json
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from indexed_data.prefix import refuse_address
from indexed_data.streams import say, tell
from trainer_core.cli.arguments import add_engine, add_recipe, add_which, env_override, target_and_overrides
from trainer_core.errors import UserError
from trainer_core.files import write_whole

if TYPE_CHECKING:
    from trainer_core.recipe.schema import Recipe
    from trainer_core.run.checkpoints.manifest import Manifest

SUMMARY = "Evaluate a run's model, a checkpoint, or a model or adapter folder"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe(
        parser,
        "RUN_DIR|CHECKPOINT|FOLDER",
        "a run folder, a checkpoint, or a model or adapter folder. A model folder outside its run has no "
        "validation data, so it needs data.valid=PATH or --benchmark",
    )
    add_which(parser)
    parser.add_argument(
        "--ema", action="store_true", help="use the moving average of the weights, which callbacks.ema keeps"
    )
    add_engine(parser, default="the one that the run used")
    parser.add_argument(
        "--generate", action="store_true", help="also generate answers to the held-out prompts, and score them"
    )
    parser.add_argument(
        "--max-new-tokens",
        type=int,
        metavar="N",
        help="the most tokens to generate for one answer (default: the run's setting, or 256)",
    )
    parser.add_argument(
        "--answers",
        type=Path,
        metavar="FILE",
        help="save the generated answers in this new JSONL file; implies --generate",
    )
    parser.add_argument(
        "--benchmark",
        action="append",
        metavar="NAME",
        help="score this lm-eval task or task file, and skip the validation data unless answers are generated; "
        "repeat the flag for several (default: the run's eval.benchmarks)",
    )
    parser.add_argument(
        "--num-fewshot",
        type=int,
        metavar="N",
        help="the number of solved examples before each benchmark question (default: the run's setting, or the "
        "benchmark's own)",
    )
    parser.add_argument(
        "--limit",
        type=int,
        metavar="N",
        help="score only the first N documents of each benchmark task (default: the run's setting, or all)",
    )
    parser.add_argument(
        "--json", action="store_true", help="print the result as one JSON object, with a record for each split"
    )


def run(args: argparse.Namespace) -> int:
    from trainer_core.recipe.schema import Recipe
    from trainer_core.run.answers import as_lines
    from trainer_core.run.checkpoints.moving_average import with_moving_average
    from trainer_core.run.start import Start

    if args.max_new_tokens is not None and args.max_new_tokens < 1:
        raise UserError("--max-new-tokens must be 1 or more")
    refuse_address(args.answers or "")
    if args.answers and (args.answers.exists() or not args.answers.parent.is_dir()):
        raise UserError(f"{args.answers} exists, or its folder does not; give --answers a new file")
    target, overrides = target_and_overrides(args, env_override(args))
    reads_data = bool(args.generate or args.answers or not args.benchmark)
    with ExitStack() as held:
        manifest = _open(target, overrides, args, reads_data, held)
        if args.ema:
            manifest = with_moving_average(manifest)
            tell(f"note: these are the scores of the moving average after step {manifest.progress.step}")
        recipe = Recipe.load(manifest.recipe, () if manifest.from_folder else _without_split(overrides))
        recipe = _with_benchmarks(recipe, args)

        from trainer_core.evaluate.answers import asked_outside_a_run
        from trainer_core.jobs.scoring import score_checkpoint

        generate = asked_outside_a_run(recipe, args.max_new_tokens) if args.generate or args.answers else None
        try:
            pinned = Start(manifest).pinned(recipe)
            records, answers = score_checkpoint(pinned, manifest, args.nproc, generate, reads_data)
        except UserError as error:
            # A folder's data.valid is also opened as the training data, which the user never set.
            own = [one for one in error.problems if not (manifest.from_folder and one.key == "data.train")]
            raise UserError(*(own or error.problems)) from None
    step = manifest.from_folder.step if manifest.from_folder else manifest.progress.step
    records = [{**record, "step": step} for record in records]
    if args.answers:
        try:
            write_whole(args.answers, as_lines(answers))
        except OSError as error:
            raise UserError(f"cannot write {args.answers}: {error.strerror}; choose another --answers") from None
    if args.json:
        say(json.dumps({"step": step, **{record["split"]: record for record in records}}))
    else:
        from trainer_core.observers.console import eval_line

        say("\n".join(map(eval_line, records)))
    return 0


def _open(target: str, overrides: list[str], args: argparse.Namespace, reads_data: bool, held: ExitStack) -> Manifest:
    from trainer_core.jobs.sources import ModelFolder, find_source, its_checkpoint
    from trainer_core.run.checkpoints.choosing import reading_model

    source = find_source(target)
    if not isinstance(source, ModelFolder):
        return held.enter_context(reading_model(source, args.which, _note))
    source.refuse_choices(last=args.which == "last", best=args.which == "best", ema=args.ema)
    if (checkpoint := held.enter_context(its_checkpoint(source, _note))) is not None:
        return checkpoint
    from trainer_core.jobs.model_folders import as_checkpoint

    return held.enter_context(as_checkpoint(source, overrides, _note, needs_data=reads_data))


def _without_split(overrides: list[str]) -> list[str]:
    """Validation data that the command names takes the place of the rows that the run split off."""
    values = dict(override.partition("=")[::2] for override in overrides)
    names_data = values.get("data.valid", "null") != "null" and "data.split" not in values
    return [*overrides, "data.split=100"] if names_data else overrides


def _note(text: str) -> None:
    tell(f"note: {text}")


def _with_benchmarks(recipe: Recipe, args: argparse.Namespace) -> Recipe:
    """Applies the benchmark flags. A benchmark that the recipe also lists keeps the recipe's other options."""
    from trainer_core.recipe.schema import Benchmark

    if (args.limit is not None and args.limit < 1) or (args.num_fewshot or 0) < 0 or "" in (args.benchmark or ()):
        raise UserError("--benchmark takes a name, --limit 1 or more, and --num-fewshot 0 or more")
    listed = {one.name: one for one in recipe.eval.benchmarks}
    chosen = [listed.get(name) or Benchmark(name=name) for name in dict.fromkeys(args.benchmark or listed)]
    changes = {key: value for key in ("limit", "num_fewshot") if (value := getattr(args, key)) is not None}
    if changes and not chosen:
        raise UserError("--limit and --num-fewshot are for benchmarks; add --benchmark NAME, or set eval.max_samples")
    section = recipe.eval.model_copy(update={"benchmarks": [one.model_copy(update=changes) for one in chosen]})
    return recipe.model_copy(update={"eval": section})
