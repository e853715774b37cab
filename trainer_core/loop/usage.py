"""How well a step used its devices."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from trainer_core.job import Job
from trainer_core.launch.world import World
from trainer_core.loop.memory import peak_memory
from trainer_core.startup.setup import Setup

# Dense half-precision TFLOP/s, from the makers' data sheets. The first name that matches counts.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "V100": 125}


def usage(setup: Setup, world: World, tokens_per_s: float, waited: float) -> dict[str, float]:
    """The worst rank's figures."""
    memory, waited = world.max([peak_memory(world.device), waited])
    figures = {"peak_memory": int(memory), "data_wait_s": waited}
    if setup.layout.precision != "fp32" and (peak := peak_flops(world.device)):
        figures["mfu"] = tokens_per_s * flops_per_token(setup) / (peak * world.size)
    return figures


def flops_per_token(setup: Setup) -> float:
    """Forward and backward, with causal attention; recomputed activations do not count."""
    blueprint, model = setup.blueprint, setup.model
    looked_up = sum(m.num_embeddings * m.embedding_dim for m in model.modules() if isinstance(m, torch.nn.Embedding))
    config = getattr(model, "config", None)
    if getattr(config, "tie_word_embeddings", False):
        looked_up = 0  # the same matrix is also the output layer
    attention = getattr(config, "num_hidden_layers", 0) * getattr(config, "hidden_size", 0) * setup.recipe.data.seq_len
    return float(
        4 * (blueprint.weights - looked_up) + 2 * max(blueprint.trained_weights - looked_up, 0) + 6 * attention
    )


@cache
def peak_flops(device: torch.device) -> float:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((peak * 1e12 for model, peak in _PEAKS.items() if model in name), 0.0)


@contextmanager
def profiled(job: Job, world: World, step: int) -> Iterator[None]:
    if step not in job.recipe.log.profile_steps:
        yield
        return
    with torch.profiler.profile(record_shapes=True) as profiler:
        yield
    profiler.export_chrome_trace(str(job.folder / "logs" / f"trace-step-{step}-rank-{world.rank}.json"))
