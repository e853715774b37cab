"""Names a rank that lags. In a step all ranks wait for the slowest, so each is timed alone, now and then."""

import socket
import time
from statistics import median_low

import torch

from trainer_core.parallel.world import World

EVERY = 100
_SLOW = 2.0
_STARVED = 0.2


class Pace:
    def __init__(self, world: World) -> None:
        self._world, self._waiting = world, 0.0
        self._suspect: int | None = None
        self._named: set[int] = set()

    def laggard(self, step: int, share_waited: float) -> str | None:
        """On every rank, after each step. A rank is named once, when it has lagged twice in a row."""
        self._waiting += share_waited / EVERY
        if step % EVERY or self._world.size == 1:
            return None
        own, self._waiting = [socket.gethostname(), _product_seconds(self._world.device), self._waiting], 0.0
        hosts, seconds, waits = zip(*self._world.gather(own), strict=True)
        suspect, self._suspect = self._suspect, None
        if (ratio := max(seconds) / median_low(seconds)) > _SLOW:
            self._suspect, cause = (
                seconds.index(max(seconds)),
                f"its device takes {ratio:.1f} times as long as the others",
            )
        elif max(waits) > _STARVED + median_low(waits):
            self._suspect, cause = waits.index(max(waits)), f"it waits for its data for {max(waits):.0%} of each step"
        if suspect is None or suspect != self._suspect or suspect in self._named:
            return None
        self._named.add(suspect)
        return f"rank {suspect} on {hosts[suspect]} holds the others back: {cause}"


def _product_seconds(device: torch.device) -> float:
    matrix, times = torch.ones((4096,) * 2 if device.type == "cuda" else (512,) * 2, device=device), []
    for _ in range(4):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - started)
    return min(times)
