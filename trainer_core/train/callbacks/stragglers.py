"""Reports a slow rank. All ranks wait for the slowest in a step, so each is timed separately from time to time."""

import socket
import time
from statistics import median_low

import torch

from trainer_core.plugins.callback import Callback, Step, Trainer

EVERY = 100
_SLOW = 2.0
_STARVED = 0.2


class Stragglers(Callback):
    def __init__(self) -> None:
        self._waiting = 0.0
        self._suspect: int | None = None
        self._named: set[int] = set()

    def after_step(self, trainer: Trainer, step: Step) -> None:
        """A rank is named once, when it has lagged twice in a row."""
        world = trainer.world
        self._waiting += step.data_wait / step.seconds / EVERY
        if step.number % EVERY or world.size == 1:
            return
        own, self._waiting = [socket.gethostname(), _product_seconds(world.device), self._waiting], 0.0
        hosts, seconds, waits = zip(*world.gather(own), strict=True)
        suspect, self._suspect = self._suspect, None
        ratio = max(seconds) / median_low(seconds)
        if ratio > _SLOW:
            self._suspect = seconds.index(max(seconds))
            cause = f"its device takes {ratio:.1f} times as long as the others"
        elif max(waits) > _STARVED + median_low(waits):
            self._suspect, cause = waits.index(max(waits)), f"it waits for its data for {max(waits):.0%} of each step"
        if suspect is not None and suspect == self._suspect and suspect not in self._named:
            self._named.add(suspect)
            trainer.notice(f"rank {suspect} on {hosts[suspect]} holds the others back: {cause}")


def _product_seconds(device: torch.device) -> float:
    matrix, times = torch.ones((4096,) * 2 if device.type == "cuda" else (512,) * 2, device=device), []
    for _ in range(4):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - started)
    return min(times)
