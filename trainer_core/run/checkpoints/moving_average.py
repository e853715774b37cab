"""Shows a checkpoint with the moving average of `callbacks.ema` in place of the weights that trained."""

from dataclasses import replace

from trainer_core.errors import UserError
from trainer_core.run.checkpoints.manifest import Manifest


def with_moving_average(manifest: Manifest) -> Manifest:
    average = manifest.plugin_tensors_under("callbacks.ema/weights/")
    if not average:
        raise UserError(
            f"--ema: {manifest.folder} holds no moving average, since callbacks.ema was off when it was saved. "
            "Leave the flag out; `trainer export --average N` takes the mean of the last checkpoints instead"
        )
    return replace(manifest, tensors=manifest.tensors | average)
