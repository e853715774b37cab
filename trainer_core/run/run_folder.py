"""What a launch may do with a run folder, and how it keeps `run.json`. Needs no torch."""

import json
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import yaml

from indexed_data.syncing import sync
from trainer_core.errors import Problem, UserError
from trainer_core.files import move_into, remove_scratch, unused_name, write_whole
from trainer_core.launch.job import Job, Team
from trainer_core.plugins.observer import Run
from trainer_core.recipe.changes import ending_of, stored_form
from trainer_core.recipe.schema import Recipe
from trainer_core.run import lock, run_state
from trainer_core.run.checkpoints.finding import is_checkpoint, named_checkpoint, newest_whole
from trainer_core.run.checkpoints.manifest import Manifest, step_folders, step_name, step_of
from trainer_core.run.history import History
from trainer_core.run.records import cut_void_records
from trainer_core.stores.addresses import address_of, is_address
from trainer_core.stores.mirror import local_view

MODELS = ("model", "merged")


class RunFolder:
    is_shared = True
    """Whether all ranks work in the same folder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self._written: dict[str, Any] | None = None

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / step_name(step)

    def state(self) -> dict[str, Any] | None:
        """Returns the contents of `run.json`, or None if the folder holds no run."""
        return run_state.read_state(self.path)

    def standing(self) -> dict[int, Path]:
        return run_state.standing_checkpoints(self.path, self._written or self.state())

    def update(self, **changes: Any) -> dict[str, Any]:
        """Only the holder of the lock calls this, so what it wrote last is the truth."""
        self._written = (self._written or self.state() or run_state.new_state()) | changes
        if changes:
            write_whole(self.path / run_state.FILE, json.dumps(self._written, indent=2) + "\n")
        return self._written

    @property
    def launches(self) -> list[dict[str, Any]]:
        return list(self.update()["launches"])

    @property
    def has_model(self) -> bool:
        """Whether the folder has `model/`, and also `merged/` if the run wrote one."""
        return all(map(self._has_folder, MODELS if (self.state() or {}).get("merged") else MODELS[:1]))

    def _has_folder(self, name: str) -> bool:
        return (self.path / name).is_dir()

    def newest_manifest(self) -> Manifest | None:
        """Returns the newest manifest that can be read. The checkpoint's weight files are not verified."""
        return newest_whole(self.standing())[0]

    def check(self, job: Job) -> None:
        """Refuse a folder that this job cannot use, and change nothing."""
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise UserError(Problem(f"{nearest} is not a folder that you can write to; choose another", "run_dir"))
        state = self.state()
        if state is None and (others := sorted(p.name for p in self.path.glob("[!.]*") if p.name != "lost+found")):
            raise UserError(Problem(f"{self.path} holds {others[0]} but no run; choose a new folder", "run_dir"))
        if job.start_from is None or state is None:
            return
        if job.fresh and job.start_from.resolve().is_relative_to(self.path.resolve()):
            raise UserError(f"--fresh would move {job.start_from} away; give the branch another run_dir instead")
        is_known = self.own_step(job.start_from) is not None or _branched_from(state, job.start_from)
        if state["saved"] and not job.fresh and not is_known:
            raise UserError(f"--from starts a new run, and {self.path} holds one; set run_dir to a new folder")

    def check_not_live(self) -> None:
        if lock.is_live(self.path):
            with lock.locked(self.path):
                pass

    @contextmanager
    def opened(self, job: Job, notice: Callable[[str], None]) -> Iterator[dict[str, Any]]:
        """Hold the folder for this job, and yield its state."""
        self.check(job)
        with ExitStack() as held:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                held.enter_context(lock.locked(self.path))
                if job.fresh and (old := self.state()) is not None and old["job"] != job.id:
                    real = self.path.resolve()
                    notice(f"the earlier run is now in {real.rename(unused_name(real.with_name(f'{real.name}.old')))}")
                    real.mkdir()
                    held.enter_context(lock.locked(self.path))
                for parent in (self.path, self.checkpoints, self.path / "snapshots"):
                    remove_scratch(parent)
                self.update(job=job.id)
                self._set_aside()  # an earlier launch may have been killed while it moved files
                if (step := self.step_to_go_back_to(job)) is not None:
                    self._go_back_by_hand(step, notice)
                elif job.start_from and self.own_step(job.start_from) is None and not self.update()["saved"]:
                    self.update(origin=_whole_name(self.origin_of(job, self.update())))
            except OSError as error:
                raise UserError(Problem(f"cannot prepare {self.path}: {error}; choose another", "run_dir")) from None
            yield self.update()

    def own_step(self, path: Path | None) -> int | None:
        """Returns the step if the path names one of this run's checkpoints, even one that no longer exists."""
        is_own = path is not None and path.resolve().parent == self.checkpoints.resolve()
        return step_of(path.resolve()) if path and is_own else None

    def origin_of(self, job: Job, state: dict[str, Any] | None) -> Path:
        """Returns the checkpoint that a branch starts from while it has none of its own.

        Later launches use the same checkpoint as the first one did, for as long as it exists.
        """
        known = state["origin"] if state else None
        if job.start_from is None or (state and _branched_from(state, job.start_from)):
            if is_checkpoint(view := local_view(str(known))):
                return view
            if job.start_from is None:
                raise UserError(f"the run in {self.path} has saved nothing, and {known} is gone; name another --from")
        return named_checkpoint(local_view(job.start_from))

    def step_to_go_back_to(self, job: Job) -> int | None:
        """Returns the step that this job asks to roll back to, or None if it does not ask or that is already done."""
        is_due = job.return_number == returns_made(self._written or self.state()) + 1
        return self.own_step(job.start_from) if is_due else None

    def go_back(self, step: int, history: History, **changes: Any) -> Path:
        """Rolls the run back to `step`, and returns the folder to which everything saved after that step is moved.

        A single write of `run.json` commits the roll-back. If the move is interrupted, the next launch finishes it.
        """
        aside = unused_name(self.path / "abandoned" / f"after-{step_name(step)}")
        changes |= {"finished": False, "saved": any(number <= step for number in self.standing())}
        self.update(**history.to_json(), **changes, setting_aside={"after": step, "name": aside.name})
        self._set_aside()
        return aside

    def _go_back_by_hand(self, step: int, notice: Callable[[str], None]) -> None:
        state = self.update()
        history = history_up_to(Manifest.read(self.checkpoint(step)), state)
        aside = self.go_back(step, history, went_back={"to": step, "count": returns_made(state) + 1})
        moved = f", and what it saved after that is now in {aside}" if aside.exists() else ""
        notice(f"the run goes back to step {step}{moved}")

    def note_saved(self, step: int) -> None:
        first = {} if self.update()["saved"] else {"first_saved": step}
        self.update(saved=True, saved_at=time.time(), **first)

    def note_stop(self) -> None:
        """Records that this launch stopped cleanly. A launch without this record counts as a failure."""
        *earlier, last = self.launches
        self.update(launches=[*earlier, last | {"stopped": True}])

    def _set_aside(self) -> None:
        if (moving := (state := self.update()).get("setting_aside")) is None:
            return
        step, aside = moving["after"], self.path / "abandoned" / moving["name"]
        model_stays = (state.get("model_step") or math.inf) <= step
        later = [path for name in (() if model_stays else MODELS) for path in self.path.glob(name)]
        for parent in (self.path / "snapshots", self.checkpoints):
            later += [path for number, path in reversed(step_folders(parent).items()) if number > step]
        for path in later:
            move_into(path, aside / path.relative_to(self.path))
        self.flush()
        self.update(setting_aside=None, **({} if model_stays else {"model_step": None, "merged": False}))

    def begin(
        self, run: Run, launched: Recipe, history: History, environment: dict[str, dict[str, str]], team: Team | None
    ) -> None:
        """Records a launch that has passed every check. `run` has an earlier recipe if it is repeating steps."""
        write_whole(self.path / "recipe.yaml", yaml.safe_dump(stored_form(launched), sort_keys=False))
        launch = {"time": time.time(), "step": run.start_step, "env": run.recipe.env, **asdict(run.layout)}
        launch |= {"micro_batch": run.recipe.train.micro_batch, **({"nodes": team.nodes} if team else {})}
        launch |= {"machine": environment["machine"], "code": environment["user_code"]}
        cut_void_records(self.path, run.keeps)
        changes = {"launches": [*self.launches, launch], "total_steps": run.total_steps, "ending": ending_of(launched)}
        self.update(**history.to_json(), **changes, finished=False)

    def refresh(self) -> None:
        """Updates the local copy of a run in a bucket. This and the next four methods do nothing for a local run."""

    def flush(self) -> None:
        pass

    def check_held(self) -> None:
        pass

    def hand_in(self, file: Path, step: int) -> None:
        """Uploads this rank's file of a checkpoint."""

    def expect(self, file: Path, size: int, step: int) -> None:
        """Records that some rank has uploaded this file of a checkpoint."""

    def sync_records(self) -> None:
        """Flushes the records to disk, so that a power cut cannot keep a checkpoint and lose the records before it."""
        for path in (*self.path.glob("*.jsonl"), *self.path.glob("tensorboard/**/events.*")):
            sync(path)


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


def _branched_from(state: dict[str, Any], source: Path) -> bool:
    return state["origin"] is not None and Path(state["origin"]).is_relative_to(_whole_name(source))


def _whole_name(path: Path) -> str:
    return address if is_address(address := address_of(path)) else str(path.resolve())
