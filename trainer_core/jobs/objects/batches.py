"""A user's batch, which may be a tensor, a tuple or a mapping, and may hold more than tensors."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import default_collate

from trainer_core.errors import UserError
from trainer_core.jobs.objects.parts import Parts
from trainer_core.model.rotary import own_frequencies


@dataclass(frozen=True)
class UserBatch:
    """The loop moves it to a device as it would a tensor."""

    content: Any
    rows: int
    weight: float = 0.0
    valid_numbers: Sequence[int] = ()

    def to(self, device: torch.device, non_blocking: bool = False) -> Self:
        moved = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, non_blocking=non_blocking), self.content)
        return replace(self, content=moved)

    def pin_memory(self) -> Self:
        pinned = tree_map_only(torch.Tensor, lambda tensor: tensor.cpu().pin_memory(), self.content)
        return replace(self, content=pinned)

    def entry(self, *keys: str) -> Any:
        known = self.content if isinstance(self.content, dict) else {}
        return next((known[key] for key in keys if known.get(key) is not None), None)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in tree_leaves(self.content) if isinstance(leaf, torch.Tensor)]

    @property
    def labels(self) -> torch.Tensor | None:
        is_pair = isinstance(self.content, list | tuple) and len(self.content) > 1
        found = self.content[-1] if is_pair else self.entry("labels", "target_ids")
        return found if isinstance(found, torch.Tensor) else None

    @property
    def tokens(self) -> int:
        mask, ids = self.entry("attention_mask"), self.entry("input_ids")
        if isinstance(mask, torch.Tensor) and mask.ndim == 2:
            return int(mask.count_nonzero())
        ids = ids if isinstance(ids, torch.Tensor) else next(iter(self.tensors), None)
        return self.rows if ids is None or ids.is_floating_point() else ids.numel()


def collated(parts: Parts, rows: Sequence[Any]) -> UserBatch:
    try:
        batch = (parts.collate or default_collate)(list(rows))
    except (RuntimeError, TypeError) as error:
        if parts.collate is not None:
            raise
        raise UserError(f"the rows cannot be stacked ({error}); pass a collate function that pads them") from None
    return UserBatch(dict(batch) if isinstance(batch, Mapping) else batch, len(rows))


def _output(parts: Parts, model: Any, batch: Any) -> Any:
    if parts.loss is not None:
        return parts.loss(model, batch)
    if isinstance(batch, dict):
        return model(**{key: value for key, value in batch.items() if key not in parts.side_keys})
    return model(*batch) if isinstance(batch, list | tuple) else model(batch)


def forward(parts: Parts, model: Any, batch: UserBatch) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The batch's mean loss, and the logits if they came with it."""
    mask = batch.entry("attention_mask")
    has_lengths = isinstance(mask, torch.Tensor) and mask.ndim == 2
    with own_frequencies(model, lambda: mask.sum(1, keepdim=True)) if has_lengths else nullcontext():
        output = _output(parts, model, batch.content)

    def member(name: str) -> Any:
        return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)

    loss = output if isinstance(output, torch.Tensor) else member("loss")
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else "no loss"
        if parts.loss is not None:
            raise UserError(f"the loss function returned {found}; return the batch's mean, as a tensor")
        raise UserError(f"the model returned {found}; put `labels` in the batch, or pass loss=fn(model, batch)")
    return loss.reshape(()).float(), member("logits")
