"""`trainer replay`: repeats a run's steps, on any engine, and compares them with its records."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from indexed_data.streams import say
from trainer_core.cli.arguments import add_engine, add_recipe, env_override, target_and_overrides
from trainer_core.files import sources_in_words, without_repeats
from trainer_core.stores import store_path

SUMMARY = "Repeat a run up to one step, compare it with the logs, and show that step's worst rows and gradients"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser, "RUN_DIR", "the run folder, which is not changed")
    parser.add_argument(
        "--step",
        type=int,
        required=True,
        metavar="STEP",
        help="the step to examine, counting from 1; the replay starts from the newest checkpoint before it",
    )
    add_engine(parser, default="the one that the run used")
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")


def run(args: argparse.Namespace) -> int:
    from trainer_core.jobs.replay import replay

    target, overrides = target_and_overrides(args, env_override(args))
    found = replay(store_path(target), args.step, overrides, args.nproc)
    say(json.dumps(found) if args.json else "\n".join([*_verdict(found), *_details(found)]))
    return int(found["exact"] and not found["matches"])


def _verdict(found: dict[str, Any]) -> Iterator[str]:
    origin = f"the checkpoint of step {found['from_step']}" if found["from_step"] else "the start"
    yield f"Replayed up to step {found['step']} from {origin}."
    if not found["exact"]:
        yield (
            f"Bits cannot be compared, since {found['not_exact_because']}. "
            "Rounding errors grow with each step, and dropout may differ."
        )
    if not (compared := found["compared"]):
        yield "The run logged none of these steps, so there is nothing to compare."
    elif found["matches"]:
        what = "The fingerprints match" if found["exact"] else "Losses and gradient norms agree within rounding"
        yield f"{what} at every logged step ({len(compared):,})."
    else:
        step = found["first_difference"]
        good = max([found["from_step"], *(number for number in compared if number < step)])
        what = "The fingerprints differ" if found["exact"] else "The loss or gradient norm differs beyond rounding"
        agreed = f", and the last that agrees is {good}" if good < step - 1 else ""
        yield f"{what} first at step {step}{agreed}:"
        for name in ("recorded", "replayed"):
            keys = (key for key in ("loss", "grad_norm", "fingerprint") if key in found[name])
            yield f"  {name}  " + "  ".join(f"{key} {found[name][key]}" for key in keys)


def _details(found: dict[str, Any]) -> Iterator[str]:
    if found["rows"]:
        yield f"\nRows of step {found['step']} with the highest loss:"
    for row in found["rows"]:
        whole = without_repeats(row["text"] or "")
        text = "" if row["text"] is None else f": {whole[:160]!r}{'...' if len(whole) > 160 else ''}"
        origin = f", from {row['corpus']}" if row["corpus"] else ""
        yield f"  {_number(row['loss']):>10}  row {row['row']}{origin}{text}"
        if row["sources"]:
            yield f"  {'':10}  from {sources_in_words(row['sources'])}"
    if found["gradients"]:
        yield f"\nTensors with the largest gradients:\n  {'norm':>10}  {'largest':>10}"
    for one in found["gradients"]:
        yield f"  {_number(one['norm']):>10}  {_number(one['largest']):>10}  {one['name']}"


def _number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4g}"
