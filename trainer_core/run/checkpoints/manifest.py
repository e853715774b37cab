"""A checkpoint's `manifest.json`. Reading one needs no torch."""

import hashlib
import json
import re
from collections.abc import Callable
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from trainer_core.errors import UserError
from trainer_core.files import write_whole
from trainer_core.model.weights.slices import WEIGHT, Box, Flat, Region, Shape
from trainer_core.plugins.progress import Progress
from trainer_core.run.history import History, Period
from trainer_core.run.migrations import migrate_manifest
from trainer_core.run.plan import Plan
from trainer_core.stores.bucket import Ranges
from trainer_core.stores.stubs import open_stored, size_of

VERSION = 4
FILE = "manifest.json"
ASSETS = "assets"
ARRAYS = "rows.safetensors"
_AT_ONCE = 32 << 20  # from a bucket
_STEP_FOLDER = re.compile(r"step-(\d{8,})")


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
    folder: Path
    progress: Progress
    plan: Plan
    history: History
    """The run's history, up to the period in which the checkpoint was saved."""
    recipe: dict[str, Any]
    layout: dict[str, Any]
    trained: list[str]
    tensors: dict[str, dict[str, Any]]
    """By name, then by kind: `shape`, `dtype`, and `pieces`, each with its `file`, `key`, and `flat` or `box`.
    Where replicas were saved apart, a piece's `copies` gives the file of each other rank that held it."""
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
    def read(cls, folder: Path) -> Self:
        try:
            stored = json.loads((folder / FILE).read_bytes())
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

    def write(self) -> None:
        stored = {"version": VERSION, **vars(self), "progress": asdict(self.progress), "plan": asdict(self.plan)}
        stored["history"] = self.history.to_json()
        del stored["folder"], stored["from_folder"]
        write_whole(self.folder / FILE, json.dumps(stored | {"sha256": _digest(stored)}))

    @property
    def period(self) -> Period:
        return self.history.periods[-1]

    def beside(self, step: int) -> Path:
        """Returns the path that this run's checkpoint of `step` would have."""
        return self.folder if step == self.progress.step else self.folder.with_name(step_name(step))

    def arrays(self) -> dict[str, Any]:
        """Returns the arrays that the task stored about its rows, for `Earlier.arrays`."""
        from safetensors.numpy import load

        if ARRAYS not in self.files:
            return {}
        with open_stored(self.folder / ARRAYS) as file:
            return dict(load(file.read(self.files[ARRAYS]["bytes"])))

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
            if (size := size_of(path)) != expected["bytes"]:
                return f"{name} has {size:,} of its {expected['bytes']:,} bytes"
            return None if describe_file(path) == expected else f"{name} does not match its checksum"
        except FileNotFoundError:
            return f"{name} is missing"
        except PermissionError:
            raise UserError(f"cannot read {path}: permission denied; make it readable") from None


def describe_file(path: Path) -> dict[str, Any]:
    digest, size = hashlib.sha256(), 0
    with open_stored(path) as file:
        while chunk := file.read(_AT_ONCE if isinstance(file, Ranges) else 1 << 20):
            digest.update(chunk)
            size += len(chunk)
    return {"sha256": digest.hexdigest(), "bytes": size}


def region_to_json(region: Region) -> dict[str, Any]:
    if isinstance(region, Flat):
        return {"flat": [region.start, region.stop]}
    return {"box": [list(region.offsets), list(region.sizes)]}


def region_from_json(piece: dict[str, Any]) -> Region:
    return Flat(*piece["flat"]) if "flat" in piece else Box(*map(tuple, piece["box"]))


def step_name(step: int) -> str:
    return f"step-{step:08d}"


def step_of(folder: Path) -> int | None:
    match = _STEP_FOLDER.fullmatch(folder.name)
    return int(match[1]) if match else None


def step_folders(parent: Path) -> dict[int, Path]:
    """Returns the `step-*` folders by step, oldest first."""
    found = {step: path for path in parent.glob("step-*") if (step := step_of(path)) is not None}
    return dict(sorted(found.items()))


def _digest(stored: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(stored, sort_keys=True).encode()).hexdigest()
