"""The two PyTorch engines. Expert and tensor parallelism come first, and leave plain tensors for either to work on."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainer_backends.pytorch.expert_parallel import split_experts
from trainer_backends.pytorch.tensor_parallel import split_model
from trainer_core import api

T = TypeVar("T")


class _TorchEngine(api.Engine):
    shows_gradients = True

    def __init__(self, model: nn.Module, spec: api.Spec, world: api.World, mesh: api.Mesh) -> None:
        self._model, self._spec, self._world, self._mesh = model, spec, world, mesh
        self._shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
        self._replicas = mesh.ranks // mesh.tensor
        self._weights_mesh: Any = None
        if mesh.span > 1 or isinstance(self, Sharded):
            self._weights_mesh = mesh.device_mesh("weights", world.device.type)
        tensor_group = self._weights_mesh.get_group("tensor") if mesh.tensor > 1 else None
        self._split = split_model(model, tensor_group) if tensor_group else {}
        self._experts: dict[str, dict[str, api.Box]] = {}
        if mesh.expert > 1:
            self._experts_mesh = mesh.device_mesh("experts", world.device.type)
            self._experts = split_experts(model, self._experts_mesh.get_group("expert"), tensor_group)
        self._split |= {name: box for boxes in self._experts.values() for name, box in boxes.items()}
        self._boxes = {name: api.Box.whole(shape) for name, shape in self._shapes.items()} | self._split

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
        if self._mesh.span == 1:
            update = api.clip_gradients(gradients, self._spec)
        else:
            replicas, ways = self._mesh.ranks // self._mesh.span, self._mesh.tensor
            copies = [replicas * (1 if name in self._split else ways) for name in self._trained]
            update = api.clip_gradients(gradients, self._spec, self._world, copies)
        if update.applied:
            self._spec.set_rate(self._optimizer, lr)
            self._optimizer.step()
        # DDP's gradients are views of its buckets. Dropped, they would be held twice while the next ones add up.
        self._optimizer.zero_grad(set_to_none=isinstance(self, Sharded) or self._replicas == 1)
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

    def __init__(self, model: nn.Module, spec: api.Spec, source: api.Source, world: api.World, mesh: api.Mesh) -> None:
        super().__init__(model, spec, world, mesh)

        def allocate(name: str, empty: nn.Parameter) -> nn.Parameter:
            # autocast would not cast a norm's weight, so those stay in fp32 even when frozen.
            dtype = torch.float32 if empty.requires_grad or empty.ndim < 2 else spec.dtype
            return nn.Parameter(torch.empty_like(empty, dtype=dtype, device=world.device), empty.requires_grad)

        api.materialize(model, allocate)
        self._load(source)
        self._root: Any = api.Caller(model)
        if self._replicas > 1:
            # Allocate gradients now: DDP averages a gradient that is not yet in its bucket with other rounding.
            for parameter in self._trained.values():
                parameter.grad = torch.empty_like(parameter)
            # DDP warns when it looks for unused parameters and finds none.
            self._root.unused = nn.Parameter(torch.zeros(1, device=world.device))
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # broadcast_buffers is renamed
                self._root = DistributedDataParallel(
                    self._root,
                    process_group=self._weights_mesh.get_group("copy") if self._weights_mesh else None,
                    init_sync=False,
                    broadcast_buffers=False,
                    gradient_as_bucket_view=True,
                    # Also keeps the buckets as first made, without which a resume would add in another order.
                    find_unused_parameters=True,
                )
            self._optimizer.zero_grad(set_to_none=False)

    def accumulate(self, loss_fn: Callable[[nn.Module], torch.Tensor], last: bool) -> None:
        with nullcontext() if last or self._replicas == 1 else self._root.no_sync():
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

    def __init__(self, model: nn.Module, spec: api.Spec, source: api.Source, world: api.World, mesh: api.Mesh) -> None:
        super().__init__(model, spec, world, mesh)
        self.can_gather = not self._experts  # a replica cannot generate without the other ranks' experts
        api.materialize(model, lambda _, p: p if p.requires_grad else nn.Parameter(p.to(spec.dtype), False))
        # T5's blocks pass their position bias on as a view, which nothing changes in place.
        warnings.filterwarnings("ignore", r"FSDP2-wrapped module \(FSDP\w*T5Block\) returned a view")
        self._root: Any = api.Caller(model)
        self._units: list[Any] = []
        self._unsharded = {parameter: name for name, parameter in model.named_parameters()}
        for name in self._experts:
            self._shard(model.get_submodule(name), self._experts_mesh)
        for unit in (*map(model.get_submodule, spec.blocks), self._root):
            self._shard(unit, self._weights_mesh)
        if self._experts:
            _prefetch_in_order(model, self._units)
        self._root._apply(lambda tensor: torch.empty_like(tensor, device=world.device) if tensor.is_meta else tensor)
        self._load(source)

    def _shard(self, unit: Any, mesh: Any) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
        from torch.distributed.tensor import Shard

        place, count, dimensions = mesh.get_local_rank("shard"), mesh["shard"].size(), {}
        for parameter in unit.parameters():
            if name := self._unsharded.pop(parameter, None):
                dimensions[parameter] = self._dimension(self._boxes[name].sizes, count)
                self._boxes[name] = _part_of(self._boxes[name], dimensions[parameter], place, count)
        fully_shard(
            unit,
            mesh=mesh["copy", "shard"] if "copy" in mesh.mesh_dim_names else mesh["shard"],
            mp_policy=MixedPrecisionPolicy(self._spec.dtype, torch.float32, cast_forward_inputs=False),
            shard_placement_fn=lambda parameter: Shard(dimensions[parameter]),
        )
        self._units.append(unit)
        if (group := unit._get_fsdp_state()._fsdp_param_group) is not None:
            self._take_over(group)

    def _dimension(self, sizes: tuple[int, ...], shards: int) -> int:
        """Returns the dimension to shard. A stack of fewer experts than shards would be padded to one for each."""
        even = (dimension for dimension, size in enumerate(sizes) if size % shards == 0)
        return next(even, 0) if len(sizes) == 3 else 0

    def _take_over(self, group: Any) -> None:
        group.post_backward = partial(_reduce_all, group, group.post_backward)

    def accumulate(self, loss_fn: Callable[[nn.Module], torch.Tensor], last: bool) -> None:
        self._root.set_requires_all_reduce(last)  # between copies; each micro-batch is still scattered within one
        (self._root(loss_fn) * self._spec.loss_scale.value).backward()
        if not last:
            return
        # FSDP has averaged an expert's gradient over the ranks that hold it, but it has the tokens of more.
        weights = (self._trained[name] for boxes in self._experts.values() for name in boxes if name in self._trained)
        if gradients := [_local(one.grad) for one in weights if one.grad is not None]:
            torch._foreach_mul_(gradients, self._mesh.tensor / self._mesh.expert)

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


def _prefetch_in_order(model: nn.Module, units: Sequence[Any]) -> None:
    """FSDP overlaps a gather with computing only if the host runs ahead, and the host waits at each layer's experts."""
    for whole in (model, *api.companions_of(model).values()):
        others = {module for one in api.companions_of(whole).values() for module in one.modules()}
        own: list[Any] = [one for one in whole.modules() if one in units and one not in others]
        for unit, following in pairwise(own):
            unit.set_modules_to_forward_prefetch([following])


def _part_of(box: api.Box, dimension: int, place: int, count: int) -> api.Box:
    """Return one rank's part of `box`. FSDP shards a dimension as torch.chunk does."""
    offsets, sizes, size = list(box.offsets), list(box.sizes), math.ceil(box.sizes[dimension] / count)
    start = min(place * size, sizes[dimension])
    offsets[dimension], sizes[dimension] = offsets[dimension] + start, min(size, sizes[dimension] - start)
    return api.Box(tuple(offsets), tuple(sizes))


def _local(tensor: Any) -> torch.Tensor:
    local: torch.Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return local
