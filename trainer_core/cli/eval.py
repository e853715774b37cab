"""`trainer eval`: a checkpoint's loss on the validation and test data."""

import argparse
import json
from pathlib import Path

from trainer_core.cli.arguments import add_recipe, target_and_overrides

SUMMARY = "Evaluate a run's newest checkpoint, or a named one"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser, "RUN_DIR|CHECKPOINT", "evaluated under its own recipe")
    parser.add_argument("--env", metavar="NAME", help="the engine (default: the run's)")
    parser.add_argument("--nproc", type=int, metavar="N", help="ranks (default: this machine's GPUs, or 1)")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with a record for each split")


def run(args: argparse.Namespace) -> int:
    from trainer_core.checkpoints.finding import named_checkpoint, whole_or_refused
    from trainer_core.recipe.schema import Recipe

    target, overrides = target_and_overrides(args)
    manifest = whole_or_refused(named_checkpoint(Path(target)))
    recipe = Recipe.load(manifest.recipe, [*overrides, *([f"env={args.env}"] if args.env else [])])

    from trainer_core.loop.scoring import score_checkpoint

    records = score_checkpoint(recipe, manifest, args.nproc)
    if args.json:
        print(json.dumps({"step": manifest.progress.step, **{record["split"]: record for record in records}}))
    else:
        from trainer_core.observers.console import eval_line

        print("\n".join(map(eval_line, records)))
    return 0
