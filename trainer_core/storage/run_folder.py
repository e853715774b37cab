"""A run folder's own record, `run.json`, and what a launch may do with the folder. Needs no torch."""

import json
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from indexed_data.digests import digest_of
from indexed_data.syncing import sync
from trainer_core.errors import Problem, UserError
from trainer_core.files import remove_scratch, unused_name, write_whole
from trainer_core.plugins.observer import Run
from trainer_core.processes.job import Job, Team
from trainer_core.recipe.changes import stored_form
from trainer_core.storage import lock
from trainer_core.storage.checkpoints.finding import named_checkpoint, newest_whole
from trainer_core.storage.checkpoints.manifest import Manifest, step_folders, step_name
from trainer_core.storage.records import cut_void_records
from trainer_core.stores.addresses import address_of, is_address
from trainer_core.stores.mirror import local_view

VERSION = 1
_STATE = "run.json"
MODELS = ("model", "merged")


class _Launch(BaseModel, strict=True, defer_build=True):
    step: int
    env: str
    device: str
    precision: str
    ranks: int
    time: float = 0.0
    nodes: dict[str, str] = {}


class _RollBack(BaseModel, strict=True, defer_build=True):
    to: int
    first: int
    last: int


class _State(BaseModel, strict=True, defer_build=True):
    id: str
    job: str | None
    origin: str | None
    saved: bool
    finished: bool
    total_steps: int | None
    launches: list[_Launch]
    roll_backs: list[_RollBack] = []
    first_saved: int = 0
    saved_at: float | None = None


