"""What a batch is, and how it marks a position that carries no loss. Needs no torch."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from trainer_core.errors import UserError

if TYPE_CHECKING:
    import torch

Batch = Mapping[str, "torch.Tensor"]
"""One micro-batch, as a mapping from names such as `input_ids` and `labels` to tensors. `Task.collate` returns one."""
NO_LABEL = -100
"""The label of a position that has no loss, such as padding or a prompt. It is transformers' ignore index, -100."""


def count_labels(batch: Batch) -> int:
    """Returns the number of labelled positions. Call it on a CPU batch that came from `with_places`."""
    if (count := len(batch["labelled"])) != int((batch["labels"] != NO_LABEL).sum()):
        raise UserError(
            "a task changed a batch's labels after their positions were recorded; return api.with_places(batch)"
        )
    return count
