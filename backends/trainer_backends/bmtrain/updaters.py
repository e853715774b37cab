"""The two ways to update BMTrain's flat buffers: with its own Adam, or with a torch optimizer."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from trainer_backends.bmtrain import host
from trainer_backends.bmtrain.blocks import Blocks
from trainer_backends.bmtrain.library import bmt
from trainer_core import api

# BMTrain keeps Adam's first moment in fp16, times the scale. Up to here that cannot overflow for a clipped gradient.
_LARGEST_MOMENT_SCALE = 2.0**15
_SURELY_FP16 = 60_000


class TorchUpdater:
    """The recipe's optimizer over fp32 master weights."""

    def __init__(self, blocks: Blocks, spec: api.Spec, source: api.Source, world: api.World, offload: bool) -> None:
        self._spec, self._world, self._offload = spec, world, offload
        self._members = {group: blocks.trained(number) for number, group in enumerate(spec.groups)}
        self.storages = [storage for members in self._members.values() for storage in members]
        self._masters: dict[nn.Parameter, torch.Tensor] = {}
        for storage in self.storages:
            device = torch.device("cpu") if offload else storage.device
            apart = offload or storage.dtype != torch.float32
            self._masters[storage] = torch.zeros_like(storage, dtype=torch.float32, device=device) if apart else storage
        self._optimizer = spec.make_optimizer(
            lambda group: map(self._masters.__getitem__, self._members[group]), cut=True
        )
        self._shards = blocks.shards(self._masters)
        api.spread_owners(self._shards, self._optimizer, world)
        api.load_shards(self._shards, self._optimizer, source)
        self._publish()
        self.manager = bmt.optim.OptimManager(1.0 if spec.dtype == torch.float16 else None, 2, float("inf"))

    def step(self, gradients: Sequence[torch.Tensor], lr: float) -> api.Update:
        gradients = [gradient.float() for gradient in gradients]
        if self._offload:  # all are sent, for one wait, and clipped where they will be used
            gradients = [gradient.to("cpu", non_blocking=True) for gradient in gradients]
            host.cuda.current_stream().synchronize()
        update = api.clip_gradients(gradients, self._spec, self._world)
        if update.applied:
            for master, gradient in zip(self._masters.values(), gradients, strict=True):
                master.grad = gradient
            self._spec.set_rate(self._optimizer, lr)
            self._optimizer.step()
            self._optimizer.zero_grad()
            self._publish()
        return update

    def state(self) -> Iterator[api.Slice]:
        return api.shard_state(self._shards, self._optimizer)

    def weights(self) -> Iterator[api.Slice]:
        return (shard.slice_of(shard.owner) for shard in self._shards)

    @torch.no_grad()
    def _publish(self) -> None:
        for storage, master in self._masters.items():
            if master is not storage:
                storage.copy_(master, non_blocking=True)


class OwnAdam(TorchUpdater):
    """BMTrain's Adam and OptimManager, for half precision. The torch optimizer only carries state in and out."""

    def __init__(self, blocks: Blocks, spec: api.Spec, source: api.Source, world: api.World, offload: bool) -> None:
        super().__init__(blocks, spec, source, world, offload)
        kind = bmt.optim.AdamOffloadOptimizer if offload else bmt.optim.AdamOptimizer
        settings = spec.recipe.optimizer
        self._adam = kind(spec.param_groups(self._members.__getitem__), betas=settings.betas, eps=settings.eps)
        self._scaled_moments = spec.dtype == torch.float16 and not offload
        self.manager.add_optimizer(self._adam)
        self._follow_scale()
        for storage, master in self._masters.items():
            stored = self._optimizer.state.pop(master, {})
            state = self._adam.state[storage]
            state.update(_param_fp32=master, step=int(stored.get("step", 0)))
            for kind in ("exp_avg", "exp_avg_sq"):
                state[kind] = stored[kind].mul_(self._moment_scale()) if stored else torch.zeros_like(master)
            if self._scaled_moments:
                state["exp_avg"] = state["exp_avg"].half()
            for staging in ("_param_fp16", "_grad_fp16") if offload else ():
                state[staging] = torch.empty(storage.shape, dtype=storage.dtype, pin_memory=storage.is_cuda)

    def step(self, gradients: Sequence[torch.Tensor], lr: float) -> api.Update:
        self._follow_scale()
        update = api.clip_gradients(gradients, self._spec, self._world, to_scale=self.manager.loss_scale)
        if not update.applied:
            return update
        for storage, gradient in zip(self.storages, gradients, strict=True):
            storage.grad = gradient.to(storage.dtype)
        self._spec.set_rate(self._adam, lr)
        counter = self._adam.state[self.storages[0]]
        before = counter["step"]
        # BMTrain's overflow check waits for the device, so skip it when the norm shows that every element fits.
        largest = min(update.grad_norm, self._spec.recipe.optimizer.clip_norm or math.inf) * self.manager.loss_scale
        self.manager.loss_scale_enabled = self._spec.dtype == torch.float16 and largest > _SURELY_FP16
        self.manager.step()  # skips if a sum of micro-batches does not fit in fp16
        return api.Update(update.grad_norm, applied=counter["step"] > before)

    def state(self) -> Iterator[api.Slice]:
        scale = self._moment_scale()
        for storage, master in self._masters.items():
            own = self._adam.state[storage]
            moments = {kind: own[kind] for kind in ("exp_avg", "exp_avg_sq")}
            if self._scaled_moments:
                moments = {
                    kind: value.to("cpu", torch.float32, copy=True).div_(scale) for kind, value in moments.items()
                }
            self._optimizer.state[master] = {"step": torch.tensor(float(own["step"])), **moments}
        yield from super().state()
        self._optimizer.state.clear()

    def _follow_scale(self) -> None:
        if (scale := min(self._spec.loss_scale.value, _LARGEST_MOMENT_SCALE)) != self.manager.loss_scale:
            self.manager._justify_scale(scale)

    def _moment_scale(self) -> float:
        return float(self.manager.loss_scale) if self._scaled_moments else 1.0
