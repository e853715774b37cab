"""The BMTrain engine."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from trainer_backends.bmtrain import host
from trainer_backends.bmtrain.blocks import Blocks
from trainer_backends.bmtrain.library import bmt
from trainer_backends.bmtrain.patch import replace_llama_attn_with_bmt
from trainer_backends.bmtrain.updaters import OwnAdam, TorchUpdater
from trainer_core import api

T = TypeVar("T")


class BMTrainEngine(api.Engine):
    def __init__(
        self, model: nn.Module, spec: api.Spec, source: api.Source, world: api.World, zero_stage: int, offload: bool
    ) -> None:
        self._model, self._spec, self._world = model, spec, world
        self._blocks = Blocks(model, spec, zero_stage)
        optimizer = spec.recipe.optimizer
        is_adamw = optimizer.name.lower() in ("adam", "adamw") and not (optimizer.args or spec.own_optimizer)
        # In fp32 BMTrain's Adam couples the decay, which makes it another optimizer.
        own = is_adamw and spec.dtype != torch.float32
        self._updater = (OwnAdam if own else TorchUpdater)(self._blocks, spec, source, offload)
        self._sums: dict[nn.Parameter, torch.Tensor] = {}
        self._patch = replace_llama_attn_with_bmt()

    def accumulate(self, loss_fn: Callable[[nn.Module], torch.Tensor], last: bool) -> None:
        manager, stream = self._updater.manager, host.cuda.current_stream()
        bmt.config["load_stream"].wait_stream(stream)
        with self._blocks.gathered(backward=True):
            manager.backward(loss_fn(self._model) * (self._spec.loss_scale.value / manager.loss_scale))
        stream.wait_stream(bmt.config["load_stream"])
        # BMTrain would add the micro-batches in half precision.
        if self._spec.dtype != torch.float32 and (self._sums or not last):
            for storage in self._updater.storages:
                if storage in self._sums and storage.grad is not None:
                    self._sums[storage] += storage.grad
                elif storage.grad is not None:
                    self._sums[storage] = storage.grad.float()
            self._blocks.drop_gradients()

    def step(self, lr: float) -> api.Update:
        found = [(storage, self._sums.pop(storage, storage.grad)) for storage in self._updater.storages]
        gradients = [torch.zeros_like(storage) if gradient is None else gradient for storage, gradient in found]
        update = self._updater.step(gradients, lr, self._world)
        self._blocks.drop_gradients()
        return update

    def step_after(self, look: Callable[[Any], None], lr: float) -> api.Update:
        def gradients() -> Iterator[api.Slice]:
            found: dict[Any, Any] = {
                storage: self._sums.get(storage, storage.grad) for storage in self._updater.storages
            }
            for shard in self._blocks.shards({}):
                if (storage := shard.owner) in found:
                    yield shard.slice_of(torch.zeros_like(storage) if found[storage] is None else found[storage])

        look(gradients)
        return self.step(lr)

    def weights(self) -> Iterator[api.Slice]:
        return self._updater.weights()

    def evaluate(self, fn: Callable[[nn.Module], T]) -> T:
        bmt.config["load_stream"].wait_stream(host.cuda.current_stream())
        with self._blocks.gathered(backward=False):
            return fn(self._model)

    def state(self) -> Iterator[api.Slice]:
        return self._updater.state()

    def close(self) -> None:
        self._patch.close()
