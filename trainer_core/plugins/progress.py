"""How far a run has come. With the weights and the optimizer's state, this is all that a resume needs."""

import math
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Progress:
    step: int = 0
    rows: int = 0
    """The data position. Random state needs none: it is seeded by the step."""
    tokens: int = 0
    label_tokens: int = 0
    updates: int = 0
    bad_steps: int = 0
    """In a row, up to now."""
    diverged: bool = False
    """Whether the last validation's loss was not finite."""
    lr: float = 0.0
    loss_scale: float | None = None
    steps_at_scale: int = 0
    best_step: int | None = None
    best_loss: float | None = None
    since_best: int = 0
    """Validations that followed an update."""
    valid_step: int | None = None
    valid_loss: float | None = None
    valid_updates: int = 0
    """Of the last validation."""
    epoch_loss_sum: float = 0.0
    epoch_weight: float = 0.0
    """Of the steps since an epoch last ended."""
    seconds: float = field(default=0.0, compare=False)
    """That these steps took, in this run."""
    recent: list[list[float]] = field(default_factory=list)
    """Under `train.spikes`: the loss and gradient norm of the last updates."""
    first_spike: int | None = None
    """Of those since the last update."""
    idle_steps: int | None = 0
    """That had no gradient. None once any step has had one."""

    def validated(self, loss: float | None, is_passed_over: bool = False) -> "Progress":
        """After a validation, or with None where there is no data for one."""
        done = replace(self, diverged=loss is not None and not math.isfinite(loss))
        if not self.step or loss is None:
            return done
        finite = None if done.diverged else loss
        done = replace(done, valid_step=self.step, valid_loss=finite, valid_updates=self.updates)
        if is_lowest(loss, self.best_loss):
            return replace(done, best_step=self.step, best_loss=loss, since_best=0)
        could_improve = self.updates > self.valid_updates and not is_passed_over
        return replace(done, since_best=self.since_best + could_improve)


def is_lowest(loss: float | None, best: float | None) -> bool:
    return loss is not None and loss < (math.inf if best is None else best)
