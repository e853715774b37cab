"""Plain PyTorch: DDP or FSDP2, with tensor, context and expert parallelism."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Literal

from pydantic import PositiveInt

from trainer_backends.pytorch import estimates
from trainer_core import api

if TYPE_CHECKING:
    from torch import nn


class PyTorchOptions(api.Options):
    strategy: Literal["ddp", "fsdp"] = "ddp"
    """How the model is distributed over the ranks. `ddp` keeps a full copy on each replica, and `fsdp` shards the
    weights, gradients and optimizer state.
    """
    shard_within: Literal["job", "node"] | PositiveInt = "job"
    """The group of ranks over which `fsdp` shards one copy of the model: `job` for all ranks, `node` for the ranks of
    each node, or a number of ranks. The model is replicated across the groups. `ddp` ignores this key.
    """
    tensor_parallel: PositiveInt = 1
    """The number of ranks that split each layer's weight matrices between them (tensor parallelism). It must divide the
    number of ranks and the model's numbers of attention heads and key-value heads.
    """
    context_parallel: PositiveInt = 1
    """The number of ranks that split each sequence between them (context parallelism), for sequences that are too long
    for one device. It must divide the number of ranks and the model's number of attention heads.
    """
    expert_parallel: PositiveInt = 1
    """The number of ranks that divide each layer's experts between them (expert parallelism), in a mixture-of-experts
    model. It needs `fsdp`, and must divide the number of experts and the number of ranks in `shard_within`. Each of
    those ranks still trains on its own rows.
    """


class PyTorch(api.Backend):
    Options = PyTorchOptions
    options: PyTorchOptions
    variants = (
        {"strategy": "ddp"},
        {"strategy": "fsdp", "shard_within": "node"},
        {"strategy": "fsdp"},
        *({"strategy": "fsdp", "expert_parallel": ways} for ways in (2, 4, 8, 16, 32, 64)),
        {"strategy": "fsdp", "shard_within": "node", "expert_parallel": 8},
        *({"strategy": "fsdp", key: ways} for key in ("tensor_parallel", "context_parallel") for ways in (2, 4, 8)),
    )

    def check(self, model: nn.Module, spec: api.Spec, layout: api.Layout) -> Iterator[api.Problem]:
        from trainer_backends.pytorch.tensor_parallel import plan_faults

        ways, ranks, key = self.options.tensor_parallel, layout.ranks, "backends.pytorch.tensor_parallel"
        span = self._mesh(ranks, layout.ranks_per_node).span
        if self.options.context_parallel > 1:
            yield from self._context_problems(model, ranks)
        if self.options.expert_parallel > 1:
            yield from self._expert_problems(model, span)
        if ways > 1 and (faults := plan_faults(model, ways)):
            nearest = _nearest(ways, ranks, lambda n: n == 1 or not plan_faults(model, n))
            yield api.Problem(f"{faults[0]}; the nearest that works is {nearest}", key)
        elif ranks % ways:
            fitting = max(1, round(layout.ranks_per_node / ways)) * ways
            yield api.Problem(f"{ranks} ranks do not divide into groups of {ways}; use --nproc {fitting}", key)
        elif span % ways or ranks % span:
            message = f"{span} does not fit {ranks} ranks; the nearest that works is"
            nearest = _nearest(span, ranks, lambda n: n % ways == 0)
            yield api.Problem(f"{message} {nearest}", "backends.pytorch.shard_within")

    def _context_problems(self, model: nn.Module, ranks: int) -> Iterator[api.Problem]:
        ways, key = self.ranks_per_replica(), "backends.pytorch.context_parallel"  # both keys split the heads
        if ranks % ways:
            yield api.Problem(
                f"{ranks} ranks do not divide into groups of {ways}; use --nproc {-(-ranks // ways) * ways}", key
            )
        for reason in api.why_rows_stay_whole(model, ways):
            yield api.Problem(reason if ";" in reason else f"{reason}; change or remove this key", key)

    def _expert_problems(self, model: nn.Module, span: int) -> Iterator[api.Problem]:
        from trainer_backends.pytorch.expert_parallel import expert_faults

        ways, key = self.options.expert_parallel, "backends.pytorch.expert_parallel"
        if self.options.strategy != "fsdp":
            yield api.Problem("needs FSDP; add backends.pytorch.strategy=fsdp", key)
        elif faults := expert_faults(model, 1):
            yield api.Problem(f"{faults[0]}; remove this key", key)
        elif faults := expert_faults(model, ways):
            nearest = _nearest(ways, span, lambda n: not expert_faults(model, n))
            yield api.Problem(f"{faults[0]}; the nearest that works is {nearest}", key)
        elif span % ways:
            cause = f"{ways} does not divide the number of ranks that shard the model, {span}"
            flag = "--nproc" if self.options.shard_within == "job" else "backends.pytorch.shard_within"
            yield api.Problem(f"{cause}; lower it, or make {flag} a multiple of {ways}", key)

    def limits(self) -> dict[str, str]:
        limits = {}
        if self.options.tensor_parallel > 1 or self.options.strategy == "fsdp":
            limits["coupled_optimizers"] = "this optimizer needs all tensors on one rank, and these options shard them"
        if self.options.tensor_parallel > 1:
            limits["quantize"] = "tensor_parallel would split a layer in the middle of its 4-bit quantization blocks"
        return limits

    def memory(self, size: api.ModelSize, layout: api.Layout) -> api.Memory:
        return estimates.memory(size, self._mesh(layout.ranks, layout.ranks_per_node), self.shards_weights(layout))

    def traffic(self, size: api.ModelSize, step: api.StepSize, layout: api.Layout) -> api.Traffic:
        return estimates.traffic(size, step, self._mesh(layout.ranks, layout.ranks_per_node), layout.ranks_per_node)

    def copies(self, layout: api.Layout) -> int:
        return layout.ranks // self._mesh(layout.ranks, layout.ranks_per_node).span

    def shards_weights(self, layout: api.Layout) -> bool:
        return self.options.strategy == "fsdp"

    def autocasts(self) -> bool:
        return self.options.strategy == "ddp"

    def why_not_exact(self) -> str | None:
        if self.options.context_parallel > 1:
            return "context_parallel splits the sums over a sequence across ranks, which changes their rounding"
        if self.options.tensor_parallel > 1:
            return "tensor_parallel splits matrix multiplications across ranks, which changes their rounding"
        if self.options.expert_parallel > 1:
            return "expert_parallel adds up several ranks' tokens in one product, which changes its rounding"
        return None

    def ranks_per_replica(self) -> int:
        return self.options.tensor_parallel * self.options.context_parallel

    def ranks_per_row(self) -> int:
        return self.options.context_parallel

    def describe(self) -> str:
        kinds = {"tensor": self.options.tensor_parallel, "context": self.options.context_parallel}
        kinds["expert"] = self.options.expert_parallel
        return self.options.strategy.upper() + "".join(
            f", {kind}-parallel over {n}" for kind, n in kinds.items() if n > 1
        )

    def prepare(self, model: nn.Module, spec: api.Spec, source: api.Source, world: api.World) -> api.Engine:
        from trainer_backends.pytorch.engine import Replicated, Sharded

        mesh = self._mesh(world.size, world.local_size)
        if mesh.context > 1:  # to the engine, each part of a row is data like any other
            api.cut_rows(model, mesh.device_mesh("rows", world.device.type).get_group("context"))
        if spec.exact:
            from trainer_backends.pytorch.exact import Exact

            return Exact(model, spec, source, world, mesh)
        return (Replicated if self.options.strategy == "ddp" else Sharded)(model, spec, source, world, mesh)

    def _mesh(self, ranks: int, per_node: int) -> api.Mesh:
        options = self.options
        within = options.shard_within if options.strategy == "fsdp" else options.tensor_parallel
        return api.Mesh(
            ranks=ranks,
            span=within if isinstance(within, int) else per_node if within == "node" else ranks,
            context=options.context_parallel,
            tensor=options.tensor_parallel,
            expert=options.expert_parallel,
        )


def _nearest(ways: int, ranks: int, works: Callable[[int], bool]) -> int:
    return min((n for n in range(1, ranks + 1) if ranks % n == 0 and works(n)), key=lambda n: abs(n - ways))


@api.hookimpl
def trainer_register_backends() -> dict[str, type[api.Backend]]:
    return {"pytorch": PyTorch}
