"""What a run folder holds, and what a launch may do with it. Needs no torch."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainer_core.errors import Problem, UserError
from trainer_core.launch.job import Job
from trainer_core.run import lock, run_state
from trainer_core.run.checkpoints.finding import is_checkpoint, named_checkpoint, newest_whole
from trainer_core.run.checkpoints.manifest import Manifest, step_name, step_of
from trainer_core.run.history import History
from trainer_core.stores import Location, StorePath, store_path

MODELS = ("model", "merged")


class RunFolder:
    """A run folder as anyone may read it. `RunWriter` changes it."""

    def __init__(self, location: Location) -> None:
        self.path = store_path(location)
        self.checkpoints = self.path / "checkpoints"

    def checkpoint(self, step: int) -> StorePath:
        return self.checkpoints / step_name(step)

    def state(self) -> dict[str, Any] | None:
        """Returns the contents of `run.json`, or None if the folder holds no run."""
        return run_state.read_state(self.path)

    def standing(self) -> dict[int, StorePath]:
        return run_state.standing_checkpoints(self.path, self.state())

    @property
    def has_model(self) -> bool:
        """Whether the folder has `model/`, and also `merged/` if the run wrote one."""
        return all(
            (self.path / name).exists() for name in (MODELS if (self.state() or {}).get("merged") else MODELS[:1])
        )

    def newest_manifest(self) -> Manifest | None:
        """Returns the newest manifest that can be read. The checkpoint's weight files are not verified."""
        return newest_whole(self.standing())[0]

    def check(self, job: Job) -> None:
        """Refuse a folder that this job cannot use, and change nothing."""
        if self.path.is_local:
            nearest = next(path for path in (self.path.path, *self.path.path.absolute().parents) if path.exists())
            if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
                raise UserError(Problem(f"{nearest} is not a folder that you can write to; choose another", "run_dir"))
        elif job.fresh:
            raise UserError("--fresh moves a run aside, which a bucket cannot do; give run_dir a new URL")
        others = [name for name in self.path.names() if not name.startswith(".") and name != "lost+found"]
        if (state := self.state()) is None and others:
            raise UserError(Problem(f"{self.path} holds {others[0]!r} but no run; choose a new folder", "run_dir"))
        if job.start_from is None or state is None:
            return
        if job.fresh and job.start_from.resolve().path.is_relative_to(self.path.resolve().path):
            raise UserError(f"--fresh would move {job.start_from} away; give the branch another run_dir instead")
        is_known = self.own_step(job.start_from) is not None or _branched_from(state, job.start_from)
        if state["saved"] and not job.fresh and not is_known:
            raise UserError(f"--from starts a new run, and {self.path} holds one; set run_dir to a new folder")

    def check_not_live(self) -> None:
        """In a bucket this does nothing, because only taking the lease tells whether its holder is alive."""
        if self.path.is_local and lock.is_live(self.path):
            with lock.locked(self.path.path):
                pass

    def own_step(self, path: StorePath | None) -> int | None:
        """Returns the step if the path names one of this run's checkpoints, even one that no longer exists."""
        is_own = path is not None and path.resolve().parent == self.checkpoints.resolve()
        return step_of(path.resolve()) if path and is_own else None

    def origin_of(self, job: Job, state: dict[str, Any] | None) -> StorePath:
        """Returns the checkpoint that a branch starts from while it has none of its own.

        Later launches use the same checkpoint as the first one did, for as long as it exists.
        """
        known = state["origin"] if state else None
        if job.start_from is None or (state and _branched_from(state, job.start_from)):
            if is_checkpoint(origin := store_path(str(known))):
                return origin
            if job.start_from is None:
                raise UserError(f"the run in {self.path} has saved nothing, and {known} is gone; name another --from")
        return named_checkpoint(job.start_from)

    def step_to_go_back_to(self, job: Job) -> int | None:
        """Returns the step that this job asks to roll back to, or None if it does not ask or that is already done."""
        is_due = job.return_number == returns_made(self.state()) + 1
        return self.own_step(job.start_from) if is_due else None


def returns_made(state: dict[str, Any] | None) -> int:
    """Returns how many times the user has rolled the run back with `--from`."""
    return int(state["went_back"]["count"]) if state and state.get("went_back") else 0


def history_with(manifest: Manifest, state: dict[str, Any]) -> History:
    """Returns the run's history, or the checkpoint's if the two disagree, as for one restored from `abandoned/`."""
    history = History.from_json(state)
    is_migrated = manifest.period.held_out is None and any(one.held_out is None for one in history.periods)
    if is_migrated or history.begun(manifest.progress.step, manifest.history) == manifest.history.periods:
        return history
    return manifest.history if history.periods else replace(history, periods=manifest.history.periods)


def history_up_to(manifest: Manifest, state: dict[str, Any]) -> History:
    """Returns the history as it was when the checkpoint was saved, without the later roll-backs after spikes."""
    history, step = history_with(manifest, state), manifest.progress.step
    return History(history.begun(step, manifest.history), tuple(one for one in history.roll_backs if one.first <= step))


def _branched_from(state: dict[str, Any], source: StorePath) -> bool:
    return state["origin"] is not None and Path(state["origin"]).is_relative_to(source.resolve().path)
