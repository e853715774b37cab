"""Counts the bytes in the collectives of one forward and backward pass, which runs on fake tensors."""

from dataclasses import astuple
from typing import Any

import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.scale.jobs import PER_NODE, Layout
from trainer_core import api
from trainer_core.estimate.planner import Planner
from trainer_core.model.kernels.attention import own_attention
from trainer_core.plugins.registry import Registry
from trainer_core.startup.setup import Setup


class Counting(TorchDispatchMode):
    """A ring's data leaves each node once, through all its members' links. Experts get equal shares of the tokens."""

    def __init__(self, tokens_for_each_rank: int) -> None:
        super().__init__()
        self.within, self.between, self._share = 0.0, 0.0, tokens_for_each_rank

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.aten._local_scalar_dense.default and args[0].dtype == torch.int64:
            return self._share
        if operator.namespace == "c10d":
            group = dist.ProcessGroup.unbox(next(one for one in args if isinstance(one, torch.ScriptObject)))
            ranks = dist.get_process_group_ranks(group)
            self._count(operator._opname, args, len(ranks), sum(rank < PER_NODE for rank in ranks))
        return operator(*args, **(kwargs or {}))

    def _count(self, name: str, args: Any, ranks: int, local: int) -> None:
        if name == "alltoall_base_":
            self.within += args[1].nbytes / ranks * (local - 1)
            self.between += args[1].nbytes / ranks * (ranks - local)
            return
        size = 2 * args[0][0].nbytes if name == "allreduce_" else max(args[0].nbytes, args[1].nbytes)
        sent = size * (ranks - 1) / ranks
        leaving = sent / local * (local < ranks)
        self.within, self.between = self.within + sent - leaving, self.between + leaving


class NoWeights(api.Source):
    def __init__(self) -> None:
        pass

    def optimizer_state(self, name: str) -> dict[str, Any]:
        return {}

    def fill(self, slices: Any) -> None:
        pass


def counted_and_planned(layout: Layout) -> tuple[tuple[float, float], tuple[float, ...]]:
    recipe, world = layout.recipe(), layout.world()
    devices = api.Layout("cpu", "bf16", layout.ranks, PER_NODE)
    planned = Planner(recipe, Registry(), devices, 80 * 2**30).as_written().traffic
    setup, tokens = Setup(recipe, Registry(), devices, continued=True), recipe.data.seq_len
    choices = getattr(setup.model.config, "num_experts_per_tok", 0)
    meshes = {view: setup.backend._mesh(layout.ranks, PER_NODE).device_mesh(view, "cpu") for view in VIEWS}
    api.Mesh.device_mesh = lambda _, view, __: meshes[view]  # a mesh cannot be made of fake tensors
    with FakeTensorMode(allow_non_fake_inputs=True), own_attention():
        engine = setup.backend.prepare(setup.model, setup.spec, NoWeights(), world)
        ids = torch.zeros(1, tokens, dtype=torch.int64)
        with Counting(tokens * choices // layout.expert_parallel) as counting:
            engine.accumulate(lambda model: model(ids, use_cache=False).logits.sum(), last=True)
    return (counting.within, counting.between), astuple(planned)


VIEWS = ("weights", "experts")
