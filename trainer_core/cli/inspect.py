"""`trainer inspect`: what a dataset, run folder or checkpoint holds, and whether it is intact."""

import argparse
import json
import math
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from indexed_data.prefix import names_dataset
from indexed_data.streams import say, tell
from trainer_core.errors import UserError
from trainer_core.files import size_in_words
from trainer_core.stores import StorePath, store_path

SUMMARY = "Describe and verify a dataset, a run folder or a checkpoint"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target",
        type=Path,
        metavar="PREFIX|RUN_DIR|CHECKPOINT",
        help="an indexed dataset's prefix, a folder or glob of shards, a run folder or a checkpoint",
    )
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    parser.add_argument(
        "--quick", action="store_true", help="skip verifying the checkpoints or shards, which reads all of their files"
    )


def run(args: argparse.Namespace) -> int:
    from trainer_core.data.shards.finding import find_shards
    from trainer_core.data.shards.manifest import read_manifest
    from trainer_core.recipe.values import expand_path
    from trainer_core.run.checkpoints.finding import is_checkpoint
    from trainer_core.run.run_folder import RunFolder

    target = store_path(args.target)
    if is_checkpoint(target) and not read_manifest(target)[0]:  # a corpus has a manifest too
        if (found := _checkpoint(target, args.quick)) is None:
            raise UserError(f"the checkpoint {target} was pruned while it was being read; name its run folder")
        lines, checkpoints = _checkpoint_lines(found), [found]
    elif RunFolder(target).state() is not None:
        found = _run(target, args.quick)
        lines, checkpoints = _run_lines(found), found["checkpoints"]
    elif shards := find_shards([str(target)]):
        from trainer_core.cli import inspect_shards

        return inspect_shards.show(shards, args.json, args.quick)
    elif not (target.names() and not target.is_local) and names_dataset(prefix := expand_path(str(target))):
        from trainer_core.cli.inspect_dataset import show

        return show(prefix, args.json)
    else:
        raise UserError(f"{target} is not a dataset prefix, run folder or checkpoint; check the path")
    say(json.dumps(found, indent=2) if args.json else "\n".join(lines))
    return 2 if any(checkpoint["fault"] for checkpoint in checkpoints) else 0


def _checkpoint(folder: StorePath, quick: bool) -> dict[str, Any] | None:
    """Describes a checkpoint, or returns None if its run has pruned it in the meantime."""
    from trainer_core.run.checkpoints.finding import find_fault, was_pruned
    from trainer_core.run.checkpoints.manifest import Damaged, Manifest

    try:
        manifest = Manifest.read(folder)
    except Damaged as damage:
        return None if was_pruned(folder) else {"path": str(folder), "whole": False, "fault": str(damage)}
    if (fault := None if quick else find_fault(folder)) and was_pruned(folder):
        return None
    return {
        "path": str(folder),
        "whole": None if quick else fault is None,
        "fault": fault,
        "step": manifest.progress.step,
        "total_steps": manifest.plan.steps,
        "tokens": manifest.progress.tokens,
        "parameters": sum(map(math.prod, manifest.weight_shapes().values())),
        "bytes": sum(file["bytes"] for file in manifest.files.values()),
        "env": manifest.recipe["env"],
        **manifest.layout,
    }


def _run(path: StorePath, quick: bool) -> dict[str, Any]:
    from trainer_core.run.launches import kept_share, node_events
    from trainer_core.run.lock import is_live
    from trainer_core.run.records import read_records
    from trainer_core.run.run_folder import RunFolder

    folder = RunFolder(path)
    state = folder.state() or {}
    # The newest first, since a live run prunes the oldest.
    described = [_checkpoint(found, quick) for found in reversed(folder.standing().values())]
    checkpoints = [found for found in reversed(described) if found]
    damaged = folder.checkpoints / "damaged"
    best = (newest := folder.newest_manifest()) and newest.progress
    last = {record.get("split", "train"): record for record in read_records(path, tell)}
    return {
        "path": str(path),
        "finished": state["finished"],
        "live": is_live(path),
        "step": max((found["step"] for found in checkpoints if not found["fault"]), default=0),
        "total_steps": state["total_steps"],
        "origin": state["origin"],
        "launches": state["launches"],
        "periods": list(_periods(state)),
        "roll_backs": state["roll_backs"],
        "model_step": state.get("model_step") if folder.has_model else None,
        "events": list(node_events(state["launches"])),
        "kept_share": kept_share(state, best.seconds) if best else None,
        "last": last,
        "best": {"step": best.best_step, "loss": best.best_loss} if best and best.best_step else None,
        "checkpoints": checkpoints,
        "set_aside": [str(damaged / name) for name in damaged.names()],
    }


