"""Repeats a run's steps in a temporary folder, and compares them with its records."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trainer_core.errors import UserError
from trainer_core.jobs.tolerances import TOLERANCES
from trainer_core.jobs.trainer import run_job
from trainer_core.launch.job import Job
from trainer_core.launch.topology import Topology
from trainer_core.model.location import with_trained_config
from trainer_core.plugins.observer import Record
from trainer_core.plugins.registry import Registry
from trainer_core.recipe.changes import LENGTHS
from trainer_core.recipe.schema import Recipe
from trainer_core.run.checkpoints.finding import reading
from trainer_core.run.checkpoints.manifest import FILE, Manifest
from trainer_core.run.history import History
from trainer_core.run.records import read_records
from trainer_core.run.run_folder import RunFolder, history_up_to
from trainer_core.run.run_writer import RunWriter
from trainer_core.stores import StorePath, store_path
from trainer_core.stores.bucket import BucketPath
from trainer_core.train.replay import replay_rank
from trainer_core.train.reporter import without_infinities


@dataclass(frozen=True)
class _Leg:
    """Steps up to `last` that were taken under one recipe."""

    recipe: dict[str, Any]
    last: int
    machine: Mapping[str, str] | None
    holds_out: bool
    data: str = field(compare=False)
    """The identity of the training data at the leg's last step."""
    older_encoding: bool
    sources: Sequence[Mapping[str, Any]]


def replay(folder: StorePath, step: int, overrides: Sequence[str], nproc: int | None) -> dict[str, Any]:
    run = RunFolder(folder)
    if (state := run.state()) is None:
        raise UserError(f"{folder} holds no run; name the run_dir of a recipe that was launched")
    recorded = _training_records(folder)
    saved, history = run.standing(), History.from_json(state)
    if not history.periods:
        raise UserError(f"the run in {folder} has no saved history to replay from; launch it again first")
    if not (first := history.first_step) < step <= (last := max([0, *recorded, *saved])):
        raise UserError(
            f"--step {step} is not among the steps that this run has taken; give one from {first + 1} to {last}"
        )
    earlier = [path for number, path in saved.items() if number < step]
    with ExitStack() as held:
        source = earlier[-1] if earlier else state["origin"] and store_path(state["origin"])
        start = held.enter_context(reading(source)) if source else None
        after = start.progress.step if start else 0
        legs = _legs(history, state["launches"], after, step)
        scratch = RunFolder(Path(held.enter_context(tempfile.TemporaryDirectory(prefix="trainer-replay-"))))
        past = history_up_to(start, state).periods if start and earlier else ()
        RunWriter(scratch.path).update(**replace(history, periods=past).to_json())
        if earlier and start:
            _borrow(start, scratch.checkpoint(after))
        origin, known = None if earlier else source, start or run.newest_manifest()
        details, replayed, machines = _take_again(folder, legs, known, origin, scratch, overrides, nproc)
    pairs = [(recorded[number], again) for number, again in replayed.items() if number in recorded]
    reason = _why_not_bits(legs, pairs, machines)
    differs = next((then for then, now in pairs if not _agree(then, now, legs[-1], by_bits=reason is None)), None)
    return {
        "step": step,
        "from_step": after,
        "compared": [then["step"] for then, _ in pairs],
        "exact": reason is None,
        "not_exact_because": reason,
        "matches": differs is None,
        "first_difference": differs and differs["step"],
        "recorded": differs or recorded.get(step),
        "replayed": replayed[differs["step"] if differs else step],
        **{kind: list(map(without_infinities, found)) for kind, found in details.items()},
    }


def _borrow(checkpoint: Manifest, place: StorePath) -> None:
    """Makes the checkpoint appear at `place`, as one of the temporary run's own."""
    place.parent.path.mkdir()
    if not isinstance(source := checkpoint.folder, BucketPath):
        place.path.symlink_to(source.resolve().path)
        return
    try:
        for name in (name for name in checkpoint.files if ".." not in name):
            (source / name).download((place / name).path)
        (place / FILE).put(checkpoint.to_bytes())
    except OSError as error:
        raise UserError(f"cannot copy {source} to {place} ({error}); set TMPDIR to a larger disk") from None


def _legs(history: History, launches: Sequence[Mapping[str, Any]], after: int, step: int) -> list[_Leg]:
    """Splits the steps into legs. A step that several launches trained is attributed to the latest of them."""
    legs: list[_Leg] = []
    for launch in reversed([{"step": 0}, *launches]):
        while step > max(launch["step"], after):
            period = history.at(step)
            train = period.recipe["train"]
            if launch.get("micro_batch"):
                train = train | {"micro_batch": launch["micro_batch"]}
            recipe, holds_out = period.recipe | {"train": train}, period.held_out is not None
            leg = _Leg(
                recipe, step, launch.get("machine"), holds_out, period.data, period.older_encoding, period.sources or ()
            )
            if not legs or replace(leg, last=legs[0].last) != legs[0]:
                legs.insert(0, leg)
            step = max(launch["step"], period.after)
    return legs


