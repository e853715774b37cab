"""Which checkpoints stay."""

from pathlib import Path

from trainer_core.checkpoints.manifest import step_folders
from trainer_core.files import remove_folder
from trainer_core.loop.progress import Progress
from trainer_core.recipe.schema import Checkpoint


def is_multiple(step: int, period: int | None) -> bool:
    return bool(period) and step % (period or 1) == 0


def prune(parent: Path, rules: Checkpoint, progress: Progress) -> None:
    if rules.keep == "all":
        return
    for step, folder in list(step_folders(parent).items())[: -rules.keep]:
        if not is_multiple(step, rules.keep_every) and not (rules.keep_best and step == progress.best_step):
            remove_folder(folder)
