"""A run's counters. With the weights and the optimizer's state, they are all that a resume needs."""

import math
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Progress:
    step: int = 0
    rows: int = 0
    """The position in the data. Random state needs no such counter, because it is seeded by the step."""
    tokens: int = 0
    label_tokens: int = 0
    updates: int = 0
    bad_steps: int = 0
    """The number of consecutive steps, up to now, whose loss or gradient was not finite."""
    diverged: bool = False
    """Whether the last validation's loss was not finite."""
    lr: float = 0.0
    loss_scale: float | None = None
    steps_at_scale: int = 0
    best_step: int | None = None
    best_loss: float | None = None
    since_best: int = 0
    """The validations since the best one, counting only those that followed an update."""
    valid_step: int | None = None
    valid_loss: float | None = None
    valid_updates: int = 0
    """The value of `updates` at the last validation."""
    epoch_loss_sum: float = 0.0
    epoch_weight: float = 0.0
    """The summed weight of the steps since the last epoch ended, by which `epoch_loss_sum` is divided."""
    seconds: float = field(default=0.0, compare=False)
    """The time that this run's steps have taken."""
    recent: list[list[float]] = field(default_factory=list)
    """The loss and gradient norm of the latest updates, for `train.spikes`."""
    first_spike: int | None = None
    """The step of the first spike since the last update."""
    idle_steps: int | None = 0
    """The number of steps without a gradient. It is None once any step has had one."""

    def validated(self, loss: float | None, is_passed_over: bool = False) -> "Progress":
        """Return the progress after a validation with this loss. The loss is None if there is no validation data."""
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