def _take_again(
    run: StorePath,
    legs: Sequence[_Leg],
    known: Manifest | None,
    origin: StorePath | None,
    folder: RunFolder,
    overrides: Sequence[str],
    nproc: int | None,
) -> tuple[dict[str, Any], dict[int, Record], list[Mapping[str, str]]]:
    """Replays each leg as one launch in `folder`, with that leg's recipe."""
    machines = []
    for leg in legs:
        values = _quiet(leg.recipe, known)

        def launch(values: dict[str, Any], leg: _Leg = leg) -> Any:
            recipe = Recipe.load(values | {"run_dir": str(folder.path)}, overrides)
            if known is not None:  # a replay from the first step has no checkpoint to tell the config
                config = known.assets / "config.json"
                model = with_trained_config(recipe.model, known.recipe["model"], config)
                recipe = recipe.model_copy(update={"model": model})
            job = Job(
                recipe=recipe,
                start_from=origin,
                allow_change=(*Recipe.model_fields, *LENGTHS, "optimizer.name"),
                stop_at=leg.last,
                saves=leg is not legs[-1],
                replayed=run.resolve(),
                as_stored=True,
                holds_out=leg.holds_out,
                sources=leg.sources,
            )
            return run_job(job, Topology(nproc=nproc), None if job.saves else replay_rank)

        try:
            details = launch(values)
        except UserError as error:  # the backend's options may need more ranks than this replay has
            if not all((problem.key or "").startswith("backends.") for problem in error.problems):
                raise
            details = launch(values | {"backends": {}})
        state = folder.state() or {}
        if History.from_json(state).at(leg.last).data != leg.data:
            if leg.older_encoding:
                raise UserError(
                    f"step {leg.last} was taken by an earlier release, and its data files now give different rows, so "
                    "a replay cannot match. That release encoded some rows wrongly, or the files have been edited "
                    "since; replay the step with that release, or replay one that follows a later checkpoint"
                )
            raise UserError(
                f"step {leg.last} read data that has changed since, so it cannot be replayed; restore that data"
            )
        machines.append(state["launches"][-1]["machine"])
    return details, _training_records(folder.path), machines


def _training_records(folder: StorePath) -> dict[int, Record]:
    return {record["step"]: record for record in read_records(folder) if record.get("kind") == "train"}


def _quiet(recipe: dict[str, Any], known: Manifest | None) -> dict[str, Any]:
    """Returns the recipe changed to log every step, and to use no periodic checkpoints or trackers. Validation stays on
    only if there are callbacks, which may act on its results."""
    registry, validation = Registry(recipe["plugins"]), {"every": 0, "max_samples": 1, "at_start": False}
    if registry.has_callbacks(Recipe.model_validate(recipe)):
        validation = {key: recipe["eval"][key] for key in ("every", "max_samples", "at_start", "generate")}
    observers = {name: name == "metrics" for name in registry.names("observers")}
    model, commits = recipe["model"], known.environment.get("commits", {}) if known else {}
    revision = commits.get(f"{model['path']}@{model.get('revision') or 'main'}", model.get("revision"))
    spikes = recipe["train"].get("spikes")
    return recipe | {
        "model": model | {"revision": revision},
        "train": recipe["train"] | {"max_bad_steps": 10**9, "spikes": spikes and spikes | {"roll_back": False}},
        "eval": validation,
        "checkpoint": {"every": 0, "keep": "all"},
        "log": {},
        "observers": observers,
    }


def _why_not_bits(
    legs: Sequence[_Leg], pairs: Sequence[tuple[Record, Record]], machines: Sequence[Mapping[str, str]]
) -> str | None:
    if not all(leg.recipe["train"].get("exact") for leg in legs):
        return "the run was not exact"
    if not all("fingerprint" in now for _, now in pairs):
        return "this replay is not exact"
    for leg, here in zip(legs, machines, strict=True):
        for name, theirs in (leg.machine or {}).items():
            if here[name] != theirs:
                return f"the run's {name} was {theirs}, and this one is {here[name]}"
    return None


def _agree(then: Record, now: Record, leg: _Leg, by_bits: bool) -> bool:
    if by_bits:
        return all(then.get(key) == now[key] for key in ("fingerprint", "loss", "grad_norm"))
    if then["skipped"] or now["skipped"]:
        return bool(then["skipped"] == now["skipped"])
    allowed = TOLERANCES[leg.recipe["train"]["precision"]]
    same_norm = math.isclose(then["grad_norm"], now["grad_norm"], rel_tol=allowed.grad_norm)
    return same_norm and math.isclose(then["loss"], now["loss"], rel_tol=0, abs_tol=allowed.loss)
