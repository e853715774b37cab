"""Writes a finished run's `model/` and, where its adapter alone would not behave as trained, `merged/`."""

from trainer_core.errors import RunError, UserError
from trainer_core.export.safetensors import export_model, why_merge
from trainer_core.parallel.world import from_first
from trainer_core.plugins.callback import Trainer
from trainer_core.run.checkpoints.choosing import about_damaged_best
from trainer_core.run.checkpoints.finding import cached
from trainer_core.run.checkpoints.manifest import Manifest
from trainer_core.run.run_writer import RunWriter
from trainer_core.run.sharing import fault_in_own
from trainer_core.startup.devices import DTYPES


def write_models(folder: RunWriter, trainer: Trainer, step: int, precision: str) -> bool:
    """Writes the model of `step`, and returns whether a merged model was written too. Call it on every rank."""
    last = trainer.progress.step
    with cached(folder.checkpoint(step), trainer.world) as checkpoint:
        if (fault := fault_in_own(checkpoint, trainer.world)) is None:
            return from_first(trainer.world, lambda: _write(folder, trainer, Manifest.read(checkpoint), precision))
    if step == last:
        message = f"the last checkpoint, {folder.checkpoint(step)}, is damaged: {fault}"
        raise RunError(f"{message}. No model is written; launch again to continue from the one before it")
    newest, best = folder.checkpoint(last), folder.checkpoint(step)
    raise RunError(from_first(trainer.world, lambda: about_damaged_best(best, fault, Manifest.read(newest))))


def _write(folder: RunWriter, trainer: Trainer, manifest: Manifest, precision: str) -> bool:
    try:
        folder.finish_moving()
        if folder.update(model_step=None).get("merged"):  # `model_step` returns when the new model is complete
            (folder.path / "merged").delete()  # it must never lie beside a newer adapter
        with folder.writing(folder.path / "model") as scratch:
            export_model(manifest, scratch, DTYPES[precision])
        merged = _write_merged(folder, trainer, manifest, precision)
        folder.sync_records()
        folder.update(finished=True, model_step=manifest.progress.step, merged=merged)
    except OSError as error:
        raise RunError(f"cannot write {folder.path / 'model'}: {error}; make room, and launch again") from None
    return merged


def _write_merged(folder: RunWriter, trainer: Trainer, manifest: Manifest, precision: str) -> bool:
    run, notice = folder.path, trainer.notice
    try:
        if (reason := why_merge(manifest)) is None:
            return False
        if not trainer.task.recipe.checkpoint.merge:
            notice(f"{reason}; `trainer export --merge` writes a model that does")
            return False
        notice(f"{reason}. The adapter is in {run / 'model'}, and is now merged into its base")
        # A folder of this name that no run wrote is the user's own export.
        if (run / "merged").exists():
            (run / "merged").move_to(aside := (run / "merged.old").unused())
            notice(f"what was in {run / 'merged'} is now in {aside}")
        with folder.writing(run / "merged") as scratch:
            export_model(manifest, scratch, DTYPES[precision], merge=True)
    except UserError as error:  # the base has gone, or a plugin has added to it: launching again would not help
        notice(f"no merged model is written: {error}")
        return False
    return True
