"""Every rank writes its part of a checkpoint, so every node must see the same run folder."""

import time
import uuid
from collections.abc import Callable

from trainer_core.errors import Problem, UserError
from trainer_core.files import SCRATCH_PREFIX
from trainer_core.launch import watchdog
from trainer_core.parallel.world import World, from_first
from trainer_core.run.checkpoints.finding import find_fault
from trainer_core.run.run_folder import RunFolder
from trainer_core.stores import StorePath

_PATIENCE = 75.0  # NFS remembers for 60 s that a name was missing


def check_shared(folder: RunFolder, world: World, notice: Callable[[str], None]) -> None:
    if world.size == world.local_size or not folder.path.is_local:
        return
    marker = folder.path.path / from_first(world, lambda: f"{SCRATCH_PREFIX}probe-{uuid.uuid4().hex}")
    from_first(world, marker.touch)
    if not all(seen := world.gather(marker.exists())):
        notice(f"rank {seen.index(False)} does not see {folder.path} yet; waiting up to {_PATIENCE:g} s for it")
        deadline = time.monotonic() + _PATIENCE
        while not marker.exists() and time.monotonic() < deadline:
            time.sleep(0.2)
            watchdog.beat()
        seen = world.gather(marker.exists())
    from_first(world, marker.unlink)
    if not all(seen):
        message = f"rank {seen.index(False)} does not see rank 0's {folder.path}"
        raise UserError(Problem(f"{message}; put it on a shared file system, or in a bucket", "run_dir"))


def fault_in_own(checkpoint: StorePath, world: World) -> str | None:
    """Verifies one of the run's checkpoints, on all ranks."""
    # Another node may only be late in seeing a new folder.
    return find_fault(checkpoint, world) and from_first(world, lambda: find_fault(checkpoint))
