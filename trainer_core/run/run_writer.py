"""How a launch holds its run folder and writes to it, on a disk or in a bucket. Needs no torch."""

import json
import math
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from indexed_data.syncing import sync
from trainer_core.errors import Problem, RunError, UserError
from trainer_core.files import SCRATCH_PREFIX, publish, remove_scratch, unused_name, write_whole
from trainer_core.launch.job import Job, Team
from trainer_core.plugins.observer import Run
from trainer_core.prefetch import for_each, in_background
from trainer_core.recipe.changes import ending_of, stored_form
from trainer_core.recipe.schema import Recipe
from trainer_core.run import lock, run_state
from trainer_core.run.checkpoints.manifest import FILE, Manifest, step_folders, step_name
from trainer_core.run.history import History
from trainer_core.run.mirror import Mirror, join_parts
from trainer_core.run.records import cut_void_records
from trainer_core.run.run_folder import MODELS, RunFolder, history_up_to, returns_made
from trainer_core.stores import Location, StorePath
from trainer_core.stores.bucket import BucketPath
from trainer_core.stores.client import giving_up_after
from trainer_core.stores.lease import Lease
from trainer_core.stores.scratch import cache_error

_OF_OTHER_RANKS = re.compile(r"logs/(rank-[1-9]\d*\.log|trace-.*)")


