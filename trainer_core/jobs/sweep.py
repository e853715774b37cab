"""A grid of runs from one recipe. Each point is an ordinary run, in a folder of its own."""

import gc
import json
import math
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from indexed_data.digests import digest_of
from indexed_data.streams import say, tell
from trainer_core.errors import Problem, RunError, UserError, refuse
from trainer_core.jobs.trainer import run_job
from trainer_core.launch.job import Job
from trainer_core.launch.topology import Topology
from trainer_core.recipe.changes import covers, deciding_keys, stored_form
from trainer_core.recipe.schema import Recipe, located
from trainer_core.recipe.secrets import text_without_secrets
from trainer_core.recipe.values import filled_in
from trainer_core.run.records import read_records
from trainer_core.run.run_folder import RunFolder
from trainer_core.stores import store_path

MOST_POINTS = 1000
_DIVERGED = "diverged.json"
_LONGEST_NAME = 160
_CHANGE_THE_LOSS = ("task", "tasks", "model.path", "model.tokenizer")


@dataclass
class Point:
    values: dict[str, str]
    """The swept keys, as they were typed."""
    job: Job
    status: str = "not started"
    """One of `not started`, `stopped`, `finished`, `diverged` or `failed`."""

    @property
    def label(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.values.items())

    def last_records(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the last training record and the last validation record."""
        last = {record.get("split"): record for record in read_records(self.job.folder)}
        return last.get(None, {}), last.get("valid", {})

    def model_record(self) -> dict[str, Any]:
        """Returns the validation record of the step saved as `model/`, or else the last one after step 0."""
        step = (RunFolder(self.job.folder).state() or {}).get("model_step") if self.status == "finished" else None
        found = {one["step"]: one for one in read_records(self.job.folder) if one.get("split") == "valid"}
        found.pop(0, None)
        return found.get(step, found[max(found)]) if found else {}


class Sweep:
    def __init__(self, recipe: str, words: Sequence[str], topology: Topology, allow_change: Sequence[str] = ()) -> None:
        """`words` are overrides, and each that lists values is an axis of the grid."""
        if topology.given_rank is not None or topology.nnodes > 1:
            raise UserError("a sweep starts its own ranks, on one machine; run it without torchrun or srun's tasks")
        self._topology, choices = topology, _choices(words)
        self.keys = [key for key, values in choices.items() if len(values) > 1]
        if not self.keys:
            raise UserError("there is nothing to sweep; list a key's values, as in optimizer.lr=1e-3,3e-3")
        if "run_dir" in self.keys:
            raise UserError(
                Problem("cannot be swept, since each point gets a subfolder of it; give one value", "run_dir")
            )
        if (count := math.prod(map(len, choices.values()))) > MOST_POINTS:
            raise UserError(
                f"the grid has {count:,} points, and a sweep takes up to {MOST_POINTS:,}; list fewer values"
            )
        self.points: list[Point] = []
        problems = _Problems(count)
        for values in product(*choices.values()):
            chosen = dict(zip(choices, values, strict=True))
            swept = {key: text_without_secrets(chosen[key]) for key in self.keys}
            try:
                loaded = Recipe.load(recipe, [f"{key}={value}" for key, value in chosen.items()])
            except UserError as error:
                problems.add(error, swept)
                continue
            folder = loaded.run_dir.rstrip("/") + ("" if "run_dir" in choices else "-sweep")
            self.folder = store_path(filled_in(folder))
            loaded = loaded.model_copy(update={"run_dir": f"{folder}/{_folder_name(swept)}"})
            self.points.append(Point(swept, Job(recipe=loaded, allow_change=tuple(allow_change))))
        refuse(problems)
        refuse(self._repeats())

    def why_not_ranked(self) -> str | None:
        """Returns the reason why the points' validation losses cannot be compared, or None if they can."""
        records = (one.model_record() for one in self.points if one.status == "finished")
        sets = {record.get("data") for record in records if record}
        guessed = ("data", "phases", "seed", "eval.max_samples") if None in sets else ()  # rows that have no digest
        deciding = (*_CHANGE_THE_LOSS, *guessed)
        if keys := [key for key in self.keys if any(covers([key], one) or covers([one], key) for one in deciding)]:
            return f"{' and '.join(keys)} may change what the validation loss measures"
        return "the points were validated on different rows" if len(sets) > 1 else None

    def check(self) -> None:
        """Runs a launch's checks on every point, and sets each point's status from its run folder."""
        if RunFolder(self.folder).state() is not None:
            raise UserError(Problem(f"{self.folder} holds a run, not a sweep; choose another folder", "run_dir"))
        problems, diverged = _Problems(len(self.points)), self._diverged()
        for point in self.points:
            try:
                with located(point.job.recipe):
                    has_finished = run_job(point.job, self._topology, check_only=True) is not None
            except UserError as error:
                problems.add(error, point.values)
                continue
            if has_finished:
                point.status = "finished"
            elif RunFolder(point.job.folder).state() is not None:
                point.status = "diverged" if diverged.get(point.job.folder.name) == _identity(point) else "stopped"
        refuse(problems)

    def run(self, stop_time: float | None = None) -> int | None:
        """Trains the unfinished points in turn. Returns the signal that stopped the sweep, if one did."""
        for number, point in enumerate(self.points, 1):
            is_over = point.status in ("finished", "diverged")
            if not is_over and stop_time is not None and time.time() >= stop_time:
                break
            outcome = f" has {point.status}" if is_over else ""
            say(f"\nPoint {number} of {len(self.points)}: {point.label}{outcome}", flush=True)
            if not is_over and (signal := self._train(point, stop_time)):
                return signal
        return None

    def _train(self, point: Point, stop_time: float | None) -> int | None:
        point.status = "stopped"
        try:
            with located(point.job.recipe):
                result = run_job(replace(point.job, stop_time=stop_time), self._topology)
        except (RunError, UserError) as error:
            tell(f"error: {point.label}: {error}")
            point.status = "diverged" if isinstance(error, RunError) and _has_diverged(point) else "failed"
            if point.status == "diverged":  # it would diverge again, whereas a failure may be temporary
                marks = self._diverged() | {point.job.folder.name: _identity(point)}
                (self.folder / _DIVERGED).put(f"{json.dumps(marks, indent=2)}\n".encode())
            return None
        finally:
            _release_memory()
        point.status = "finished" if result.finished else "stopped"
        signal: int | None = result.signal
        return signal

    def _diverged(self) -> dict[str, str]:
        """Reads which points have diverged. If the file is lost, those points are simply trained again."""
        try:
            return dict(json.loads((self.folder / _DIVERGED).read()))
        except (OSError, ValueError, TypeError):
            return {}

    def _repeats(self) -> Iterator[Problem]:
        seen: dict[str, Point] = {}
        for point in self.points:
            settings = json.dumps(point.job.recipe.model_dump(mode="json", exclude={"run_dir"}), sort_keys=True)
            if (first := seen.setdefault(settings, point)) is not point:
                yield Problem(f"{first.label} and {point.label} are the same run; list each value once")
                return


class _Problems:
    """Collects each problem once, and names the points that have it unless all of them do."""

    def __init__(self, points: int) -> None:
        self._points = points
        self._found: dict[Problem, list[dict[str, str]]] = {}

    def add(self, error: UserError, values: dict[str, str]) -> None:
        for problem in error.problems:
            self._found.setdefault(problem, []).append(values)

    def __iter__(self) -> Iterator[Problem]:
        for problem, (first, *others) in self._found.items():
            shared = [pair for pair in first.items() if all(pair in other.items() for other in others)]
            where = " ".join(f"{key}={value}" for key, value in shared or first.items())
            is_everywhere = 1 + len(others) == self._points
            yield problem if is_everywhere else replace(problem, message=f"{problem.message} (with {where})")


def _choices(words: Sequence[str]) -> dict[str, list[str]]:
    choices: dict[str, list[str]] = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals:
            raise UserError(f"cannot read {word!r}; write KEY=A,B,C, as in optimizer.lr=1e-3,3e-3")
        if key in choices:
            raise UserError(Problem("is given twice; list all its values in one place", key))
        choices[key] = _split(text)
        if len(choices[key]) > 1 and not all(choices[key]):
            raise UserError(Problem(f"{text} has an empty value; remove a comma, or write null", key))
    return choices


def _split(text: str) -> list[str]:
    """Splits the text at the commas that are outside brackets and quotes."""
    values, depth = [""], 0
    for token in re.findall(r""""(?:[^"\\]|\\.)*"|(?<!\w)'[^']*'|.""", text, re.S):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values]


