"""The two PyTorch engines. Tensor parallelism comes first, and leaves plain tensors for either to work on."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from trainer_backends.pytorch.tensor_parallel import split_model
from trainer_core import api

T = TypeVar("T")


class _TorchEngine(api.Engine):
    shows_gradients = True

    def __init__(self, model: nn.Module, spec: api.Spec, world: api.World, span: int) -> None:
        """`span` is how many ranks hold one copy of the model between them."""
        self._model, self._spec, self._world, self._span = model, spec, world, span
        self._shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
        self._boxes = {name: api.Box.whole(shape) for name, shape in self._shapes.items()}
        ways = world.ranks_per_replica
        self._mesh: Any = None
        if span > 1 or isinstance(self, Sharded):
            sizes = (world.size // span, span // ways, ways)
            self._mesh = init_device_mesh(world.device.type, sizes, mesh_dim_names=("copy", "shard", "tensor"))
        self._split = split_model(model, self._mesh["tensor"].get_group()) if ways > 1 else {}
        self._boxes |= self._split

    def _load(self, source: api.Source) -> None:
        parameters = dict(self._model.named_parameters())
        self._shards = [api.Shard(name, self._shapes[name], self._boxes[name], p) for name, p in parameters.items()]
        self._trained = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
        cut = bool(self._split) or isinstance(self, Sharded)
        self._optimizer = self._spec.make_optimizer(lambda group: (parameters[name] for name in group.names), cut=cut)
        api.spread_owners(self._shards, self._optimizer, self._world)
        api.load_shards(self._shards, self._optimizer, source)

    def step(self, lr: float) -> api.Update:
        gradients = []
        for parameter in self._trained.values():
            # An unused weight still decays and has its moments decay, as it does on the ZeRO engines.
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(_local(parameter.grad))
        if self._span == 1:
            update = api.clip_gradients(gradients, self._spec)
        else:
            replicas, ways = self._world.size // self._span, self._world.ranks_per_replica
            copies = [replicas * (1 if name in self._split else ways) for name in self._trained]
            update = api.clip_gradients(gradients, self._spec, self._world, copies)
        if update.applied:
            self._spec.set_rate(self._optimizer, lr)
            self._optimizer.step()
        # DDP's gradients are views of its buckets. Dropped, they would be held twice while the next ones add up.
        self._optimizer.zero_grad(set_to_none=isinstance(self, Sharded) or self._world.data_size == 1)
        return update

    def step_after(self, look: Callable[[Any], None], lr: float) -> api.Update:
        def gradient(owner: torch.Tensor) -> torch.Tensor:
            return torch.zeros_like(owner) if owner.grad is None else owner.grad

        look(lambda: (shard.slice_of(gradient(shard.owner)) for shard in self._shards if shard.name in self._trained))
        return self.step(lr)

    def state(self) -> Iterator[api.Slice]:
        return api.shard_state(self._shards, self._optimizer)


class Replicated(_TorchEngine):
    """fp32 weights under autocast, and DDP between replicas."""

    is_sharded = False

    def __init__(self, model: nn.Module, spec: api.Spec, source: api.Source, world: api.World) -> None:
        super().__init__(model, spec, world, world.ranks_per_replica)

        def allocate(name: str, empty: nn.Parameter) -> nn.Parameter:
            # autocast would not cast a norm's weight, so those stay in fp32 even when frozen.
            dtype = torch.float32 if empty.requires_grad or empty.ndim < 2 else spec.dtype
            return nn.Parameter(torch.empty_like(empty, dtype=dtype, device=world.device), empty.requires_grad)

        api.materialize(model, allocate)
        self._load(source)
        self._root: Any = api.Caller(model)
        if world.data_size > 1:
            # Allocate gradients now: DDP averages a gradient that is not yet in its bucket with other rounding.
            for parameter in self._trained.values():
                parameter.grad = torch.empty_like(parameter)
            # DDP warns when it looks for unused parameters and finds none.
            self._root.unused = nn.Parameter(torch.zeros(1, device=world.device))
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # broadcast_buffers is renamed
                self._root = DistributedDataParallel(
                    self._root,
                    process_group=self._mesh["copy"].get_group() if self._mesh else None,
                    init_sync=False,
                    broadcast_buffers=False,
                    gradient_as_bucket_view=True,
                    # Also keeps the buckets as first made, without which a resume would add in another order.
                    find_unused_parameters=True,
                )
            self._optimizer.zero_grad(set_to_none=False)

    def accumulate(self, loss_fn: Callable[[nn.Module], torch.Tensor], last: bool) -> None:
        with nullcontext() if last or self._world.data_size == 1 else self._root.no_sync():
            with self._autocast():
                loss = self._root(loss_fn)
            (loss * self._spec.loss_scale.value).backward()

    def evaluate(self, fn: Callable[[nn.Module], T]) -> T:
        with self._autocast():
            return fn(self._model)

    def _autocast(self) -> Any:
        dtype = self._spec.dtype
        return nullcontext() if dtype == torch.float32 else torch.autocast(self._world.device.type, dtype)


class Sharded(_TorchEngine):
    """FSDP2: each block is gathered in the compute type for as long as it is used."""

    can_gather = True

    def __init__(self, model: nn.Module, spec: api.Spec, source: api.Source, world: api.World, span: int) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        super().__init__(model, spec, world, span)
        api.materialize(model, lambda _, p: p if p.requires_grad else nn.Parameter(p.to(spec.dtype), False))
        mesh = self._mesh["shard"] if span == world.size else self._mesh["copy", "shard"]
        policy = MixedPrecisionPolicy(spec.dtype, torch.float32, cast_forward_inputs=False)
        self._root: Any = api.Caller(model)
        self._units: list[Any] = [*(model.get_submodule(name) for name in spec.blocks), self._root]
        for unit in self._units:
            fully_shard(unit, mesh=mesh, mp_policy=policy)
            if (group := unit._get_fsdp_state()._fsdp_param_group) is not None:
                self._take_over(group)
        self._root._apply(lambda tensor: torch.empty_like(tensor, device=world.device) if tensor.is_meta else tensor)
        place, count = self._mesh["shard"].get_local_rank(), self._mesh["shard"].size()
        self._boxes = {name: _rows_of(box, place, count) for name, box in self._boxes.items()}
        self._load(source)

    def _take_over(self, group: Any) -> None:
        group.post_backward = partial(_reduce_all, group, group.post_backward)

    def accumulate(self, loss_fn: Callable[[nn.Module], torch.Tensor], last: bool) -> None:
        self._root.set_requires_all_reduce(last)  # between copies; each micro-batch is still scattered within one
        (self._root(loss_fn) * self._spec.loss_scale.value).backward()

    def evaluate(self, fn: Callable[[nn.Module], T]) -> T:
        result: T = self._root(fn)
        for unit in self._units:
            unit.reshard()
        return result

    def evaluate_gathered(self, fn: Callable[[nn.Module], None], blocks: Sequence[str]) -> None:
        def gathered(model: nn.Module) -> None:
            units: list[Any] = [model.get_submodule(name) for name in blocks]
            for unit in units:
                unit.set_reshard_after_forward(False, recurse=False)
                unit.unshard()
            fn(model)
            for unit in units:
                unit.set_reshard_after_forward(True, recurse=False)

        self.evaluate(gathered)


def _reduce_all(group: Any, reduce: Callable[..., None], *args: Any) -> None:
    """Give unused weights a zero gradient before FSDP reduces, because another rank's rows may have used them."""
    for sharded in group.fsdp_params:
        whole = getattr(sharded, "_unsharded_param", None)
        if whole is not None and whole.requires_grad and whole.grad is None:
            whole.grad = torch.zeros_like(whole)
    reduce(*args)


def _rows_of(box: api.Box, place: int, count: int) -> api.Box:
    """Return one rank's part of `box`. FSDP shards the first dimension as torch.chunk does."""
    size = math.ceil(box.sizes[0] / count)
    start = min(place * size, box.sizes[0])
    return api.Box((box.offsets[0] + start, *box.offsets[1:]), (min(size, box.sizes[0] - start), *box.sizes[1:]))


def _local(tensor: Any) -> torch.Tensor:
    local: torch.Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return local
