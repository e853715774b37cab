"""Whether the disk can hold a run's checkpoints."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from trainer_core.errors import Problem, UserError
from trainer_core.files import size_in_words
from trainer_core.model.adapters.adapter_base import lost_under_peft
from trainer_core.model.precision import settled_precision
from trainer_core.plugins.task import Task
from trainer_core.run.checkpoints.manifest import step_folders
from trainer_core.run.plan import Plan
from trainer_core.startup.blueprint import Blueprint
from trainer_core.startup.devices import DTYPES
from trainer_core.startup.setup import Setup
from trainer_core.stores import StorePath


def check_disk_space(setup: Setup, run: StorePath, step: int, plan: Plan, notice: Callable[[str], None]) -> None:
    if not run.is_local:
        return
    folder = run.path
    rules, size = setup.recipe.checkpoint, setup.checkpoint_bytes
    model, merged = 4 * setup.blueprint.saved_weights, _merged_bytes(setup.task, setup.blueprint)

    def coming(period: int | str | None) -> int:
        return plan.periods(plan.steps, period or 0) - plan.periods(step, period or 0)

    saves = plan.steps - step
    if not (rules.every == "auto" or rules.every_minutes or rules.keeps_best):
        periodic = (rules.period, rules.keep_every, rules.snapshot_every)
        ends_on_one = any(plan.ends_period(plan.steps, period or 0) for period in periodic)
        saves = min(saves, sum(map(coming, periodic)) + (not ends_on_one))
    # The oldest checkpoint is deleted only once the new one is complete.
    at_once = 2 if rules.keep == "all" else rules.keep + 1 + rules.keeps_best
    needed = min(saves, max(1, at_once - len(step_folders(run / "checkpoints"))))
    kept = max(needed, coming(rules.period)) if rules.keep == "all" else min(saves, needed + coming(rules.keep_every))
    free = shutil.disk_usage(next(path for path in (folder, *folder.absolute().parents) if path.exists())).free
    on_disk = f"the disk has {size_in_words(free)} free"
    if free < (least := needed * size + model):
        need = f"{needed} checkpoints of {size_in_words(size)} and the model need {size_in_words(least)}"
        raise UserError(Problem(f"{need}, and {on_disk}; make room, lower checkpoint.keep or change disks", "run_dir"))
    if free < least + merged and not (folder / "merged").is_dir():  # an old merged/ is deleted first
        need = f"the checkpoints and the adapter need {size_in_words(least)}"
        fix = "make room, or set checkpoint.precision=bf16 or checkpoint.merge=false"
        raise UserError(Problem(f"{need}, and a merged model {size_in_words(merged)}, but {on_disk}; {fix}", "run_dir"))
    if free < (in_all := kept * size + (1 + coming(rules.snapshot_every)) * model + merged):
        notice(f"all that this run keeps will take {size_in_words(in_all)}, and {on_disk}")


def _merged_bytes(task: Task, blueprint: Blueprint) -> int:
    """Returns the size of the merged model that a LoRA run will also write, or 0 if it writes only the adapter."""
    if blueprint.adapter is None or not task.recipe.checkpoint.merge:
        return 0
    with tempfile.TemporaryDirectory() as scratch:
        task.save_assets(blueprint.model, Path(scratch))
        blueprint.adapter.save_config(Path(scratch))
        reasons = lost_under_peft(Path(scratch), task.recipe.model, bool(blueprint.quantized))
    if not reasons:
        return 0
    precision = settled_precision(task.recipe.checkpoint.precision, task.recipe.model, "checkpoint.precision")
    return blueprint.own_weights * DTYPES[precision].itemsize
