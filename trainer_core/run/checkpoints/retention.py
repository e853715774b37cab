"""Decides which checkpoints to keep, and deletes the others."""

import fcntl
import shutil
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager

from trainer_core.errors import RunError, UserError
from trainer_core.files import SCRATCH_PREFIX, unused_name
from trainer_core.plugins.progress import Progress
from trainer_core.recipe.schema import Checkpoint, Spikes
from trainer_core.run.checkpoints.manifest import FILE, Damaged, Manifest, step_folders
from trainer_core.run.spikes import healthy_until
from trainer_core.stores import StorePath

_PRUNED = f"{SCRATCH_PREFIX}pruned-"


def is_multiple(step: int, period: int | None) -> bool:
    return bool(period) and step % (period or 1) == 0


def prunable(bests: Mapping[int, int | None], done: Progress, rules: Checkpoint, spikes: Spikes | None) -> list[int]:
    """Returns the steps whose checkpoints may be deleted.

    `bests` maps each saved step, in order, to the best step that its checkpoint records.
    """
    if rules.keep == "all":
        return []
    to_return_to = []
    if spikes and spikes.roll_back:  # the newest that is healthy even if spikes have begun already, and all after it
        healthy = healthy_until(spikes, done.step - spikes.patience)
        first = max((step for step in bests if step <= healthy), default=0)
        to_return_to = [step for step in bests if step >= first]
    best = [done.best_step, *(bests[step] for step in to_return_to)] if rules.keeps_best else []
    needed = {*list(bests)[-rules.keep :], *to_return_to, *best}
    return [step for step in bests if step not in needed and not is_multiple(step, rules.keep_every)]


def prune(parent: StorePath, rules: Checkpoint, progress: Progress, spikes: Spikes | None = None) -> Iterator[str]:
    """Deletes old checkpoints, and yields a message for each failure. Those, and any being read, are retried later."""
    for left in parent.path.glob(f"{_PRUNED}*") if parent.is_local else ():
        shutil.rmtree(left, ignore_errors=True)
    folders = step_folders(parent)
    bests = {step: _best_known_to(folder) if spikes and rules.keeps_best else None for step, folder in folders.items()}
    for folder in (folders[step] for step in prunable(bests, progress, rules, spikes)):
        try:
            if folder.is_local:
                with _locked(folder, "r+b", fcntl.LOCK_EX):
                    # Renamed first: a half-deleted folder must not keep its name.
                    aside = folder.path.rename(unused_name(parent.path / f"{_PRUNED}{folder.name}"))
                shutil.rmtree(aside)
            else:
                folder.delete()
        except BlockingIOError:
            continue
        except (OSError, RunError, UserError) as error:
            yield f"cannot remove the old checkpoint {folder} ({getattr(error, 'strerror', error)}); training continues"


def _best_known_to(folder: StorePath) -> int | None:
    try:
        return Manifest.read(folder).progress.best_step
    except Damaged:
        return None


def kept_from_pruning(folder: StorePath) -> AbstractContextManager[None]:
    """Locks a local checkpoint against pruning. Raises BlockingIOError if it is being pruned now."""
    return _locked(folder, "rb", fcntl.LOCK_SH)


@contextmanager
def _locked(folder: StorePath, mode: str, lock: int) -> Iterator[None]:
    with ExitStack() as held:
        try:
            if folder.is_local:
                fcntl.flock(held.enter_context((folder / FILE).path.open(mode)), lock | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:  # no manifest, or a file system without locks
            pass
        yield
