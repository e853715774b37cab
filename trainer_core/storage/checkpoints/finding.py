"""Finding the newest checkpoint that is whole. The ranks share the work of checking it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from trainer_core.errors import UserError
from trainer_core.processes import watchdog
from trainer_core.storage.checkpoints.manifest import FILE, Damaged, Manifest, step_folders, step_name
from trainer_core.storage.checkpoints.retention import kept_from_pruning

if TYPE_CHECKING:
    from trainer_core.processes.world import World


def find_fault(folder: Path, world: World | None = None, quick: bool = False) -> str | None:
    rank, size = (world.rank, world.size) if world else (0, 1)
    fault = None
    try:
        manifest = Manifest.read(folder)
        largest_first = sorted(manifest.files, key=lambda name: (-manifest.files[name]["bytes"], name))
        for name in [] if quick else largest_first[rank::size]:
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
def reading(path: Path) -> Iterator[Manifest]:
    """The whole checkpoint that `path` names. Its run may be live, and does not prune it meanwhile."""
    while True:
        folder = named_checkpoint(path)
        with ExitStack() as held:
            try:
                held.enter_context(kept_from_pruning(folder))
            except BlockingIOError:
                continue
            if folder.exists():
                yield whole_or_refused(folder)
                return


def is_checkpoint(path: Path) -> bool:
    return (path / FILE).exists() or any(path.glob("rank-*.safetensors"))


def named_checkpoint(path: Path) -> Path:
    """The checkpoint itself, or a run folder's newest."""
    if is_checkpoint(path):
        return path
    if found := step_folders(path / "checkpoints") or step_folders(path):
        return found[max(found)]
    if (path / "config.json").is_file():
        raise UserError(f"{path} holds a model, not a checkpoint; to train from its weights, set model.path={path}")
    state = "holds no checkpoint" if path.is_dir() else "is not a folder"
    raise UserError(f"{path} {state}; name a run folder, or one of its checkpoints/step-* folders")


def best_checkpoint(path: Path) -> Path:
    """Of the run that `path` is, or is a checkpoint of."""
    newest = named_checkpoint(path)
    if (step := whole_or_refused(newest, quick=True).progress.best_step) is None:
        raise UserError(f"the run in {path} has had no validation, so it has no best checkpoint; take its newest")
    if not (best := newest.with_name(step_name(step))).is_dir():
        raise UserError(f"the best step of {path}, {step}, was not kept; checkpoint.keep_best keeps a run's best")
    return best


def newest_whole(parent: Path, world: World | None = None) -> tuple[Manifest | None, dict[Path, str]]:
    """And what is wrong with each newer one. Without `world`, only manifests are checked."""
    steps = list(step_folders(parent))
    faults: dict[Path, str] = {}
    for step in reversed(world.gather(steps)[0] if world else steps):
        folder = parent / step_name(step)
        if (fault := find_fault(folder, world, quick=world is None)) is None:
            return Manifest.read(folder), faults
        faults[folder] = fault
    return None, faults
