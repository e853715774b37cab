"""Which checkpoint is a run's model. `model/`, `export`, `eval` and `chat` all ask here. Needs no torch."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import Literal

from trainer_core.errors import RunError, UserError
from trainer_core.plugins.progress import Progress
from trainer_core.recipe.schema import Checkpoint
from trainer_core.run.checkpoints.finding import (
    find_fault,
    held,
    is_checkpoint,
    named_checkpoint,
    was_pruned,
    whole_or_refused,
)
from trainer_core.run.checkpoints.manifest import Damaged, Manifest, step_folders
from trainer_core.run.run_state import read_state
from trainer_core.stores import StorePath

Which = Literal["last", "best"]


def shipped_step(done: Progress, ship: Which) -> int:
    """Returns the step whose weights become the run's model. Before any validation, `best` means the last step."""
    return done.best_step if ship == "best" and done.best_step else done.step


def with_kept_best(newest: Manifest) -> Progress:
    """Returns the checkpoint's progress. If the best checkpoint should be kept but is gone, the next best replaces
    it."""
    done = newest.progress
    if not has_lost_best(newest) or not Checkpoint.model_validate(newest.recipe["checkpoint"]).keeps_best:
        return done
    kept = next((one.progress for one in _by_loss(newest)), Progress())
    return replace(done, best_step=kept.valid_step, best_loss=kept.valid_loss)


def has_lost_best(newest: Manifest) -> bool:
    best = newest.progress.best_step
    return best is not None and was_pruned(newest.beside(best))


def reading_model(
    path: StorePath, which: Which | None, notice: Callable[[str], None]
) -> AbstractContextManager[Manifest]:
    """Yields the checkpoint that `path` names, verified and protected from pruning.

    For a run folder, `which` chooses the checkpoint, and by default the run's `checkpoint.ship` does.
    """
    ship = which or ("last" if is_checkpoint(path) else (read_state(path) or {}).get("ending", {}).get("ship", "last"))
    if ship != "best":
        return held(lambda: named_checkpoint(path))

    def refusal(folder: StorePath, fault: str) -> Exception:
        return RunError(about_damaged_best(folder, fault, Manifest.read(named_checkpoint(path))))

    return held(lambda: _best_of(path, is_asked=which == "best", notice=notice), refusal)


def about_damaged_best(best: StorePath, fault: str, newest: Manifest) -> str:
    whole = (one for one in _by_loss(newest) if one.folder.name != best.name and find_fault(one.folder) is None)
    if (other := next(whole, None)) is None:
        advice = "No other intact checkpoint has been validated; restore it, or use the last with checkpoint.ship=last"
    else:
        advice = (
            f"The best intact one is {other.folder}, with a validation loss of {other.progress.valid_loss:.4f}; "
            "export that, or delete the damaged one and launch again"
        )
    return f"the best checkpoint, {best}, is damaged: {fault}. {advice}"


def _best_of(path: StorePath, is_asked: bool, notice: Callable[[str], None]) -> StorePath:
    newest = whole_or_refused(named_checkpoint(path), quick=True)
    if is_asked and newest.progress.best_step is None:
        raise UserError(f"the run in {path} has had no validation, so it has no best checkpoint; take its newest")
    done, step = with_kept_best(newest), newest.progress.best_step
    if done.best_step != step:
        notice(f"the best step, {step}, is no longer kept, so the best of the others is taken")
    elif has_lost_best(newest):
        raise UserError(f"the best step of {path}, {step}, was not kept; checkpoint.keep_best keeps a run's best")
    return newest.beside(shipped_step(done, "best"))


def _by_loss(newest: Manifest) -> list[Manifest]:
    """The checkpoints up to this one that were validated on its validation set, the lowest loss first."""
    found = []
    for step, folder in step_folders(newest.folder.parent).items():
        with suppress(Damaged):
            if newest.period.compared_since < step <= newest.progress.step:
                done = (manifest := Manifest.read(folder)).progress
                if done.valid_step == step and done.valid_loss is not None:
                    found.append(manifest)
    return sorted(found, key=lambda one: one.progress.valid_loss or 0.0)
