"""Adds to a step's record, and traces the steps that `log.profile_steps` names."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch

from trainer_core.launch.memory import peak_memory
from trainer_core.plugins.callback import Callback, Step, Trainer
from trainer_core.run.plan import Plan
from trainer_core.startup.gpus import gpu_called


class DeviceUsage(Callback):
    """Records the worst rank's memory and wait for data, and the share of the devices' peak speed."""

    def __init__(self, flops_per_token: Callable[[int], float], dtype: torch.dtype) -> None:
        self._flops_per_token, self._dtype = cache(flops_per_token), dtype

    def after_step(self, trainer: Trainer, step: Step) -> None:
        world = trainer.world
        memory, waited = world.max([peak_memory(world.device), step.data_wait])
        step.record |= {"peak_memory": int(memory), "data_wait_s": waited}
        if self._dtype != torch.float32 and (peak := peak_flops(world.device)):
            flops_per_s = step.record["tokens_per_s"] * self._flops_per_token(trainer.task.recipe.data.seq_len)
            step.record["mfu"] = flops_per_s / (peak * world.size)


@cache
def peak_flops(device: torch.device) -> float:
    gpu = gpu_called(torch.cuda.get_device_name(device) if device.type == "cuda" else "")
    return gpu.flops if gpu else 0.0


class EpochLoss(Callback):
    """Records an epoch's mean loss at its end. A step counts whole toward the epoch in which it begins."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def after_step(self, trainer: Trainer, step: Step) -> None:
        assert step.size is not None
        total, weight = trainer.progress.epoch_loss_sum, trainer.progress.epoch_weight
        if math.isfinite(step.loss) and not step.is_spike:
            total, weight = total + step.loss * step.size.weight, weight + step.size.weight
        if self._plan.ends_period(step.number, "1 epoch") and weight > 0:
            step.record["epoch_loss"], step.is_logged = total / weight, True
            total, weight = 0.0, 0.0
        trainer.progress = replace(trainer.progress, epoch_loss_sum=total, epoch_weight=weight)


class Fingerprints(Callback):
    """Records a fingerprint of the weights at each logged step of an exact run."""

    def __init__(self, fingerprint: Callable[[], str] | None) -> None:
        self._fingerprint = fingerprint

    def after_step(self, trainer: Trainer, step: Step) -> None:
        if self._fingerprint and step.is_logged:
            step.record["fingerprint"] = self._fingerprint()


class Profiler(Callback):
    def __init__(self) -> None:
        self._running: torch.profiler.profile | None = None

    def before_step(self, trainer: Trainer, step: Step) -> None:
        if step.number in trainer.task.recipe.log.profile_steps:
            self._running = torch.profiler.profile(record_shapes=True)
            self._running.start()

    def after_step(self, trainer: Trainer, step: Step) -> None:
        if profile := self._running:
            self.close()
            file = f"trace-step-{step.number}-rank-{trainer.world.rank}.json"
            profile.export_chrome_trace(str(trainer.folder / "logs" / file))

    def close(self) -> None:
        if self._running:
            self._running.stop()
        self._running = None
