"""Gathers what the report shows, and joins it with its script and style in one file."""

import base64
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, pairwise
from pathlib import Path
from string import Template
from typing import Any

import yaml

from trainer_core.cli.report_page.answers import sampled_answers
from trainer_core.cli.report_page.curves import curves_of, held_out_sets, read_table
from trainer_core.errors import UserError
from trainer_core.recipe.changes import flattened
from trainer_core.recipe.secrets import without_secrets
from trainer_core.recipe.yaml_files import load_yaml, read_limited
from trainer_core.run import lock
from trainer_core.run.launches import kept_share, node_events
from trainer_core.run.run_folder import RunFolder

_ASSETS = Path(__file__).parent


def report_page(folders: Sequence[Path]) -> str:
    known: dict[str, list[str]] = {}
    recipes = [_recipe_of(folder) for folder in folders]
    tables = [read_table(folder) for folder in folders]
    sets = [held_out_sets(table, _data_keys(recipe)) for table, recipe in zip(tables, recipes, strict=True)]
    for split, digest in dict.fromkeys(chain(*sets)):
        known.setdefault(split, []).append(digest)

    def which(split: str, digest: str) -> str:
        return f", set {known[split].index(digest) + 1}" if len(known[split]) > 1 else ""

    runs = [
        _describe(folder, name, curves_of(table, {(key[0], which(*key)): rows for key, rows in own.items()}))
        for folder, name, table, own in zip(folders, _names(folders), tables, sets, strict=True)
    ]
    keys = dict.fromkeys(key for recipe in recipes for key in recipe if key != "run_dir")
    settings = [[key, [recipe.get(key, "") for recipe in recipes]] for key in keys]
    # With no `<` in the data, nothing in it can end its element.
    data = json.dumps({"runs": runs, "settings": settings}, separators=(",", ":")).replace("<", "\\u003c")
    script, style, page = ((_ASSETS / name).read_text("utf-8") for name in ("page.js", "page.css", "page.html"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return Template(page).substitute(data=data, script=script, style=style, script_digest=digest)


def _data_keys(recipe: Mapping[str, str]) -> str:
    """What decides the held-out rows, for a run that has not recorded their digest."""
    deciding = ("task", "seed", "data.", "model.tokenizer", "model.path", "eval.max_samples")
    return str({key: value for key, value in recipe.items() if key.startswith(deciding)})


def _names(folders: Sequence[Path]) -> list[str]:
    short = [folder.resolve().name for folder in folders]
    return [name if short.count(name) == 1 else str(folder) for name, folder in zip(short, folders, strict=True)]


def _describe(folder: Path, name: str, found: dict[str, Any]) -> dict[str, Any]:
    if (state := RunFolder(folder).state()) is None:
        inner = sorted(str(path.parent) for path in folder.glob("*/run.json"))
        fix = f"did you mean {' '.join(inner)}?" if inner else "name the run_dir of a recipe that was launched"
        raise UserError(f"{folder} holds no run; {fix}")
    launches, newest = state["launches"], RunFolder(folder).newest_manifest()
    skips = [{"kind": "skip", "step": step, "text": f"step {step:,} skipped"} for step in found.pop("skipped_steps")]
    return found | {
        "name": name,
        "status": "running" if lock.is_live(folder) else "finished" if state["finished"] else "stopped",
        "total_steps": state["total_steps"],
        "engine": _engine(launches[-1]) if launches else "",
        "answers": sampled_answers(folder),
        "kept": kept_share(state, newest.progress.seconds) if newest else None,
        "marks": [*_resumes(launches), *_roll_backs(state), *skips],
    }


def _engine(launch: Mapping[str, Any]) -> str:
    return f"{launch['env']}, {launch['ranks']} {launch['device']}, {launch['precision']}"


def _resumes(launches: Sequence[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
    for before, after in pairwise(launches):
        changed = _engine(before) != _engine(after)
        text = f"resumed after step {after['step']:,}" + (f" on {_engine(after)}" if changed else "")
        resume = {"kind": "engine" if changed else "resume", "step": after["step"], "text": text}
        yield from list(node_events([before, after])) or [resume]


def _roll_backs(state: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for one in state.get("roll_backs", ()):
        text = f"went back to step {one['to']:,} after spikes, and passed over {one['first']:,} to {one['last']:,}"
        yield {"kind": "back", "step": one["to"], "text": text}


def _recipe_of(folder: Path) -> dict[str, str]:
    path = folder / "recipe.yaml"
    try:
        recipe = without_secrets(load_yaml(read_limited(path), str(path))) if path.exists() else {}
        values = dict(flattened(recipe))
    except (yaml.YAMLError, AttributeError):
        raise UserError(f"{path} is not the recipe that the run wrote; mend it, or move it away") from None
    return {key: v if isinstance(v, str) else json.dumps(v, default=str) for key, v in values.items()}
