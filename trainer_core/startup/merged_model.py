"""Whether a LoRA run will also write a merged model, as far as that is known before it trains."""

import tempfile
from pathlib import Path

from trainer_core.model.adapters.adapter_base import lost_under_peft
from trainer_core.model.precision import settled_precision
from trainer_core.plugins.task import Task
from trainer_core.startup.blueprint import Blueprint
from trainer_core.startup.devices import DTYPES


def merged_bytes(task: Task, blueprint: Blueprint) -> int:
    """Zero if the adapter alone will do."""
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
