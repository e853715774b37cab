"""Computes the tokens that several rows start with only once.

The model reads one packed row, which holds each row's tokens after those that it shares with an earlier row. In
attention, each row's queries meet the keys of the whole row.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainer_core.model.context_parallel import group_of
from trainer_core.model.kernels.attention import is_own_attention
from trainer_core.model.kernels.masks import SharedKeys, takes_spans
from trainer_core.model.labels import NO_LABEL, Batch
from trainer_core.model.rotary import rotaries_by_length
from trainer_core.model.vision import images_in

_PREFIX = "shared/"
_LEAST_SAVED = 0.1  # below this share of a batch, gathering the keys costs about what sharing saves


def with_plan(batch: Batch) -> dict[str, Tensor]:
    """Adds the indices that `packed_once` needs. They are found on the host, so that a GPU is never waited for."""
    if images_in(batch):  # the same tokens stand for different images
        return dict(batch)
    ids, labels = batch["input_ids"], batch["labels"]
    columns, lengths = torch.arange(ids.shape[1]), batch["lengths"].clamp(max=ids.shape[1])
    # A position with a label is never shared, since the rows' labels differ there.
    limits = torch.minimum(columns.where(labels != NO_LABEL, len(columns)).amin(1), lengths - 1)
    sources, skipped, count = torch.zeros_like(ids), torch.zeros_like(lengths), 0
    for row, (length, limit) in enumerate(zip(lengths.tolist(), limits.tolist(), strict=True)):
        if row:
            agrees = (ids[:row, :limit] == ids[row, :limit]) & (columns[:limit] < lengths[:row, None])
            skipped[row], earlier = agrees.cumprod(1).sum(1).max(0)
            sources[row] = sources[earlier]
        first = int(skipped[row])
        sources[row, first:length] = torch.arange(count, count := count + length - first)
    if count > (1 - _LEAST_SAVED) * ids.numel():
        return dict(batch)
    is_token = columns < lengths[:, None]
    own = (is_token & (columns >= skipped[:, None])).flatten().nonzero().flatten()
    plan = {
        "own": own,
        "sources": sources,
        "labelled": sources.flatten()[batch["labelled"]],
        "offsets": functional.pad((lengths - skipped).cumsum(0), (1, 0)).int(),
        "key_places": sources[is_token],
        "key_offsets": functional.pad(lengths.cumsum(0), (1, 0)).int(),
    }
    return {**batch, **{_PREFIX + name: tensor for name, tensor in plan.items()}}


def without_plan(batch: Batch) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in batch.items() if not name.startswith(_PREFIX)}


def can_share(model: Any) -> bool:
    """Whether a token's values depend only on the tokens before it, and attention can be told where those are."""
    if not takes_spans(model) or group_of(model) is not None or rotaries_by_length(model):
        return False
    return getattr(model.config.get_text_config(), "use_bidirectional_attention", None) not in (True, "all")


def packed_once(model: Any, batch: Batch) -> Batch | None:
    """Returns the batch as one row without the repeated tokens, or None if its rows must be computed whole.

    Its labels keep their order, and its `sources` give the place in that row of each of the batch's positions.
    """
    plan = {name.removeprefix(_PREFIX): tensor for name, tensor in batch.items() if name.startswith(_PREFIX)}
    if not (plan and can_share(model) and is_own_attention()):
        return None
    own = plan["own"]
    taken = {name: batch[name].flatten().index_select(0, own)[None] for name in ("input_ids", "labels")}
    return plan | taken | {"position_ids": (own % batch["input_ids"].shape[1])[None]}


def shared_keys(batch: Batch) -> SharedKeys | None:
    """Returns what attention needs of a batch from `packed_once`, or None for any other batch."""
    if "key_places" not in batch:
        return None
    return SharedKeys(batch["key_places"], batch["key_offsets"], batch["sources"], batch["own"])
