"""The events that are marked on a run's charts: phases, recipe changes, resumes, rollbacks and skipped steps."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from trainer_core.cli.report_page.curves import Records
from trainer_core.cli.report_page.settings import as_text
from trainer_core.recipe.changes import deciding_keys, stored_form
from trainer_core.run.history import History, Period
from trainer_core.run.launches import node_events

_MOST_SKIPS = 200
Mark = dict[str, Any]
"""Has a `kind`, a `step` and a `text`. A phase or change also has a short `label`, and a list of `changes`."""


def marks_of(state: Mapping[str, Any], history: History, records: Records) -> list[Mark]:
    marks = [
        *_periods(history, records.last_step),
        *_resumes(state["launches"]),
        *_roll_backs(history),
        *_skips(records),
    ]
    marks.sort(key=lambda mark: mark["step"])
    return [mark | {"tokens": int(records.tokens_at(mark["step"]))} for mark in marks]


def engine_of(launch: Mapping[str, Any]) -> str:
    ranks = f"{launch['ranks']} {launch['device']} {'rank' if launch['ranks'] == 1 else 'ranks'}"
    return f"{launch['env']}, {ranks}, {launch['precision']}"


def _periods(history: History, last_step: int) -> Iterator[Mark]:
    for before, period in pairwise(history.periods):
        # The history also lists the periods that the run has yet to reach.
        if period.after > last_step or (period.after == last_step and not period.by_hand):
            return
        if period.cause == "branch":
            label, event = "branch", "This run branched from another"
        elif period.cause == "phase":
            label, event = f"phase {period.phase}", f"Phase {period.phase} began"
        else:
            label, event = "change", "The run was relaunched with changes"
        mark = {"kind": "change" if period.by_hand else "phase", "step": period.after, "label": label}
        yield mark | {"text": f"{event} after step {period.after:,}", "changes": _changes(before, period)}


def _changes(before: Period, now: Period) -> list[str]:
    old, new = (
        {key: as_text(value) for key, value in deciding_keys(stored_form(period.in_force())).items()}
        for period in (before, now)
    )
    values = {key: (old.get(key, as_text(None)), new.get(key, as_text(None))) for key in new | old}
    changed = {key: (was, value) for key, (was, value) in values.items() if was != value}
    changes = [f"{key} {was} → {value}" for key, (was, value) in changed.items()]
    if now.has_other_data(before, changed):
        changes.append("the training data changed")
    if before.held_out and now.held_out and before.held_out.digest != now.held_out.digest:
        changes.append("the validation set changed")
    if before.recipe.get("phases", []) != now.recipe.get("phases", []):
        changes.append("the list of phases changed")
    return changes


def _resumes(launches: Sequence[Mapping[str, Any]]) -> Iterator[Mark]:
    for before, after in pairwise(launches):
        step, has_moved = after["step"], engine_of(before) != engine_of(after)
        text = f"Resumed after step {step:,}" + (f" on {engine_of(after)}" if has_moved else "")
        nodes = [
            {"kind": event["kind"], "step": step, "text": event["text"][:1].upper() + event["text"][1:]}
            for event in node_events([before, after])
        ]
        yield from nodes or [{"kind": "engine" if has_moved else "resume", "step": step, "text": text}]


def _roll_backs(history: History) -> Iterator[Mark]:
    for one in history.roll_backs:
        steps = f"step {one.first:,}" if one.first == one.last else f"steps {one.first:,} to {one.last:,}"
        text = f"Rolled back to step {one.to:,} after loss or gradient spikes, and skipped {steps}"
        yield {"kind": "back", "step": one.to, "text": text}


def _skips(records: Records) -> Iterator[Mark]:
    # One mark stands for each stretch of the run, so that a lone skip is not lost among a burst of them.
    stretches = records.skipped_steps * _MOST_SKIPS // max(records.last_step, 1)
    _, firsts, counts = np.unique(stretches, return_index=True, return_counts=True)
    for step, count in zip(records.skipped_steps[firsts].tolist(), counts.tolist(), strict=True):
        more = f" and {count - 1:,} more soon after it" if count > 1 else ""
        yield {"kind": "skip", "step": step, "text": f"Skipped step {step:,}{more}"}
