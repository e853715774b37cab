"""Which checkpoints stay."""

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from trainer_core.files import SCRATCH_PREFIX, unused_name
from trainer_core.recipe.schema import Checkpoint
from trainer_core.storage.checkpoints.manifest import FILE, step_folders
from trainer_core.timeline.progress import Progress

_PRUNED = f"{SCRATCH_PREFIX}pruned-"


def is_multiple(step: int, period: int | None) -> bool:
    return bool(period) and step % (period or 1) == 0


def prune(parent: Path, rules: Checkpoint, progress: Progress) -> Iterator[str]:
    """Yields what could not be removed. That, and a checkpoint that is being read, is tried again the next time."""
    for left in parent.glob(f"{_PRUNED}*"):
        shutil.rmtree(left, ignore_errors=True)
    for step, folder in [] if rules.keep == "all" else list(step_folders(parent).items())[: -rules.keep]:
        if is_multiple(step, rules.keep_every) or (rules.keeps_best and step == progress.best_step):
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