class RunWriter(RunFolder):
    """Rank 0 calls `opened`, and the other ranks `joined`. They write only their own parts of checkpoints and logs."""

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self.local = self.path.path
        """The local folder for the run's records, which is the run folder itself unless that is in a bucket."""
        self._lease: Lease | None = None
        self._mirror: Mirror | None = None
        self._written: dict[str, Any] | None = None
        self._updating = threading.Lock()
        self._moving: Future[None] | None = None

    def state(self) -> dict[str, Any] | None:
        """Only the folder's holder writes `run.json`, so what it wrote last is the truth."""
        return self._written or super().state()

    def update(self, **changes: Any) -> dict[str, Any]:
        with self._updating:
            self._written = (self.state() or run_state.new_state()) | changes
            if changes:
                self._put(self.path / run_state.FILE, f"{json.dumps(self._written, indent=2)}\n".encode())
            return self._written

    @property
    def launches(self) -> list[dict[str, Any]]:
        return list((self.state() or {})["launches"])

    @contextmanager
    def opened(self, job: Job, notice: Callable[[str], None]) -> Iterator[dict[str, Any]]:
        """Holds the folder for this job, and yields its state."""
        self.check(job)
        with ExitStack() as held:
            try:
                if self.path.is_local:
                    self._lock(job, notice, held)
                if job.team or not self.path.is_local:
                    self._lease = Lease(self.path, *(("elastic", job.team.turn) if job.team else (job.id, 0)))
                    held.enter_context(self._lease.held())
                self._clean_up()
                self.update(job=job.id)
                if (step := self.step_to_go_back_to(job)) is not None:
                    self._set_aside()  # an earlier launch may have been killed while it moved files
                    self._go_back_by_hand(step, notice)
                elif job.start_from and self.own_step(job.start_from) is None and not self.update()["saved"]:
                    self.update(origin=str(self.origin_of(job, self.update()).resolve()))
                if isinstance(self.path, BucketPath):
                    mirror = held.enter_context(self._mirrored(self.path))
                    mirror.download(lambda name: not _OF_OTHER_RANKS.fullmatch(name))
                    self._moving = in_background(self._set_aside)  # a bucket has to copy what it moves
                else:
                    self._set_aside()
            except OSError as error:
                raise UserError(Problem(f"cannot prepare {self.path}: {error}; choose another", "run_dir")) from None
            yield self.update()
            self.finish_moving()

    @contextmanager
    def joined(self, rank: int) -> Iterator[None]:
        with ExitStack() as held:
            if isinstance(self.path, BucketPath):
                held.enter_context(self._mirrored(self.path)).fetch(f"logs/rank-{rank}.log")
            yield

    def _lock(self, job: Job, notice: Callable[[str], None], held: ExitStack) -> None:
        self.local.mkdir(parents=True, exist_ok=True)
        held.enter_context(lock.locked(self.local, has_lease=bool(job.team)))
        if job.fresh and (old := self.state()) is not None and old["job"] != job.id:
            real = self.local.resolve()
            notice(f"the earlier run is now in {real.rename(unused_name(real.with_name(f'{real.name}.old')))}")
            real.mkdir()
            held.enter_context(lock.locked(self.local))

    def _clean_up(self) -> None:
        """Removes what a killed launch has left half-written."""
        if isinstance(self.path, BucketPath):
            self.path.abort_uploads()
            folders, finished = step_folders(self.checkpoints, unfinished=True), step_folders(self.checkpoints)
            for_each(lambda step: folders[step].delete(), folders.keys() - finished.keys())
            return
        for parent in (self.local, self.checkpoints.path, self.local / "snapshots"):
            remove_scratch(parent)
        join_parts(self.path)

    @contextmanager
    def _mirrored(self, folder: BucketPath) -> Iterator[Mirror]:
        self._mirror = Mirror(folder, self._put)
        self.local = self._mirror.local
        try:
            yield self._mirror
        except BaseException as error:
            with suppress(RunError, UserError, OSError), giving_up_after(5):  # the store itself may be what failed
                self._mirror.upload()
            if isinstance(error, Exception):
                self._mirror.check()
            if isinstance(error, RunError | OSError) and shutil.disk_usage(self.local).free < 1 << 16:
                raise cache_error("No space left on device") from None
            raise
        self._mirror.upload(is_last=True)

    def _put(self, file: StorePath, content: bytes) -> None:
        if self._lease:
            self._lease.put(file, content)
        else:
            file.put(content)

    def confirm_lease(self) -> None:
        """Raises RunError if another job has taken over the folder. Call it before deleting or replacing anything."""
        if self._lease:
            self._lease.confirm()

    def check_held(self) -> None:
        """Like `confirm_lease`, but it never waits for the store."""
        if self._lease and self._lease.is_lost:
            self._lease.confirm()

    @contextmanager
    def writing(self, folder: StorePath, replaces: bool = True) -> Iterator[Path]:
        with folder.writing(replaces, self._put) as scratch:
            yield scratch
            self.confirm_lease()

    def go_back(self, step: int, history: History, **changes: Any) -> StorePath:
        """Rolls the run back to `step`, and returns the folder for everything that was saved after that step.

        A single write of `run.json` commits the roll-back. The files are moved when the folder is opened next.
        """
        self.finish_moving()
        aside = (self.path / "abandoned" / f"after-{step_name(step)}").unused()
        changes |= {"finished": False, "saved": any(number <= step for number in self.standing())}
        self.update(**history.to_json(), **changes, setting_aside={"after": step, "name": aside.name})
        return aside

    def _go_back_by_hand(self, step: int, notice: Callable[[str], None]) -> None:
        state, has_later = self.update(), max(self.standing()) > step
        history = history_up_to(Manifest.read(self.checkpoint(step)), state)
        aside = self.go_back(step, history, went_back={"to": step, "count": returns_made(state) + 1})
        moved = f", and what it saved after that is now in {aside}" if has_later else ""
        notice(f"the run goes back to step {step}{moved}")

    def _set_aside(self) -> None:
        if (moving := (state := self.update()).get("setting_aside")) is None:
            return
        step, aside = moving["after"], self.path / "abandoned" / moving["name"]
        model_stays = (state.get("model_step") or math.inf) <= step
        later = [name for name in (() if model_stays else MODELS) if (self.path / name).exists()]
        for parent in ("snapshots", "checkpoints"):
            folders = step_folders(self.path / parent, unfinished=True)
            later += [f"{parent}/{folder.name}" for number, folder in reversed(folders.items()) if number > step]
        for name in later:
            self.confirm_lease()
            (self.path / name).move_to(aside / name)
        self.update(setting_aside=None, **({} if model_stays else {"model_step": None, "merged": False}))

    def finish_moving(self) -> None:
        """Waits until what a roll-back has abandoned is out of the way."""
        if self._moving:
            self._moving.result()

    def begin(
        self, run: Run, launched: Recipe, history: History, environment: dict[str, dict[str, str]], team: Team | None
    ) -> None:
        """Records a launch that has passed every check. `run` has an earlier recipe if it is repeating steps."""
        write_whole(self.local / "recipe.yaml", yaml.safe_dump(stored_form(launched), sort_keys=False))
        launch = {"time": time.time(), "step": run.start_step, "env": run.recipe.env, **asdict(run.layout)}
        launch |= {"micro_batch": run.recipe.train.micro_batch, **({"nodes": team.nodes} if team else {})}
        launch |= {"machine": environment["machine"], "code": environment["user_code"]}
        cut_void_records(self.local, run.keeps)
        if self._mirror:
            self._mirror.upload()
        changes = {"launches": [*self.launches, launch], "total_steps": run.total_steps, "ending": ending_of(launched)}
        self.update(**history.to_json(), **changes, finished=False)

    def unfinished_checkpoint(self, step: int, token: str) -> StorePath:
        """Returns where the files of a checkpoint lie until `commit`."""
        name = f"{SCRATCH_PREFIX}{step_name(step)}-{token}" if self.path.is_local else step_name(step)
        return self.checkpoints / name

    def commit(self, manifest: Manifest) -> None:
        step = manifest.progress.step
        self.sync_records()
        if self.path.is_local:
            (manifest.folder / FILE).put(manifest.to_bytes())
            self.confirm_lease()
            publish(manifest.folder.path, self.checkpoint(step).path)
        else:
            self._put(manifest.folder / FILE, manifest.to_bytes())
        first = {} if self.update()["saved"] else {"first_saved": step}
        self.update(saved=True, saved_at=time.time(), **first)

    def sync_records(self) -> None:
        """Stores the records, so that a power cut cannot keep a checkpoint and lose the records before it."""
        if self._mirror:
            return self._mirror.upload()
        for path in (*self.local.glob("*.jsonl"), *self.local.glob("tensorboard/**/events.*")):
            sync(path)

    def note_stop(self) -> None:
        """Records that this launch stopped cleanly. A launch without this record counts as a failure."""
        *earlier, last = self.launches
        self.update(launches=[*earlier, last | {"stopped": True}])
