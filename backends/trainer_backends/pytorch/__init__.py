"""Plain PyTorch: DDP or FSDP2, with or without tensor parallelism."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from pydantic import PositiveInt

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
    for one device. It must divide the number of ranks, and cannot be combined with `tensor_parallel`.
    """


class PyTorch(api.Backend):
    Options = PyTorchOptions
    options: PyTorchOptions
    variants = (
        {"strategy": "ddp"},
        {"strategy": "fsdp", "shard_within": "node"},
        {"strategy": "fsdp"},
        *({"strategy": "fsdp", key: ways} for key in ("tensor_parallel", "context_parallel") for ways in (2, 4, 8)),
    )

    def check(self, model: nn.Module, spec: api.Spec, layout: api.Layout) -> Iterator[api.Problem]:
        from trainer_backends.pytorch.tensor_parallel import plan_faults

        ways, ranks, key = self.options.tensor_parallel, layout.ranks, "backends.pytorch.tensor_parallel"
        if self.options.context_parallel > 1:
            yield from self._context_problems(model, ranks)
        if ways > 1 and (faults := plan_faults(model, ways)):
            able = [n for n in range(1, ranks + 1) if ranks % n == 0 and (n == 1 or not plan_faults(model, n))]
            yield api.Problem(f"{faults[0]}; the nearest that works is {min(able, key=lambda n: abs(n - ways))}", key)
        elif ranks % ways:
            fitting = max(1, round(layout.ranks_per_node / ways)) * ways
            yield api.Problem(f"{ranks} ranks do not divide into groups of {ways}; use --nproc {fitting}", key)
        elif (span := self._shard_span(ranks, layout.ranks_per_node)) % ways or ranks % span:
            able = [n for n in range(ways, ranks + 1, ways) if ranks % n == 0]
            message = f"{span} does not fit {ranks} ranks; the nearest that works is"
            yield api.Problem(f"{message} {min(able, key=lambda n: abs(n - span))}", "backends.pytorch.shard_within")

    def _context_problems(self, model: nn.Module, ranks: int) -> Iterator[api.Problem]:
        ways, key = self.options.context_parallel, "backends.pytorch.context_parallel"
        if self.options.tensor_parallel > 1:
            yield api.Problem(
                "cannot be combined with tensor_parallel, which also splits the heads; use one of them, with fsdp", key
            )
        elif ranks % ways:
            yield api.Problem(
                f"{ranks} ranks do not divide into groups of {ways}; use --nproc {-(-ranks // ways) * ways}", key
            )
        for reason in api.why_rows_stay_whole(model, ways):
            yield api.Problem(reason if ";" in reason else f"{reason}; change or remove this key", key)

    def limits(self) -> dict[str, str]:
        limits = {}
        if self.options.tensor_parallel > 1 or self.options.strategy == "fsdp":
            limits["coupled_optimizers"] = "this optimizer needs all tensors on one rank, and these options shard them"
        if self.options.tensor_parallel > 1:
            limits["quantize"] = "tensor_parallel would split a layer in the middle of its 4-bit quantization blocks"
        return limits

    def memory(self, size: api.ModelSize, layout: api.Layout) -> api.Memory:
        ways, total = self.options.tensor_parallel, size.trained + size.frozen
        share = (size.outside_blocks + (total - size.outside_blocks) / ways) / total
        sharded = self.options.strategy == "fsdp"
        if sharded:
            share /= self._shard_span(layout.ranks, layout.ranks_per_node) / ways
        held = share * (4 * size.trained * (1 + size.state_per_weight) + size.itemsize * size.frozen)
        gradients = share * 4 * size.trained
        if sharded:
            gathered = size.itemsize * (size.outside_blocks + 2 * size.largest_block / ways)
            reducing = (size.itemsize + 8) * max(size.outside_blocks, size.largest_block / ways) * size.trained / total
            return api.Memory(held + gathered + gradients * size.accumulates, held + gathered + gradients + reducing)
        casts = share * size.itemsize * size.trained if size.itemsize < 4 else 0
        return api.Memory(held + casts + gradients * (size.accumulates or layout.ranks > ways), held + gradients)

    def copies(self, layout: api.Layout) -> int:
        is_sharded = self.options.strategy == "fsdp"
        span = self._shard_span(layout.ranks, layout.ranks_per_node) if is_sharded else self.options.tensor_parallel
        return layout.ranks // span

    def shards_weights(self, layout: api.Layout) -> bool:
        return self.options.strategy == "fsdp"

    def why_not_exact(self) -> str | None:
        if self.options.context_parallel > 1:
            return "context_parallel splits the sums over a sequence across ranks, which changes their rounding"
        if self.options.tensor_parallel > 1:
            return "tensor_parallel splits matrix multiplications across ranks, which changes their rounding"
        return None

    def ranks_per_replica(self) -> int:
        return self.options.tensor_parallel * self.options.context_parallel

    def ranks_per_row(self) -> int:
        return self.options.context_parallel

    def describe(self) -> str:
        kinds = {"tensor": self.options.tensor_parallel, "context": self.options.context_parallel}
        return self.options.strategy.upper() + "".join(
            f", {kind}-parallel over {n}" for kind, n in kinds.items() if n > 1
        )

    def prepare(self, model: nn.Module, spec: api.Spec, source: api.Source, world: api.World) -> api.Engine:
        from trainer_backends.pytorch.engine import Replicated, Sharded

        if (ways := self.options.context_parallel) > 1:
            from torch.distributed import new_subgroups

            api.cut_rows(model, new_subgroups(ways)[0])
            world = replace(world, ranks_per_replica=1)  # to the engine, each part of a row is data like any other
        if spec.exact:
            from trainer_backends.pytorch.exact import Exact

            is_sharded = self.options.strategy == "fsdp"
            return Exact(
                model, spec, source, world, self._shard_span(world.size, world.local_size) if is_sharded else 1
            )
        if self.options.strategy == "ddp":
            return Replicated(model, spec, source, world)
        return Sharded(model, spec, source, world, self._shard_span(world.size, world.local_size))

    def _shard_span(self, ranks: int, per_node: int) -> int:
        within = self.options.shard_within if self.options.strategy == "fsdp" else "job"
        return within if isinstance(within, int) else per_node if within == "node" else ranks


@api.hookimpl
def trainer_register_backends() -> dict[str, type[api.Backend]]:
    return {"pytorch": PyTorch}