class RunFolder:
    is_shared = True
    """Whether all ranks work in the same folder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self._written: dict[str, Any] | None = None

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / step_name(step)

    def recipe_of_launch(self, number: int) -> Path:
        """From 1."""
        return self.path / "logs" / f"launch-{number}.yaml"

    def state(self) -> dict[str, Any] | None:
        """None if the folder holds no run."""
        path = self.path / _STATE
        try:
            state: dict[str, Any] = json.loads(path.read_bytes())
            if (version := state["version"]) > VERSION:
                raise UserError(
                    f"{self.path} has format {version}, and this EnvTrainer reads up to {VERSION}; upgrade it"
                )
            _State.model_validate(state)
        except (FileNotFoundError, NotADirectoryError):
            # Checkpoints that were copied without it are a run too.
            return _new_state() | {"saved": True} if step_folders(self.checkpoints) else None
        except OSError as error:
            raise UserError(Problem(f"cannot read {error.filename}: {error.strerror}", "run_dir")) from None
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            fault = "it is cut or garbled"
            if isinstance(error, ValidationError):
                fault = f"{'.'.join(map(str, error.errors()[0]['loc']))}: {error.errors()[0]['msg'].lower()}"
            fix = "restore it, or delete it: the run then goes on from its checkpoints, as a new run to trackers"
            raise UserError(f"{path} is damaged ({fault}); {fix}") from None
        return state

    def update(self, **changes: Any) -> dict[str, Any]:
        """Only the holder of the lock calls this, so what it wrote last is the truth."""
        self._written = (self._written or self.state() or _new_state()) | changes
        write_whole(self.path / _STATE, json.dumps(self._written, indent=2) + "\n")
        return self._written

    @property
    def launches(self) -> list[dict[str, Any]]:
        return list((self._written or self.update())["launches"])

    @property
    def has_model(self) -> bool:
        """With the merged one, if the run wrote that too."""
        return all(map(self._has_folder, MODELS if (self.state() or {}).get("merged") else MODELS[:1]))

    def _has_folder(self, name: str) -> bool:
        return (self.path / name).is_dir()

    def newest_manifest(self) -> Manifest | None:
        """The newest that can be read. Its files are not checked."""
        return newest_whole(self.checkpoints)[0]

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
        if (
            not job.fresh
            and not self._is_own(job.start_from)
            and state["saved"]
            and not _branched_from(state, job.start_from)
        ):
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
                state = self.update(job=job.id)
                if (back := self.back_to(job)) is not None:
                    step = Manifest.read(back).progress.step
                    aside = self._set_aside(step, unused_name(self.path / "abandoned" / f"after-{step_name(step)}"))
                    kept = [one for one in state.get("roll_backs", []) if one["first"] <= step]
                    state = self.update(went_back=_return_of(job), roll_backs=kept)
                    notice(f"the run goes back to step {step}, and what it saved after that is now in {aside}")
                elif job.start_from and not self._is_own(job.start_from) and not _branched_from(state, job.start_from):
                    state = self.update(origin=_whole_name(named_checkpoint(local_view(job.start_from))))
            except OSError as error:
                raise UserError(Problem(f"cannot prepare {self.path}: {error}; choose another", "run_dir")) from None
            yield state

    def back_to(self, job: Job) -> Path | None:
        """The run's own checkpoint that `--from` names. The same command again only continues, as after a crash."""
        if job.start_from is None or not self._is_own(job.start_from) or (state := self.state()) is None:
            return None
        return None if state.get("went_back") == _return_of(job) else named_checkpoint(job.start_from)

    def roll_back(self, healthy: int, last: int) -> int | None:
        """To the newest checkpoint up to step `healthy`, or to the run's start if none was saved that early."""
        state = self.update()
        earlier = [step for step in step_folders(self.checkpoints) if step <= healthy]
        if not earlier and state["saved"] and state.get("first_saved", 0) <= healthy:
            return None
        step = earlier[-1] if earlier else state["launches"][0]["step"] if state["origin"] else 0
        made = [*state.get("roll_backs", []), {"to": step, "first": healthy + 1, "last": last}]
        # In this order, a kill at any moment leaves a run that comes here again.
        self.update(saved=bool(earlier))
        shutil.rmtree(aside := self.path / "abandoned" / "last-roll-back", ignore_errors=True)
        self._set_aside(step, aside)
        self.update(roll_backs=made)
        return int(step)

    def note_saved(self, step: int) -> None:
        first = {} if (self._written or self.update())["saved"] else {"first_saved": step}
        self.update(saved=True, saved_at=time.time(), **first)

    def note_stop(self) -> None:
        """A launch without this note has failed."""
        *earlier, last = self.launches
        self.update(launches=[*earlier, last | {"stopped": True}])

    def _is_own(self, path: Path) -> bool:
        return path.resolve().parent == self.checkpoints.resolve()

    def _set_aside(self, step: int, aside: Path) -> Path:
        self.update(finished=False)
        later = [path for name in MODELS for path in self.path.glob(name)]
        for parent in (self.path / "snapshots", self.checkpoints):
            later += [path for number, path in reversed(step_folders(parent).items()) if number > step]
        for path in later:
            (target := aside / path.relative_to(self.path)).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, target)
        return aside

    def begin(self, run: Run, environment: dict[str, dict[str, str]], team: Team | None) -> None:
        """Note a launch that has passed every check."""
        write_whole(self.path / "recipe.yaml", recipe := yaml.safe_dump(stored_form(run.recipe), sort_keys=False))
        launch = {"time": time.time(), "step": run.start_step, "env": run.recipe.env, **asdict(run.layout)}
        launch |= {"machine": environment["machine"], "code": environment["user_code"]}
        launches = [*self.update()["launches"], launch | ({"nodes": team.nodes} if team else {})]
        write_whole(self.recipe_of_launch(len(launches)), recipe)
        cut_void_records(self.path, run.keeps)
        self.update(launches=launches, total_steps=run.total_steps, finished=False)

    def refresh(self) -> None:
        """This and the next four have work to do where the run is in a bucket."""

    def flush(self) -> None:
        pass

    def check_held(self) -> None:
        pass

    def hand_in(self, file: Path, step: int) -> None:
        """A rank's file of a checkpoint."""

    def expect(self, file: Path, size: int, step: int) -> None:
        """One that some rank has handed in."""

    def sync_records(self) -> None:
        """So that a power cut cannot keep a checkpoint and lose the records before it."""
        for path in (*self.path.glob("*.jsonl"), *self.path.glob("tensorboard/**/events.*")):
            sync(path)


def _new_state() -> dict[str, Any]:
    state: dict[str, Any] = {"version": VERSION, "id": uuid.uuid4().hex, "job": None, "origin": None}
    return state | {"saved": False, "finished": False, "total_steps": None, "launches": []}


def _branched_from(state: dict[str, Any], source: Path) -> bool:
    return state["origin"] is not None and Path(state["origin"]).is_relative_to(_whole_name(source))


def _whole_name(path: Path) -> str:
    return address if is_address(address := address_of(path)) else str(path.resolve())


def _return_of(job: Job) -> str:
    """Tells one return to a checkpoint from another try, by the keys that a user would try."""
    recipe = stored_form(job.recipe)
    tried = ("skip_steps", "spikes", "global_batch", "z_loss", "balance_loss")
    train = {key: value for key, value in recipe["train"].items() if key in tried}
    chosen = [recipe[key] for key in ("seed", "optimizer", "schedule", "phases")]
    return digest_of(job.start_from and job.start_from.resolve().name, recipe["data"]["train"], train, chosen)
