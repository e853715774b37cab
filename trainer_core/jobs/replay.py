"""Takes a run's steps again, in a folder of its own, and compares them with its records."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer_core.errors import UserError
from trainer_core.jobs.trainer import run_job
from trainer_core.loop.replay import replay_rank
from trainer_core.loop.reporter import without_infinities
from trainer_core.models.location import with_trained_config
from trainer_core.plugins.observer import Record
from trainer_core.plugins.registry import Registry
from trainer_core.processes.job import Job
from trainer_core.processes.topology import Topology
from trainer_core.recipe.changes import deciding_keys
from trainer_core.recipe.schema import Recipe
from trainer_core.recipe.yaml_files import load_yaml, read_limited
from trainer_core.startup.tolerances import TOLERANCES
from trainer_core.storage.checkpoints.finding import reading
from trainer_core.storage.checkpoints.manifest import ASSETS, Manifest, step_folders
from trainer_core.storage.records import read_records
from trainer_core.storage.run_folder import RunFolder
from trainer_core.stores.mirror import local_view


@dataclass(frozen=True)
class _Leg:
    """Steps up to `last` that were taken under one recipe."""

    recipe: dict[str, Any]
    last: int
    machine: Mapping[str, str] | None


def replay(folder: Path, step: int, overrides: Sequence[str], nproc: int | None) -> dict[str, Any]:
    run = RunFolder(folder)
    if (state := run.state()) is None:
        raise UserError(f"{folder} holds no run; name the run_dir of a recipe that was launched")
    recorded = {record["step"]: record for record in read_records(folder) if record.get("kind") == "train"}
    saved = step_folders(run.checkpoints)
    first = min((launch["step"] for launch in state["launches"]), default=0) if state["origin"] else 0
    if not first < step <= (last := max([0, *recorded, *saved])):
        raise UserError(
            f"--step {step} is not among the steps that this run has taken; give one from {first + 1} to {last}"
        )
    earlier = [path for number, path in saved.items() if number < step]
    with ExitStack() as held:
        source = earlier[-1] if earlier else state["origin"] and local_view(state["origin"])
        start = held.enter_context(reading(source)) if source else None
        after = start.progress.step if start else 0
        legs = _legs(run, state["launches"], after, step)
        scratch = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="trainer-replay-")))
        details, replayed, machines = _take_again(
            legs, start or run.newest_manifest(), source, scratch, overrides, nproc
        )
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


def _legs(run: RunFolder, launches: Sequence[Mapping[str, Any]], after: int, step: int) -> list[_Leg]:
    """A launch's steps stand up to the first one that a later launch took again."""
    legs: list[_Leg] = []
    for number, launch in reversed(list(enumerate(launches or [{"step": 0}], 1))):
        if launch["step"] >= step:
            continue
        # Folders of earlier releases have the last launch's recipe alone.
        file = next((path for path in (run.recipe_of_launch(number), run.path / "recipe.yaml") if path.is_file()), None)
        if file is None:
            raise UserError(f"{run.path} has lost its recipe.yaml; restore it")
        recipe = load_yaml(read_limited(file), str(file))
        recipe["data"].setdefault("row_version", 1)
        recipe["data"].setdefault("bos", False)
        recipe["model"].setdefault("build_version", 1)
        passed_over = (f"{one['first']}-{one['last']}" for one in (run.state() or {}).get("roll_backs", ()))
        recipe["train"]["skip_steps"] += passed_over
        leg = _Leg(recipe, step, launch.get("machine"))
        if not legs or (deciding_keys(recipe), leg.machine) != (deciding_keys(legs[0].recipe), legs[0].machine):
            legs.insert(0, leg)
        if (step := launch["step"]) <= after:
            break
    return legs


def _take_again(
    legs: Sequence[_Leg],
    known: Manifest | None,
    source: Path | None,
    scratch: Path,
    overrides: Sequence[str],
    nproc: int | None,
) -> tuple[dict[str, Any], dict[int, Record], list[Mapping[str, str]]]:
    replayed: dict[int, Record] = {}
    machines = []
    for number, leg in enumerate(legs):
        values, folder = _quiet(leg.recipe, known), RunFolder(scratch / str(number))

        def launch(
            values: dict[str, Any], folder: RunFolder = folder, leg: _Leg = leg, source: Path | None = source
        ) -> Any:
            recipe = Recipe.load(values | {"run_dir": str(folder.path)}, overrides)
            if known is not None:  # a replay from the first step has no checkpoint to tell the config
                config = known.folder / ASSETS / "config.json"
                model = with_trained_config(recipe.model, known.recipe["model"], config)
                recipe = recipe.model_copy(update={"model": model})
            job = Job(recipe=recipe, start_from=source, stop_at=leg.last, saves=leg is not legs[-1], as_stored=True)
            return run_job(job, Topology(nproc=nproc), None if job.saves else replay_rank)

        try:
            details = launch(values)
        except UserError as error:  # such as shards of eight ranks, asked of one
            if not all((problem.key or "").startswith("backends.") for problem in error.problems):
                raise
            details = launch(values | {"backends": {}})
        replayed |= {record["step"]: record for record in read_records(folder.path) if record["kind"] == "train"}
        machines.append((folder.state() or {})["launches"][-1]["machine"])
        source = folder.checkpoint(leg.last)
    return details, replayed, machines


def _quiet(recipe: dict[str, Any], known: Manifest | None) -> dict[str, Any]:
    """With every step recorded, and nothing evaluated, saved or sent."""
    observers = {name: name == "metrics" for name in Registry(recipe["plugins"]).names("observers")}
    model, commits = recipe["model"], known.environment.get("commits", {}) if known else {}
    revision = commits.get(f"{model['path']}@{model.get('revision') or 'main'}", model.get("revision"))
    return recipe | {
        "model": model | {"revision": revision},
        "train": recipe["train"] | {"max_bad_steps": 10**9},
        "eval": {"every": 0, "max_samples": 1},
        "checkpoint": {"every": 0},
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
