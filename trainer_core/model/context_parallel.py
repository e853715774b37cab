"""Context parallelism: shards each row among ranks, which trade positions for heads as in DeepSpeed-Ulysses."""

import math
from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from trainer_core.model.frozen import language_companions
from trainer_core.model.kernels.masks import reads_no_masks
from trainer_core.model.labels import NO_LABEL, Batch
from trainer_core.model.rotary import example_lengths

_GROUPS: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()


def why_rows_stay_whole(model: Any, ways: int) -> Iterator[str]:
    """Yields each reason why `cut_rows` cannot shard this model's rows among `ways` ranks, or nothing if it can.

    Call it from `Backend.check`. It also checks the companions that read the same rows.
    """
    others = language_companions(model).items()
    theirs = (f"in the {name}, {reason}" for name, other in others for reason in _why_whole(other, ways))
    yield from list(_why_whole(model, ways)) or theirs


def _why_whole(model: Any, ways: int) -> Iterator[str]:
    if not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is None:
        yield "context parallelism needs a next-token loss, and this model has no language-model head"
        return
    config = model.config.get_text_config()
    if not reads_no_masks(model) or config._attn_implementation != "sdpa":
        cause = f"{config.model_type}, as it is configured here, does not support context parallelism"
        yield f"{cause}; docs/reference/models.md lists the models that do"
    elif config.num_attention_heads % ways:
        yield f"{ways} does not divide the model's {config.num_attention_heads} attention heads"
    elif getattr(config, "attention_dropout", 0) or getattr(config, "attn_pdrop", 0):
        yield "dropout in attention needs a length x length tensor; set it to 0 in model.config"


def cut_rows(model: nn.Module, group: Any) -> None:
    """Turns on context parallelism, so that the built-in losses shard each row among the ranks of `group`.

    An engine calls it once on every rank, and the group's ranks must get the same batches. Each of them computes the
    full loss, and their gradients must be averaged.
    """
    _GROUPS.update(dict.fromkeys([model, *language_companions(model).values()], group))


def group_of(model: nn.Module) -> Any:
    return _GROUPS.get(model)


def own_part(batch: Batch, group: Any) -> Batch:
    """Returns this rank's positions of each row, or all if `group` is None. `offsets` still refer to the full rows."""
    if group is None:
        return batch
    (rows, length), ways = batch["labels"].shape, group.size()
    positions = batch.get("position_ids", torch.arange(length, device=batch["labels"].device).expand(rows, -1))
    part = {"input_ids": own_columns(batch["input_ids"], group), "position_ids": own_columns(positions, group)}
    part["labels"] = own_columns(batch["labels"], group, NO_LABEL)
    part["example_lengths"] = own_columns(example_lengths(batch), group)
    part["labelled"] = (part["labels"].flatten() != NO_LABEL).nonzero().flatten()
    if (offsets := batch.get("offsets")) is not None:  # the padding joins each row's last example
        part["offsets"] = offsets + offsets // length * (-length % ways)
    # The ranks were seeded alike, and would drop the same features.
    torch.manual_seed(int(torch.randint(2**31, ())) + group.rank())
    return part


def own_columns(values: Tensor, group: Any, filling: int = 0) -> Tensor:
    padded = functional.pad(values, (0, -values.shape[1] % group.size()), value=filling)
    return padded.chunk(group.size(), 1)[group.rank()].contiguous()


def summed(values: Tensor, group: Any) -> Tensor:
    """Sums `values` over the context-parallel group, or returns them unchanged if `group` is None."""
    total: Tensor = values if group is None else _Sum.apply(values, group)
    return total


def by_heads(tensors: Sequence[Tensor], group: Any) -> list[Tensor]:
    """Exchanges all heads at this rank's positions for this rank's heads at all positions.

    Key-value heads are repeated until they divide evenly among the ranks.
    """
    query, key, value = tensors
    times = math.lcm(key.shape[1], group.size()) // key.shape[1]
    # Under autocast, the rotary embedding may have upcast the query and key.
    repeated = query, *(one if times == 1 else one.repeat_interleave(times, 1) for one in (key, value))
    return [_AllToAll.apply(one.to(value.dtype), group, 1, 2) for one in repeated]


def by_positions(output: Tensor, group: Any) -> Tensor:
    """Reverses `by_heads`, for an attention output of shape (rows, positions, heads, features)."""
    exchanged: Tensor = _AllToAll.apply(output, group, 1, 2)
    return exchanged


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, group: Any, scattered: int, gathered: int) -> Tensor:
        context.back = group, gathered, scattered
        sent = torch.stack(tensor.chunk(group.size(), scattered))
        dist.all_to_all_single(received := torch.empty_like(sent), sent, group=group)
        return torch.cat(received.unbind(), gathered)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return _AllToAll.apply(gradient, *context.back), None, None, None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, group: Any) -> Tensor:
        context.ways = group.size()
        dist.all_reduce(total := values.clone(memory_format=torch.contiguous_format), group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return gradient * context.ways, None  # every rank has the same gradient
