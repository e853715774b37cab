"""Finding the newest checkpoint that is whole. The ranks share the work of checking it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from trainer_core.checkpoints.manifest import FILE, Damaged, Manifest, step_folders
from trainer_core.checkpoints.retention import kept_from_pruning
from trainer_core.errors import UserError
from trainer_core.files import unused_name
from trainer_core.launch import watchdog

if TYPE_CHECKING:
    from trainer_core.launch.world import World
    from trainer_core.run_folder.folder import RunFolder


def find_fault(folder: Path, world: World | None = None) -> str | None:
    rank, size = (world.rank, world.size) if world else (0, 1)
    fault = None
    try:
        manifest = Manifest.read(folder)
        largest_first = sorted(manifest.files, key=lambda name: (-manifest.files[name]["bytes"], name))
        for name in largest_first[rank::size]:
            fault = fault or manifest.fault_in(name)
            watchdog.beat()
    except Damaged as damage:
        fault = str(damage)
    return next(filter(None, world.gather(fault)), None) if world else fault


def whole_or_refused(folder: Path, world: World | None = None) -> Manifest:
    if fault := find_fault(folder, world):
        raise UserError(f"the checkpoint {folder} is damaged: {fault}; copy it again, or name an earlier one")
    return Manifest.read(folder)


@contextmanager
def reading(path: Path, world: World | None = None) -> Iterator[Manifest]:
    """The whole checkpoint that `path` names. Its run may be live, and does not prune it meanwhile."""
    while True:
        folder = named_checkpoint(path)
        with ExitStack() as held:
            try:
                held.enter_context(kept_from_pruning(folder))
            except BlockingIOError:
                continue
            if folder.exists():
                yield whole_or_refused(folder, world)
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


def newest_whole(run: RunFolder, saved_before: bool, world: World, notice: Callable[[str], None]) -> Manifest | None:
    """None only for a run that never saved. Newer ones that are damaged are set aside."""
    faults: dict[Path, str] = {}
    for step in reversed(world.gather(list(step_folders(run.checkpoints)))[0]):
        folder = run.checkpoint(step)
        if (fault := find_fault(folder, world)) is not None:
            faults[folder] = fault
            continue
        for damaged, fault in faults.items() if world.rank == 0 else ():
            (run.checkpoints / "damaged").mkdir(exist_ok=True)
            aside = damaged.rename(unused_name(run.checkpoints / "damaged" / damaged.name))
            notice(f"{damaged} is damaged: {fault}. It is now {aside}, and the run continues from step {step}")
        return Manifest.read(folder)
    if faults or saved_before:
        listed = "".join(f"\n  {folder.name}: {fault}" for folder, fault in faults.items())
        raise UserError(
            f"the run in {run.path} has no whole checkpoint; restore one, or start again with --fresh{listed}"
        )
    return None
