"""Reads `run.json`, which holds a run's history and how far it has come. Needs no torch."""

import json
import uuid
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from trainer_core.errors import Problem, UserError
from trainer_core.recipe.changes import ending_of
from trainer_core.recipe.schema import Recipe
from trainer_core.run.checkpoints.manifest import Damaged, Manifest, step_folders
from trainer_core.run.history import History
from trainer_core.run.migrations import migrate_state
from trainer_core.stores import StorePath

VERSION = 4
FILE = "run.json"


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


class _Return(BaseModel, strict=True, defer_build=True):
    to: int
    count: int
    """The number of manual roll-backs so far."""


class _SettingAside(BaseModel, strict=True, defer_build=True):
    after: int
    name: str = Field(pattern=r"^[\w-]+$")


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
    went_back: _Return | str | None = None
    setting_aside: _SettingAside | None = None
    """Set while the files saved after a step are being moved to `abandoned/NAME`. Readers ignore those files."""
    model_step: int | None = None
    ending: dict[str, Any] = {}


def new_state() -> dict[str, Any]:
    state: dict[str, Any] = {"version": VERSION, "id": uuid.uuid4().hex, "job": None, "origin": None}
    return state | {"saved": False, "finished": False, "total_steps": None, "launches": [], **History().to_json()}


def read_state(folder: StorePath) -> dict[str, Any] | None:
    """Returns `run.json` in the current format, or None if the folder holds no run."""
    path = folder / FILE
    try:
        state: dict[str, Any] = json.loads(path.read())
        if (version := state["version"]) > VERSION:
            raise UserError(f"{folder} has format {version}, and this EnvTrainer reads up to {VERSION}; upgrade it")
        _State.model_validate(state)
        if version < VERSION:
            migrate_state(state, folder, _newest_readable(folder))
        History.from_json(state)
    except (FileNotFoundError, NotADirectoryError):
        return _state_of_checkpoints(folder)
    except OSError as error:
        raise UserError(Problem(f"cannot read {error.filename}: {error.strerror}", "run_dir")) from None
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        fault = "it is truncated or corrupt"
        if isinstance(error, ValidationError):
            fault = f"{'.'.join(map(str, error.errors()[0]['loc']))}: {error.errors()[0]['msg'].lower()}"
        fix = "restore it, or delete it: the run then resumes from its checkpoints, but trackers see a new run"
        raise UserError(f"{path} is damaged ({fault}); {fix}") from None
    return state | {"version": VERSION}


def standing_checkpoints(folder: StorePath, state: dict[str, Any] | None) -> dict[int, StorePath]:
    """Returns the checkpoints by step, oldest first, without those that a roll-back has abandoned."""
    moving = state and state.get("setting_aside")
    found = step_folders(folder / "checkpoints")
    return {step: path for step, path in found.items() if not moving or step <= moving["after"]}


def _state_of_checkpoints(folder: StorePath) -> dict[str, Any] | None:
    """Rebuilds the state of a run whose checkpoints were copied without `run.json`."""
    if not step_folders(folder / "checkpoints"):
        return None
    state = new_state() | {"saved": True}
    if newest := _newest_readable(folder):
        state |= newest.history.to_json() | {"ending": ending_of(Recipe.model_validate(newest.recipe))}
    return state


def _newest_readable(folder: StorePath) -> Manifest | None:
    for path in reversed(step_folders(folder / "checkpoints").values()):
        with suppress(Damaged):
            return Manifest.read(path)
    return None
