"""Runs a function on every rank of a recipe's layout, for the benchmarks that look inside a rank."""

from collections.abc import Callable
from functools import partial
from typing import Any

from trainer_core import Recipe
from trainer_core.launch.forking import warm_up
from trainer_core.launch.launcher import launch
from trainer_core.launch.topology import Topology
from trainer_core.launch.worker import Assignment
from trainer_core.parallel.world import World
from trainer_core.plugins.backend import Layout
from trainer_core.plugins.registry import Registry
from trainer_core.startup.devices import choose_layout
from trainer_core.startup.setup import Setup

LAYOUTS: dict[str, dict[str, Any]] = {
    "pytorch ddp": {},
    "pytorch fsdp": {"backends": {"pytorch": {"strategy": "fsdp"}}},
    **{f"bmtrain ZeRO-{n}": {"env": "bmtrain", "backends": {"bmtrain": {"zero_stage": n}}} for n in (2, 3)},
    **{f"deepspeed ZeRO-{n}": {"env": "deepspeed", "backends": {"deepspeed": {"zero_stage": n}}} for n in (1, 2, 3)},
}


def on_ranks(recipe: Recipe, ranks: int, measure: Callable[[Setup, World], dict[str, float]]) -> dict[str, float]:
    """The largest of each figure over the ranks. `measure` must be importable by them."""
    warm_up(["trainer_backends.deepspeed.on_cpu", "trainer_backends.bmtrain.engine", measure.__module__])
    # With a restart allowed, even one rank gets a process of its own.
    topology = Topology(nproc=ranks, max_restarts=int(ranks == 1))
    layout = choose_layout(recipe, topology)
    assignment = Assignment(partial(_work, recipe, layout, measure), layout.device, 1800, saves_on_signal=False)
    return dict(launch(assignment, topology, ranks))


def _work(recipe: Recipe, layout: Layout, measure: Any, world: World, _flag: object) -> dict[str, float]:
    found = world.gather(measure(Setup(recipe, Registry(recipe.plugins), layout, continued=False), world))
    return {name: max(figures[name] for figures in found) for name in found[0]}
