"""`trainer batch`: shows the rows that one step trains on."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Mapping
from itertools import groupby, pairwise
from typing import TYPE_CHECKING, Any

from indexed_data.streams import printable, tell
from trainer_core.cli.arguments import add_recipe, load_recipe
from trainer_core.errors import UserError
from trainer_core.files import counted, sources_in_words, without_repeats
from trainer_core.prefetch import in_threads

if TYPE_CHECKING:
    from indexed_data.tokenizer import Tokenizer
    from trainer_core.plugins.datasets import Datasets
    from trainer_core.plugins.registry import Registry
    from trainer_core.plugins.task import Task
    from trainer_core.recipe.schema import Recipe
    from trainer_core.run.plan import Plan
    from trainer_core.run.start import Start

SUMMARY = "Show the rows that one step trains on, and mark the tokens that count towards the loss"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument("--step", type=int, required=True, metavar="STEP", help="the step to show, counting from 1")
    parser.add_argument(
        "--fresh", action="store_true", help="show the step of a new run, and not that of the run in the run folder"
    )
    parser.add_argument("--json", action="store_true", help="print the rows as one JSON object, with their token ids")


def run(args: argparse.Namespace) -> int:
    from trainer_core.launch.job import Job
    from trainer_core.plugins.registry import Registry
    from trainer_core.recipe.schema import located
    from trainer_core.run.start import Start, expected_start
    from trainer_core.startup.defaults import with_defaults, with_enough_steps, with_stored

    recipe = load_recipe(args)
    with located(recipe):
        registry = Registry(recipe.plugins)
        registry.check(recipe)
        # A run that was made longer, or given new data, has a plan that the recipe alone does not tell.
        found = Start() if args.fresh else expected_start(Job(recipe=recipe))
        recipe = with_defaults(found.pinned(with_stored(recipe, registry, found)), registry, found)
        if not found.history.periods:
            recipe = with_enough_steps(recipe, registry, found, registry.task(recipe).datasets())
        rows = _rows_of(recipe, registry, found, args.step)
    tokenizer = registry.task(recipe).tokenizer
    if args.json:
        for row in rows if tokenizer else ():
            row["text"] = tokenizer.decode(row["input_ids"]) if tokenizer else None
        print(json.dumps({"step": args.step, "rows": rows}))
        return 0
    start, end = ("\x1b[32m", "\x1b[0m") if sys.stdout.isatty() else ("\u27e6", "\u27e7")
    print(f"Step {args.step}: {counted(len(rows), 'row')}. Tokens that carry loss are shown {start}like this{end}.")
    for row in rows:
        caption = f": {printable(row['caption'])}" if "caption" in row else ""
        origin = f", from {printable(row['corpus'])}" if "corpus" in row else ""
        if row.get("sources"):
            origin += f" ({printable(sources_in_words(row['sources']))})"
        elif "shards" in row:
            origin += f", documents {printable(', '.join(map('{} of {}'.format, row['documents'], row['shards'])))}"
        elif "documents" in row:
            origin += f", documents {', '.join(map(str, row['documents']))}"
        print(f"\n--- row {row['row']}{origin}{caption} ---")
        text = "\n- - -\n".join(_marked(part, tokenizer, start, end) for part in _sequences(row))
        if "images" in row:
            print(f"images: {printable(', '.join(row['images']))}")
            text = without_repeats(text)
        print(text)
    return 0


def _rows_of(recipe: Recipe, registry: Registry, start: Start, step: int) -> list[dict[str, Any]]:
    from trainer_core.run.plan import data_identity, row_origins, training_rows

    is_past = 1 <= step <= start.step
    task, datasets, plan = (_past if is_past else _coming)(recipe, registry, start, step)
    numbers, row = plan.rows_of(step), training_rows(plan, datasets)
    if plan.segment_of(numbers.start).data != data_identity(task.recipe, datasets):
        if is_past and start.history.at(step).older_encoding:
            raise UserError(
                f"step {step} was taken by an earlier release, and its data files now give different rows: that "
                "release encoded some rows wrongly, or the files have been edited; give a later --step"
            )
        raise UserError(
            f"step {step} of the run in {recipe.run_dir} read data that has changed since; "
            "restore that data, or add --fresh to see a new run's step"
        )
    origin = row_origins(plan, datasets)

    def shown(number: int) -> dict[str, Any]:
        return {"row": number, **origin(number), **task.show(row(number))}

    return [shown(numbers[0]), *(in_threads if datasets.is_fetched else map)(shown, numbers[1:])]


def _past(recipe: Recipe, registry: Registry, start: Start, step: int) -> tuple[Task, Datasets, Plan]:
    from trainer_core.recipe.changes import as_it_was, changed_keys
    from trainer_core.startup.opening import Opener

    assert start.manifest is not None
    period = start.history.at(step)
    if changed := changed_keys(period.recipe, recipe, registry.plugin_options):
        tell(
            f"note: this is what step {step} of the run in {recipe.run_dir} trained on, with other values for "
            f"{', '.join(changed)}. Add --fresh to see the step with your recipe as it is now"
        )
    task = registry.task(start.pinned(as_it_was(period.recipe, recipe, registry.plugin_options)))
    opener = Opener(task, registry, start.manifest.arrays(), is_migrated=period.is_migrated, sources=period.sources)
    return *opener.training(period.phase, period.held_out), start.manifest.plan


def _coming(recipe: Recipe, registry: Registry, start: Start, step: int) -> tuple[Task, Datasets, Plan]:
    from trainer_core.startup.course import Course, recipe_in_force, stage_of

    now, ahead = recipe_in_force(recipe, registry, start)
    course = Course(registry.task(now), registry, start, ahead)
    if course.until is not None and step > course.until:
        message = f"the run was rolled back, so its rows after step {course.until} are unknown until it gets there"
        raise UserError(f"{message}; give a --step up to that one")
    if not 1 <= step <= course.plan.steps:
        raise UserError(f"--step {step} is not in this run; give one from 1 to {course.plan.steps}")
    stage = stage_of(course.stages, step)
    return stage.task, stage.datasets, course.plan


def _sequences(row: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Splits a packed row into its sequences, which do not attend to each other."""
    starts = [place for place, position in enumerate(row.get("position_ids", ())) if place and not position]
    spans = pairwise([0, *starts, len(row["input_ids"])])
    return [{key: row[key][start:stop] for key in ("input_ids", "labels")} for start, stop in spans]


def _marked(row: Mapping[str, Any], tokenizer: Tokenizer | None, start: str, end: str) -> str:
    parts = []
    for has_loss, run in groupby(zip(row["input_ids"], row["labels"], strict=True), lambda pair: pair[1] != -100):
        ids = [token for token, _ in run]
        text = tokenizer.decode(ids) if tokenizer else " ".join(map(str, ids))
        # Escape control characters, so that the data cannot control the terminal.
        text = "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)
        parts.append(f"{start}{text}{end}" if has_loss else text)
    return "".join(parts)
