"""Gathers what the report shows, and joins it with its scripts and style in one HTML file."""

import base64
import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from trainer_core.cli.report_page.answers import sampled_answers
from trainer_core.cli.report_page.charts import Charts, first_and_last, reading, training_losses
from trainer_core.cli.report_page.curves import Records, column
from trainer_core.cli.report_page.held_out import HeldOutSet, explained_sets, held_out_sets, number_sets
from trainer_core.cli.report_page.marks import engine_of, marks_of
from trainer_core.cli.report_page.settings import compared, stored_recipe
from trainer_core.errors import UserError
from trainer_core.run import lock
from trainer_core.run.history import History
from trainer_core.run.launches import kept_share
from trainer_core.run.run_folder import RunFolder
from trainer_core.stores import StorePath

_ASSETS = Path(__file__).parent
_SCRIPTS = ("elements.js", "chart.js", "page.js")


def report_page(folders: Sequence[StorePath]) -> str:
    # With no `<` in the data, nothing in it can end its element.
    data = json.dumps(_contents(folders), separators=(",", ":")).replace("<", "\\u003c")
    style, page, *scripts = ((_ASSETS / name).read_text("utf-8") for name in ("page.css", "page.html", *_SCRIPTS))
    script = "\n".join(scripts)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return Template(page).substitute(data=data, script=script, style=style, script_digest=digest)


def _contents(folders: Sequence[StorePath]) -> dict[str, Any]:
    states = [_state_of(folder) for folder in folders]
    histories = [History.from_json(state) for state in states]
    recipes = [stored_recipe(folder) for folder in folders]
    records = [Records(folder) for folder in folders]
    sets = list(map(held_out_sets, records, histories, recipes))
    number_sets([one for own in sets for one in own])
    charts, runs = Charts(), []
    for run, (folder, name) in enumerate(zip(folders, _names(folders), strict=True)):
        charts.add_run(run, records[run], sets[run])
        details = {"marks": marks_of(states[run], histories[run], records[run]), "answers": sampled_answers(folder)}
        runs.append({"name": name, **_summary(folder, states[run], records[run], sets[run]), **details})
    contents = {"runs": runs, "sets": explained_sets(sets), "groups": charts.groups(), "scores": charts.scores()}
    return contents | compared(recipes)


def _state_of(folder: StorePath) -> dict[str, Any]:
    if (state := RunFolder(folder).state()) is None:
        inner = [str(folder / name) for name in folder.names() if (folder / name / "run.json").is_file()]
        fix = f"did you mean {' '.join(inner)}?" if inner else "name the run_dir of a recipe that you have launched"
        raise UserError(f"{folder} is not a run folder; {fix}")
    return state


def _names(folders: Sequence[StorePath]) -> list[str]:
    short = [folder.resolve().name for folder in folders]
    return [name if short.count(name) == 1 else str(folder) for name, folder in zip(short, folders, strict=True)]


def _summary(
    folder: StorePath, state: Mapping[str, Any], records: Records, sets: Sequence[HeldOutSet]
) -> dict[str, Any]:
    newest = RunFolder(folder).newest_manifest()
    return {
        "status": "running" if lock.is_live(folder) else "finished" if state["finished"] else "stopped",
        "step": records.last_step,
        "total_steps": state["total_steps"],
        "tokens": int(records.tokens_at(records.last_step)),
        "skipped": len(records.skipped_steps),
        "engine": engine_of(state["launches"][-1]) if state["launches"] else "",
        "goodput": kept_share(state, newest.progress.seconds) if newest else None,
        "training_loss": first_and_last(records.train, training_losses(records)),
        "validations": [_validation_summary(one) for one in sets if one.split == "valid"],
    }


def _validation_summary(held_out: HeldOutSet) -> dict[str, Any]:
    losses = column(held_out.rows, "loss")
    # Unlike other values, a loss that is not finite is shown: it means that the run has diverged.
    ends = [reading(held_out.rows, losses, place) for place in dict.fromkeys([0, len(losses) - 1])]
    lowest = int(np.argmin(np.where(np.isfinite(losses), losses, np.inf)))
    return {"set": held_out.number, "ends": ends, "best": reading(held_out.rows, losses, lowest)}