def _periods(state: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields each period of the run, with the recipe keys that changed from the previous period."""
    from trainer_core.recipe.changes import deciding_keys, stored_form
    from trainer_core.run.history import History

    periods = History.from_json(state).periods
    for before, period in zip(periods[:1] + periods, periods, strict=False):
        old, new = (deciding_keys(stored_form(one.in_force())) for one in (before, period))
        changes = {key: value for key, value in new.items() if old.get(key) != value}
        validation = period.held_out and period.held_out.digest
        yield {
            "after": period.after,
            "cause": period.cause,
            "changes": changes,
            "data": period.data,
            "data_changed": period.has_other_data(before, changes),
            "validation": validation,
        }


def _checkpoint_lines(found: dict[str, Any]) -> list[str]:
    if found["fault"]:
        return [f"{found['path']}: DAMAGED: {found['fault']}"]
    return [
        f"{found['path']}: {'intact' if found['whole'] else 'not verified'}, {size_in_words(found['bytes'])}, "
        f"{found['parameters']:,} parameters after {found['tokens']:,} tokens, written by {_engine(found)}"
    ]


def _run_lines(found: dict[str, Any]) -> list[str]:
    from trainer_core.observers.console import eval_line

    status = "running" if found["live"] else "finished" if found["finished"] else "stopped"
    lines = [f"{found['path']}: {status}, saved at step {found['step']} of {found['total_steps']}"]
    lines += [f"branched from {found['origin']}"] if found["origin"] else []
    lines += [f"launched after step {launch['step']} with {_engine(launch)}" for launch in found["launches"]]
    for before, period in pairwise(found["periods"]):
        changes = [f"{key}={json.dumps(value)}" for key, value in period["changes"].items()]
        if period["data_changed"]:
            changes.append("the training data changed")
        if before["validation"] not in (None, period["validation"]):
            changes.append("the validation data changed")
        lines.append(f"{period['cause']} after step {period['after']}: {', '.join(changes) or 'no key changed'}")
    for one in found["roll_backs"]:
        lines.append(
            f"rolled back to step {one['to']} after loss spikes, "
            f"skipping the data of steps {one['first']} to {one['last']}"
        )
    lines += [event["text"] for event in found["events"]]
    if found["kept_share"] is not None and len(found["launches"]) > 1:
        lines.append(
            f"goodput {found['kept_share']:.0%} (the share of time since the first launch spent on kept steps)"
        )
    for split, record in found["last"].items():
        if "loss" not in record:
            lines.append(eval_line(record))
            continue
        loss = "not finite" if record["loss"] is None else f"{record['loss']:.4f}"
        lines.append(f"{split} loss {loss} at step {record['step']}")
    if best := found["best"]:
        kept = [one["path"] for one in found["checkpoints"] if one.get("step") == best["step"] and not one.get("fault")]
        lines.append(f"best valid loss {best['loss']:.4f} at step {best['step']}: {next(iter(kept), 'not kept')}")
    if found["model_step"] is not None:
        lines.append(
            f"model/ holds step {found['model_step']}{'' if found['finished'] else ', from before the run was resumed'}"
        )
    lines += [line for checkpoint in found["checkpoints"] for line in _checkpoint_lines(checkpoint)]
    return lines + [f"{path}: set aside as damaged" for path in found["set_aside"]]


def _engine(found: dict[str, Any]) -> str:
    ranks = f"{found['ranks']} {found['device']} {'ranks' if found['ranks'] > 1 else 'rank'}"
    return f"{found['env']} on {ranks} in {found['precision']}"
