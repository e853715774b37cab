"""Which checkpoints stay."""

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from trainer_core.files import SCRATCH_PREFIX, unused_name
from trainer_core.recipe.schema import Checkpoint, Spikes
from trainer_core.storage.checkpoints.manifest import FILE, Damaged, Manifest, step_folders
from trainer_core.timeline.progress import Progress
from trainer_core.timeline.spikes import healthy_until

_PRUNED = f"{SCRATCH_PREFIX}pruned-"


def is_multiple(step: int, period: int | None) -> bool:
    return bool(period) and step % (period or 1) == 0


def prune(parent: Path, rules: Checkpoint, progress: Progress, spikes: Spikes | None = None) -> Iterator[str]:
    """Yields what could not be removed. That, and a checkpoint that is being read, is tried again the next time."""
    for left in parent.glob(f"{_PRUNED}*"):
        shutil.rmtree(left, ignore_errors=True)
    needed = _for_rolling_back(parent, spikes, progress.step, rules) if spikes and spikes.roll_back else set()
    for step, folder in [] if rules.keep == "all" else list(step_folders(parent).items())[: -rules.keep]:
        if step in needed or is_multiple(step, rules.keep_every) or (rules.keeps_best and step == progress.best_step):
            continue
        try:
            with _locked(folder, "r+b", fcntl.LOCK_EX):
                # Renamed first: a half-deleted folder must not keep its name.
                aside = folder.rename(unused_name(parent / f"{_PRUNED}{folder.name}"))
            shutil.rmtree(aside)
        except BlockingIOError:
            continue
        except OSError as error:
            yield f"cannot remove the old checkpoint {folder} ({error.strerror}); training goes on"


def _for_rolling_back(parent: Path, spikes: Spikes, step: int, rules: Checkpoint) -> set[int | None]:
    """The newest that is healthy even if spikes have begun already, all after it, and the best that each knows."""
    folders = step_folders(parent)
    healthy = max((number for number in folders if number <= healthy_until(spikes, step - spikes.patience)), default=0)
    needed: set[int | None] = {number for number in folders if number >= healthy}
    for number in folders.keys() & needed if rules.keeps_best else ():
        with suppress(Damaged):
            needed.add(Manifest.read(folders[number]).progress.best_step)
    return needed


def kept_from_pruning(folder: Path) -> AbstractContextManager[None]:
    """Raises BlockingIOError if it is being pruned at this moment."""
    return _locked(folder, "rb", fcntl.LOCK_SH)


@contextmanager
def _locked(folder: Path, mode: str, lock: int) -> Iterator[None]:
    with ExitStack() as held:
        try:
            fcntl.flock(held.enter_context((folder / FILE).open(mode)), lock | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:  # no manifest, or a file system without locks
            pass
        yield
