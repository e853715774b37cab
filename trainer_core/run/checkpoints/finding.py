"""Finds the newest intact checkpoint. The ranks share the work of verifying it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from trainer_core.errors import UserError
from trainer_core.launch import watchdog
from trainer_core.run.checkpoints.manifest import ARRAYS, FILE, Damaged, Manifest, step_folders
from trainer_core.run.checkpoints.retention import kept_from_pruning
from trainer_core.run.run_state import read_state, standing_checkpoints

if TYPE_CHECKING:
    from trainer_core.parallel.world import World


def find_fault(folder: Path, world: World | None = None, quick: bool = False) -> str | None:
    """Returns what is wrong with a checkpoint, or None. `quick` checks only what is read before the ranks start."""
    rank, size = (world.rank, world.size) if world else (0, 1)
    fault = None
    try:
        manifest = Manifest.read(folder)
        largest_first = sorted(manifest.files, key=lambda name: (-manifest.files[name]["bytes"], name))
        for name in {ARRAYS} & manifest.files.keys() if quick else largest_first[rank::size]:
            fault = fault or manifest.fault_in(name)
            watchdog.beat()
    except Damaged as damage:
        fault = str(damage)
    return next(filter(None, world.gather(fault)), None) if world else fault


def whole_or_refused(folder: Path, world: World | None = None, quick: bool = False) -> Manifest:
    if fault := find_fault(folder, world, quick):
        raise UserError(f"the checkpoint {folder} is damaged: {fault}; copy it again, or name an earlier one")
    return Manifest.read(folder)


@contextmanager
def held(find: Callable[[], Path]) -> Iterator[Path]:
    """Yields the checkpoint that `find` returns, locked so that a run which is still training cannot prune it."""
    while True:
        folder = find()
        with ExitStack() as locks:
            try:
                locks.enter_context(kept_from_pruning(folder))
            except BlockingIOError:
                continue
            if folder.exists():
                yield folder
                return


@contextmanager
def reading(path: Path) -> Iterator[Manifest]:
    """Yields the checkpoint that `path` names, verified and protected from pruning."""
    with held(lambda: named_checkpoint(path)) as folder:
        yield whole_or_refused(folder)


def is_checkpoint(path: Path) -> bool:
    return (path / FILE).exists() or any(path.glob("rank-*.safetensors"))


def named_checkpoint(path: Path) -> Path:
    """Returns `path` if it is a checkpoint, or the newest checkpoint if it is a run folder."""
    if is_checkpoint(path):
        return path
    if found := standing_checkpoints(path, read_state(path)) or step_folders(path):
        return found[max(found)]
    if (path / "config.json").is_file():
        raise UserError(f"{path} holds a model, not a checkpoint; to train from its weights, set model.path={path}")
    state = "holds no checkpoint" if path.is_dir() else "is not a folder"
    raise UserError(f"{path} {state}; name a run folder, or one of its checkpoints/step-* folders")


def newest_whole(folders: Mapping[int, Path], world: World | None = None) -> tuple[Manifest | None, dict[Path, str]]:
    """Returns the newest intact checkpoint, and the fault of each newer one. Without `world`, the check is `quick`."""
    faults: dict[Path, str] = {}
    for folder in reversed(list(folders.values())):
        if (fault := find_fault(folder, world, quick=world is None)) is None:
            return Manifest.read(folder), faults
        faults[folder] = fault
    return None, faults
