"""The engine for exact runs. FSDP gathers the weights, and an ordered sum replaces its gradient reduction.

`ddp` uses this engine too, unsharded, so that both strategies compute from half-precision copies as BMTrain does.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from trainer_backends.pytorch.engine import Sharded
from trainer_core import api


class Exact(Sharded):
    """Each rank adds one N-th of a unit's gradient. Ranks that hold the same shard pool theirs at the end of a step."""

    def __init__(self, model: nn.Module, spec: api.Spec, source: api.Source, world: api.World, mesh: api.Mesh) -> None:
        assert spec.exact is not None
        self._sum, self._copies = spec.exact, world.size // mesh.span
        self._groups: dict[Any, list[Any]] = {}
        super().__init__(model, spec, source, world, mesh)

    def _take_over(self, group: Any) -> None:
        if trained := [sharded for sharded in group.fsdp_params if sharded.sharded_param.requires_grad]:
            self._groups[group] = trained
            group.post_backward = partial(self._send, group, group.post_backward)

    def accumulate(self, loss_fn: Callable[[nn.Module], torch.Tensor], last: bool) -> None:
        (self._root(loss_fn) * self._spec.loss_scale.value).backward()
        for group, trained in self._groups.items() if last else ():
            if (total := self._sum.take(group)) is None:
                continue
            if self._copies > 1:
                own, total = total, total.new_empty(self._copies, len(total))
                dist.all_gather(list(total), own, group=self._weights_mesh.get_group("copy"))
            for sharded, part in zip(trained, self._cut(total.view(-1), trained), strict=True):
                shape = sharded.sharded_size
                sharded.sharded_param.grad = sharded.to_sharded_dtensor(part[: shape.numel()].view(shape))

    def _send(self, group: Any, post_backward: Callable[..., None], *args: Any) -> None:
        self._sum.wait()  # for the previous unit's gradients, which were sent during this backward pass
        trained, ranks = self._groups[group], self._world.size
        size = -(-sum(sharded.padded_sharded_param_size.numel() for sharded in trained) // self._copies)
        by_shard = torch.zeros(self._mesh.span, self._copies * size, dtype=self._spec.dtype, device=self._world.device)
        for sharded, places in zip(trained, self._cut(by_shard, trained), strict=True):
            whole = getattr(sharded, "_unsharded_param", None)
            if whole is not None and whole.grad is not None:
                gradient = whole.grad
                if dimension := sharded.fsdp_placement.dim:  # which then divides evenly
                    gradient = gradient.unflatten(dimension, (self._mesh.span, -1)).movedim(dimension, 0)
                full, rest = divmod(len(gradient := gradient.reshape(-1)), places.shape[1])
                places[:full] = gradient[: len(gradient) - rest].view(full, places.shape[1])
                places[full : full + 1, :rest] = gradient[len(gradient) - rest :]
                whole.grad = None  # FSDP then has nothing to reduce
        post_backward(*args)
        self._sum.add(group, by_shard.view(self._mesh.span, self._copies, size).transpose(0, 1).reshape(ranks * size))

    @staticmethod
    def _cut(joined: torch.Tensor, trained: list[Any]) -> list[torch.Tensor]:
        sizes = [sharded.padded_sharded_param_size.numel() for sharded in trained]
        return list(joined[..., : sum(sizes)].split(sizes, -1))
