"""A plugin that saves each step's micro-batches, so that a plain loop can train on the answers that a run sampled."""

from pathlib import Path

import torch

from trainer_core.model.labels import Batch
from trainer_core.plugins.callback import Callback, Step, Trainer
from trainer_core.plugins.hooks import hookimpl

NAME = "kept_batches"


class KeptBatches(Callback):
    def before_step(self, trainer: Trainer, step: Step) -> None:
        world = trainer.world
        if step.size and not world.rank % world.ranks_per_replica:
            batches = [dict(part.batch) for part in step.batches if not part.dummy]
            torch.save((batches, step.size.weight), trainer.folder / f"batches-{step.number}-{world.rank}.pt")


def read_batches(folder: Path, step: int) -> tuple[list[Batch], float]:
    """Returns the micro-batches of all replicas, and the step's weight."""
    each = [torch.load(file, weights_only=True) for file in sorted(folder.glob(f"batches-{step}-*.pt"))]
    return [batch for batches, _ in each for batch in batches], each[0][1]


@hookimpl
def trainer_register_callbacks() -> dict[str, type[Callback]]:
    return {NAME: KeptBatches}
