"""A third-party backend: torch's ZeroRedundancyOptimizer gives each tensor's optimizer state to one rank."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from trainer_core import api

if TYPE_CHECKING:
    from torch import Tensor, nn

REQUIRES_API = 1
T = TypeVar("T")


class ZeroRedundancy(api.Backend):
    def limits(self) -> dict[str, str]:
        return dict.fromkeys(("fp16", "bf16"), "the zero-redundancy backend computes in fp32 only")

    def prepare(self, model: nn.Module, spec: api.Spec, source: api.Source, world: api.World) -> api.Engine:
        return ZeroRedundancyEngine(model, spec, source, world)


class ZeroRedundancyEngine(api.Engine):
    is_sharded = False
    shows_gradients = True

    def __init__(self, model: nn.Module, spec: api.Spec, source: api.Source, world: api.World) -> None:
        import torch
        from torch.distributed.optim import ZeroRedundancyOptimizer

        def allocate(_: str, empty: nn.Parameter) -> nn.Parameter:
            return torch.nn.Parameter(torch.empty_like(empty, device=world.device), empty.requires_grad)

        def local_optimizer(groups: list[dict[str, Any]], **_: Any) -> torch.optim.Optimizer:
            own = {parameter for group in groups for parameter in group["params"]}
            return spec.make_optimizer(lambda group: (p for p in map(model.get_parameter, group.names) if p in own))

        self._model, self._spec, self._world = model, spec, world
        api.materialize(model, allocate)
        groups: Any = spec.param_groups(lambda group: map(model.get_parameter, group.names))
        self._optimizer = ZeroRedundancyOptimizer(groups, local_optimizer)  # type: ignore[arg-type]
        for group, local in zip(self._optimizer.param_groups, self._optimizer.optim.param_groups, strict=True):
            group.update({key: value for key, value in local.items() if key != "params"})
        self._shards = [api.Shard.whole(name, parameter) for name, parameter in model.named_parameters()]
        own = {parameter for group in self._optimizer.optim.param_groups for parameter in group["params"]}
        api.load_shards([shard for shard in self._shards if shard.owner in own], self._optimizer.optim, source)
        source.fill(shard.slice_of(shard.owner) for shard in self._shards if shard.owner not in own)
        self._gradients = []
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.grad = torch.zeros_like(parameter)
                self._gradients.append(parameter.grad)

    def accumulate(self, loss_fn: Callable[[nn.Module], Tensor], last: bool) -> None:
        (loss_fn(self._model) / self._world.size).backward()

    def step(self, lr: float) -> api.Update:
        return self.step_after(lambda gradients: None, lr)

    def step_after(self, look: Callable[[Any], None], lr: float) -> api.Update:
        import torch.distributed as dist

        for work in [dist.all_reduce(gradient, async_op=True) for gradient in self._gradients]:
            work.wait()
        look(lambda: (shard.slice_of(shard.owner.grad) for shard in self._shards if shard.owner.grad is not None))
        update = api.clip_gradients(self._gradients, self._spec)
        if update.applied:
            self._spec.set_rate(self._optimizer, lr)
            self._optimizer.step()
        self._optimizer.zero_grad(set_to_none=False)
        return update

    def evaluate(self, fn: Callable[[nn.Module], T]) -> T:
        return fn(self._model)

    def state(self) -> Iterator[api.Slice]:
        return api.shard_state(self._shards, self._optimizer.optim)


@api.hookimpl
def trainer_register_backends() -> dict[str, type[api.Backend]]:
    return {"zero-redundancy": ZeroRedundancy}
