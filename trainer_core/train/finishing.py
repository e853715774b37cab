"""Writes a finished run's `model/` and, where its adapter alone would not behave as trained, `merged/`."""

import shutil

from trainer_core.errors import RunError, UserError
from trainer_core.export.safetensors import export_model, why_merge
from trainer_core.files import scratch_beside, unused_name, whole_folder
from trainer_core.parallel.world import from_first
from trainer_core.plugins.callback import Trainer
from trainer_core.run.checkpoints.choosing import about_damaged_best
from trainer_core.run.checkpoints.manifest import Manifest
from trainer_core.run.run_folder import RunFolder
from trainer_core.run.sharing import fault_in_own
from trainer_core.startup.devices import DTYPES


def write_models(folder: RunFolder, trainer: Trainer, step: int, precision: str) -> bool:
    """Writes the model of `step`, and returns whether a merged model was written too. Call it on every rank."""
    last = trainer.progress.step
    if (fault := fault_in_own(folder, step, trainer.world)) is None:
        return from_first(trainer.world, lambda: _write(folder, trainer, step, precision))
    if step == last:
        message = f"the last checkpoint, {folder.checkpoint(step)}, is damaged: {fault}"
        raise RunError(f"{message}. No model is written; launch again to continue from the one before it")
    newest, best = folder.checkpoint(last), folder.checkpoint(step)
    raise RunError(from_first(trainer.world, lambda: about_damaged_best(best, fault, Manifest.read(newest))))


def _write(folder: RunFolder, trainer: Trainer, step: int, precision: str) -> bool:
    try:
        folder.update(model_step=None)  # until the new model is complete
        if (earlier := folder.path / "merged").is_dir() and folder.update().get("merged"):
            shutil.rmtree(earlier.rename(scratch_beside(earlier)))  # it must never lie beside a newer adapter
        manifest = Manifest.read(folder.checkpoint(step))
        with whole_folder(folder.path / "model") as scratch:
            export_model(manifest, scratch, DTYPES[precision])
        merged = _write_merged(trainer, manifest, precision)
        folder.update(finished=True, model_step=step, merged=merged)
    except OSError as error:
        raise RunError(f"cannot write {folder.path / 'model'}: {error}; make room, and launch again") from None
    return merged


def _write_merged(trainer: Trainer, manifest: Manifest, precision: str) -> bool:
    run, notice = trainer.folder, trainer.notice
    try:
        if (reason := why_merge(manifest)) is None:
            return False
        if not trainer.task.recipe.checkpoint.merge:
            notice(f"{reason}; `trainer export --merge` writes a model that does")
            return False
        notice(f"{reason}. The adapter is in {run / 'model'}, and is now merged into its base")
        # A folder of this name that no run wrote is the user's own export.
        if (run / "merged").exists():
            notice(f"what was in {run / 'merged'} is now in {(run / 'merged').rename(unused_name(run / 'merged.old'))}")
        with whole_folder(run / "merged") as scratch:
            export_model(manifest, scratch, DTYPES[precision], merge=True)
    except UserError as error:  # the base has gone, or a plugin has added to it: launching again would not help
        notice(f"no merged model is written: {error}")
        return False
    return True
