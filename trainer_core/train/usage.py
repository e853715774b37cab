"""How well a step used its devices."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from trainer_core.launch.job import Job
from trainer_core.launch.memory import peak_memory
from trainer_core.parallel.world import World
from trainer_core.startup.gpus import gpu_called


def usage(world: World, flops_per_s: float, dtype: torch.dtype, waited: float) -> dict[str, float]:
    """The worst rank's figures."""
    memory, waited = world.max([peak_memory(world.device), waited])
    figures = {"peak_memory": int(memory), "data_wait_s": waited}
    if dtype != torch.float32 and (peak := peak_flops(world.device)):
        figures["mfu"] = flops_per_s / (peak * world.size)
    return figures


@cache
def peak_flops(device: torch.device) -> float:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return gpu.flops if (gpu := gpu_called(name)) else 0.0


@contextmanager
def profiled(job: Job, world: World, step: int) -> Iterator[None]:
    if step not in job.recipe.log.profile_steps:
        yield
        return
    with torch.profiler.profile(record_shapes=True) as profiler:
        yield
    profiler.export_chrome_trace(str(job.folder / "logs" / f"trace-step-{step}-rank-{world.rank}.json"))
