"""How far a run has come. With the weights and the optimizer's state, this is all that a resume needs."""

from dataclasses import dataclass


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
    epoch_loss_sum: float = 0.0
    epoch_weight: float = 0.0
    """Of the steps since an epoch last ended."""
