"""A checkpoint's `manifest.json`. Reading one needs no torch."""

import hashlib
import json
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any, Self

from trainer_core.errors import UserError
from trainer_core.launch import watchdog
from trainer_core.model.weights.slices import WEIGHT, Shape
from trainer_core.plugins.progress import Progress
from trainer_core.prefetch import for_each, in_threads
from trainer_core.run.history import History, Period
from trainer_core.run.migrations import migrate_manifest
from trainer_core.run.plan import Plan
from trainer_core.stores import Location, StorePath, store_path
from trainer_core.stores.scratch import new_folder, writing_to_cache

VERSION = 5
FILE = "manifest.json"
ASSETS = "assets"
ARRAYS = "rows.safetensors"
_STEP_FOLDER = re.compile(r"step-(\d{8,})")
_copies: dict[str, Path] = {}


class Damaged(Exception):
    """Says what is wrong with a checkpoint."""


@dataclass(frozen=True)
class FromFolder:
    """The model or adapter folder that a manifest stands for, when there is no checkpoint."""

    path: Path
    step: int | None
    """The step of the run that wrote it, if that is known."""
    open_weights: Callable[[], Any]
    """Returns a reader of its weights. It can be pickled, so each rank opens its own."""


@dataclass(frozen=True, kw_only=True)
class Manifest:
    folder: StorePath
    progress: Progress
    plan: Plan
    history: History
    """The run's history, up to the period in which the checkpoint was saved."""
    recipe: dict[str, Any]
    layout: dict[str, Any]
    trained: list[str]
    tensors: dict[str, dict[str, Any]]
    """By name, then by kind: `shape`, `dtype`, and `pieces`, as docs/reference/formats.md describes them."""
    files: dict[str, dict[str, Any]]
    """The `bytes` and `sha256` of every other file."""
    base: dict[str, Any] | None = None
    """If the run needs starting weights that are not saved here, their `path` and digests that identify them."""
    optimizer_groups: list[dict[str, Any]] | None = None
    """What the optimizer has changed in each of its `param_groups`. Version 1 lacks it."""
    environment: dict[str, dict[str, str]] = field(default_factory=dict)
    """The hub's `commits`, versions of `libraries`, hashes of the plugins' `code`, and the `machine`."""
    fingerprint: str | None = None
    """The fingerprint of the weights, in an exact run."""
    plugin_state: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By a callback's recipe key, then by the keys of its `state_dict`: the `type`, and for JSON data the `value`."""
    plugin_tensors: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Like `tensors`, under names such as `callbacks.ema/weights/lm_head.weight`."""
    from_folder: FromFolder | None = None
    """Never stored. If it is set, `folder` holds only the assets, and `tensors` only the shapes."""

    @classmethod
    def read(cls, location: Location) -> Self:
        folder = store_path(location)
        try:
            stored = json.loads((folder / FILE).read())
            if stored.pop("sha256") != _digest(stored):
                raise Damaged(f"{FILE} does not match its checksum")
        except FileNotFoundError:
            raise Damaged(f"{FILE} is missing") from None
        except OSError as error:
            raise UserError(f"cannot read {folder / FILE}: {error.strerror}; make it readable") from None
        except (ValueError, KeyError, AttributeError, TypeError, RecursionError):
            raise Damaged(f"{FILE} is truncated or corrupt") from None
        if (version := stored.pop("version")) > VERSION:
            raise UserError(f"{folder} has format {version}, and this EnvTrainer reads up to {VERSION}; upgrade it")
        if version < VERSION:
            migrate_manifest(stored, version)
        stored |= {"progress": Progress(**stored["progress"]), "plan": Plan.from_json(stored["plan"])}
        return cls(folder=folder, **stored | {"history": History.from_json(stored["history"])})

    def to_bytes(self) -> bytes:
        stored = {"version": VERSION, **vars(self), "progress": asdict(self.progress), "plan": asdict(self.plan)}
        stored["history"] = self.history.to_json()
        del stored["folder"], stored["from_folder"]
        return json.dumps(stored | {"sha256": _digest(stored)}).encode()

    @property
    def period(self) -> Period:
        return self.history.periods[-1]

    def beside(self, step: int) -> StorePath:
        """Returns the path that this run's checkpoint of `step` would have."""
        return self.folder if step == self.progress.step else self.folder.parent / step_name(step)

    def arrays(self) -> dict[str, Any]:
        """Returns the arrays that the task stored about its rows, for `Earlier.arrays`."""
        from safetensors.numpy import load

        if ARRAYS not in self.files:
            return {}
        return dict(load(self.local_copy(ARRAYS).read_bytes()))

    @property
    def assets(self) -> Path:
        """The local folder with the model's config and tokenizer."""
        return self.local_copy(ASSETS)

    def local_copy(self, part: str) -> Path:
        """Returns the local path of `ASSETS` or `ARRAYS`. A process downloads the same content only once."""
        if self.folder.is_local:
            return self.folder.path / part
        files = {name: one for name, one in self.files.items() if Path(name).parts[0] == part and ".." not in name}
        if (folder := _copies.get(_digest(files))) and folder.is_dir():
            return folder / part
        copy = store_path(new_folder())
        with suppress(FileNotFoundError), writing_to_cache():  # damage is reported when the checkpoint is verified
            for_each(lambda name: (copy / name).put(b"".join((self.folder / name).blocks())), files)
            if all(describe_file(copy / name) == expected for name, expected in files.items()):
                _copies[_digest(files)] = copy.path
        return copy.path / part

    def weight_shapes(self) -> dict[str, Shape]:
        return {name: tuple(kinds[WEIGHT]["shape"]) for name, kinds in self.tensors.items()}

    def plugin_tensors_under(self, prefix: str) -> dict[str, dict[str, Any]]:
        return {name[len(prefix) :]: kinds for name, kinds in self.plugin_tensors.items() if name.startswith(prefix)}

    @property
    def has_replicas(self) -> bool:
        entries = (entry for kinds in self.tensors.values() for entry in kinds.values())
        return any("copies" in piece for entry in entries for piece in entry["pieces"])

    def for_rank(self, rank: int) -> Self:
        """Returns the manifest with that rank's own copies in place of the first replica's."""
        tensors, plugin_tensors = deepcopy((self.tensors, self.plugin_tensors))
        for kinds in (*tensors.values(), *plugin_tensors.values()):
            for piece in (piece for entry in kinds.values() for piece in entry["pieces"]):
                piece["file"] = piece.get("copies", {}).get(str(rank), piece["file"])
        return replace(self, tensors=tensors, plugin_tensors=plugin_tensors)

    def fault_in(self, name: str) -> str | None:
        """Returns what is wrong with one file of the checkpoint, or None. It reads the whole file."""
        path, expected = self.folder / name, self.files[name]
        try:
            if (size := path.size()) != expected["bytes"]:
                return f"{name} has {size:,} of its {expected['bytes']:,} bytes"
            return None if describe_file(path) == expected else f"{name} does not match its checksum"
        except FileNotFoundError:
            return f"{name} is missing"
        except PermissionError:
            raise UserError(f"cannot read {path}: permission denied; make it readable") from None


def describe_file(location: Location) -> dict[str, Any]:
    digest, size = hashlib.sha256(), 0
    for block in store_path(location).blocks():
        digest.update(block)
        size += len(block)
        if threading.current_thread() is threading.main_thread():  # a save that goes on hides no hang in training
            watchdog.beat()
    return {"sha256": digest.hexdigest(), "bytes": size}


def step_name(step: int) -> str:
    return f"step-{step:08d}"


def step_of(folder: StorePath) -> int | None:
    match = _STEP_FOLDER.fullmatch(folder.name)
    return int(match[1]) if match else None


def step_folders(parent: StorePath, unfinished: bool = False) -> dict[int, StorePath]:
    """Returns the `step-*` folders by step, oldest first.

    In a bucket, a folder without a manifest is being uploaded or deleted, and is left out unless `unfinished` is set.
    """
    found = sorted((step, name) for name in parent.names() if (step := step_of(parent / name)) is not None)
    if not (parent.is_local or unfinished):
        found = list(compress(found, in_threads(lambda one: (parent / one[1] / FILE).is_file(), found)))
    return {step: parent / name for step, name in found}


def _digest(stored: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(stored, sort_keys=True).encode()).hexdigest()
