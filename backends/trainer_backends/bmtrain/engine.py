"""The BMTrain engine."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from trainer_backends.bmtrain import collectives, host
from trainer_backends.bmtrain.blocks import Blocks
from trainer_backends.bmtrain.library import bmt
from trainer_backends.bmtrain.patch import patch_blocks, replace_llama_attn_with_bmt
from trainer_backends.bmtrain.updaters import OwnAdam, TorchUpdater
from trainer_core import api

T = TypeVar("T")


class BMTrainEngine(api.Engine):
    can_gather = True
    shows_gradients = True

    def __init__(
        self, model: nn.Module, spec: api.Spec, source: api.Source, world: api.World, zero_stage: int, offload: bool
    ) -> None:
        self._model, self._spec = model, spec
        self._blocks = Blocks(model, spec, zero_stage)
        optimizer = spec.recipe.optimizer
        is_adamw = optimizer.name.lower() in ("adam", "adamw") and not (optimizer.args or spec.own_optimizer)
        # In fp32 BMTrain's Adam couples the decay, which makes it another optimizer.
        own = is_adamw and spec.dtype != torch.float32 and not spec.exact
        self._updater = (OwnAdam if own else TorchUpdater)(self._blocks, spec, source, world, offload)
        self._sums: dict[torch.Tensor, torch.Tensor] = {}
        self._patch = patch_blocks() if spec.exact else replace_llama_attn_with_bmt()

    def accumulate(self, loss_fn: Callable[[nn.Module], torch.Tensor], last: bool) -> None:
        manager, stream = self._updater.manager, host.cuda.current_stream()
        bmt.config["load_stream"].wait_stream(stream)
        if self._spec.exact:
            return self._accumulate_in_order(loss_fn, self._spec.exact, last)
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

    def _accumulate_in_order(
        self, loss_fn: Callable[[nn.Module], torch.Tensor], total: api.OrderedSum, last: bool
    ) -> None:
        storages = self._updater.storages

        def send(whole: torch.Tensor, own: torch.Tensor) -> Callable[[], None]:
            storage = next(one for one in storages if one.grad is not None and one.grad.data_ptr() == own.data_ptr())
            total.add(storage, whole)
            storage.grad = None  # drop the placeholder that BMTrain allocated for the result
            return total.wait

        with collectives.reducing_by(send), self._blocks.gathered(backward=True):
            (loss_fn(self._model) * self._spec.loss_scale.value).backward()  # its manager would divide by the ranks
        host.cuda.current_stream().wait_stream(bmt.config["load_stream"])
        for storage in storages if last else ():
            if (found := total.take(storage)) is not None:
                self._sums[storage] = found

    def step(self, lr: float) -> api.Update:
        gradients = [self._gradient(storage) for storage in self._updater.storages]
        self._sums.clear()
        update = self._updater.step(gradients, lr)
        self._blocks.drop_gradients()
        return update

    def step_after(self, look: Callable[[Any], None], lr: float) -> api.Update:
        def gradients() -> Iterator[api.Slice]:
            trained = set(self._updater.storages)
            for shard in self._blocks.shards({}):
                if shard.owner in trained:
                    yield shard.slice_of(self._gradient(shard.owner))

        look(gradients)
        return self.step(lr)

    def _gradient(self, storage: torch.Tensor) -> torch.Tensor:
        found = self._sums.get(storage, storage.grad)
        return torch.zeros_like(storage) if found is None else found

    def weights(self) -> Iterator[api.Slice]:
        return self._updater.weights()

    def evaluate(self, fn: Callable[[nn.Module], T]) -> T:
        bmt.config["load_stream"].wait_stream(host.cuda.current_stream())
        with self._blocks.gathered(backward=False):
            return fn(self._model)

    def evaluate_gathered(self, fn: Callable[[nn.Module], None], blocks: Sequence[str]) -> None:
        bmt.config["load_stream"].wait_stream(host.cuda.current_stream())
        with self._blocks.held(blocks):
            self.evaluate(fn)

    def state(self) -> Iterator[api.Slice]:
        return self._updater.state()

    def close(self) -> None:
        self._patch.close()