def _folder_name(values: dict[str, str]) -> str:
    """Returns a point's folder name, which does not depend on the order in which the keys were typed."""
    pairs = sorted(values.items())
    name = ",".join("=".join(re.sub(r"[^\w.+%-]", "_", part, flags=re.A) for part in pair) for pair in pairs)
    is_faithful = name == ",".join(map("=".join, pairs)) and len(name) <= _LONGEST_NAME
    return name if is_faithful else f"{name[:_LONGEST_NAME]}-{digest_of(pairs)[:8]}"


def _identity(point: Point) -> str:
    return digest_of([deciding_keys(stored_form(point.job.recipe)), point.job.recipe.train.max_bad_steps])


def _has_diverged(point: Point) -> bool:
    """Whether the run ended because consecutive steps, or its final validation loss, were not finite."""
    folder, (train, valid) = point.job.folder, point.last_records()
    last, total = train.get("step", 0), (RunFolder(folder).state() or {}).get("total_steps")
    skipped = {record["step"] for record in read_records(folder) if record.get("skipped")}
    in_a_row = 1 if last == total else point.job.recipe.train.max_bad_steps
    gave_up = all(last - back in skipped for back in range(in_a_row))
    return gave_up or (bool(valid) and valid["step"] == total and valid["loss"] is None)


def _release_memory() -> None:
    """Frees the previous point's memory, since a run with one rank trains in this process."""
    from trainer_core.launch.memory import reset_peak_memory

    gc.collect()
    reset_peak_memory()
