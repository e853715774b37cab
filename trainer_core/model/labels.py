"""What a batch is, and how it marks a position that carries no loss. Needs no torch."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from trainer_core.errors import UserError

if TYPE_CHECKING:
    import torch

Batch = Mapping[str, "torch.Tensor"]
NO_LABEL = -100


def count_labels(batch: Batch) -> int:
    """On the host, after `with_places`."""
    if (count := len(batch["labelled"])) != int((batch["labels"] != NO_LABEL).sum()):
        raise UserError("a task changed a batch's labels after their places were found; return api.with_places(batch)")
    return count
