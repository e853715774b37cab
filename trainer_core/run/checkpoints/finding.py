"""Finds the newest intact checkpoint. The ranks share the work of verifying it."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from trainer_core.errors import RunError, UserError
from trainer_core.run.checkpoints.manifest import ARRAYS, FILE, Damaged, Manifest, step_folders
from trainer_core.run.checkpoints.retention import kept_from_pruning
from trainer_core.run.run_state import read_state, standing_checkpoints
from trainer_core.stores import Location, StorePath, store_path
from trainer_core.stores.bucket import BucketPath
from trainer_core.stores.scratch import BlockCache, new_folder

if TYPE_CHECKING:
    from trainer_core.parallel.world import World

_MOST_PRUNED = 5


def verified(folder: StorePath, world: World | None = None, quick: bool = False) -> Manifest:
    """Returns the manifest, or raises Damaged. `quick` checks only what is read before the ranks start."""
    rank, size = (world.rank, world.size) if world else (0, 1)
    fault = None
    try:
        manifest = Manifest.read(folder)
        # A rank takes the files at its own place among the writers, which it is the most likely to load next.
        shards = sorted(name for name in manifest.files if name.startswith("rank-"))
        readers = {name: place * size // len(shards) for place, name in enumerate(shards)}
        own = [name for name in manifest.files if readers.get(name, 0) == rank]
        for name in {ARRAYS} & manifest.files.keys() if quick else own:
            fault = fault or manifest.fault_in(name)
    except Damaged as damage:
        fault = str(damage)
    if fault := next(filter(None, world.gather(fault)), None) if world else fault:
        raise Damaged(fault)
    return manifest


def find_fault(folder: Location, world: World | None = None) -> str | None:
    try:
        verified(store_path(folder), world)
    except Damaged as damage:
        return str(damage)
    return None


def whole_or_refused(folder: StorePath, world: World | None = None, quick: bool = False) -> Manifest:
    try:
        return verified(folder, world, quick)
    except Damaged as damage:
        raise _refusal(folder, str(damage)) from None


def _refusal(folder: StorePath, fault: str) -> Exception:
    if was_pruned(folder):
        return UserError(f"the checkpoint {folder} is gone, as when its run has pruned it; name a later one")
    return UserError(f"the checkpoint {folder} is damaged: {fault}; copy it again, or name an earlier one")


def was_pruned(folder: StorePath) -> bool:
    return not (folder.exists() if folder.is_local else (folder / FILE).is_file())


@contextmanager
def cached(folder: StorePath, world: World | None = None) -> Iterator[StorePath]:
    """Yields the folder in a form that downloads each byte at most once to a node. Call it on every rank of `world`."""
    if not isinstance(folder, BucketPath):
        yield folder
        return
    place = new_folder()
    shared = Path(world.gather(str(place))[world.rank - world.local_rank]) if world else place
    # Half of the disk's room is left for what is written next.
    cache = BlockCache(shared if shared.is_dir() else place, reserve=shutil.disk_usage(place).free // 2)
    try:
        yield replace(folder, cache=cache)
        if world:
            world.barrier()
    finally:
        shutil.rmtree(place, ignore_errors=True)


@contextmanager
def held(
    find: Callable[[], StorePath], refusal: Callable[[StorePath, str], Exception] = _refusal
) -> Iterator[Manifest]:
    """Yields the checkpoint that `find` returns, verified, and safe from a run that is still training and pruning.

    A local checkpoint is locked. One in a bucket is kept in the cache as it is verified.
    """
    pruned = 0
    while pruned < _MOST_PRUNED:
        with ExitStack() as stack:
            folder = stack.enter_context(cached(find()))
            try:
                stack.enter_context(kept_from_pruning(folder))
                manifest = verified(folder)
            except BlockingIOError:
                continue
            except Damaged as damage:
                if not was_pruned(folder):
                    raise refusal(folder, str(damage)) from None
                pruned += 1
                continue
            yield manifest
            return
    raise RunError(
        f"the run has pruned {folder} and earlier checkpoints while they were being read; "
        "name one that checkpoint.keep_every keeps, or raise the run's checkpoint.keep"
    )


def reading(path: StorePath) -> AbstractContextManager[Manifest]:
    """Yields the checkpoint that `path` names, verified and protected from pruning."""
    return held(lambda: named_checkpoint(path))


def is_checkpoint(path: StorePath) -> bool:
    return (path / FILE).is_file() or (path.is_local and any(path.path.glob("rank-*.safetensors")))


def named_checkpoint(location: Location) -> StorePath:
    """Returns the location if it is a checkpoint, or the newest checkpoint if it is a run folder."""
    if is_checkpoint(path := store_path(location)):
        return path
    if found := standing_checkpoints(path, read_state(path)) or step_folders(path):
        return found[max(found)]
    if (path / "config.json").is_file():
        raise UserError(f"{path} holds a model, not a checkpoint; to train from its weights, set model.path={path}")
    state = "holds no checkpoint" if path.exists() and not path.is_file() else "is not a folder"
    raise UserError(f"{path} {state}; name a run folder, or one of its checkpoints/step-* folders")


def newest_whole(
    folders: Mapping[int, StorePath], world: World | None = None
) -> tuple[Manifest | None, dict[StorePath, str]]:
    """Returns the newest intact checkpoint, and the fault of each newer one. Without `world`, the check is `quick`."""
    faults: dict[StorePath, str] = {}
    for folder in reversed(list(folders.values())):
        try:
            return verified(folder, world, quick=world is None), faults
        except Damaged as damage:
            faults[folder] = str(damage)
    return None, faults
