"""Ends a rank that makes no progress, with its stack. It needs no interpreter lock, so it works in any hang."""

import faulthandler
import time
from dataclasses import dataclass


@dataclass
class _Watch:
    seconds: float
    descriptor: int
    wound_at: float = float("-inf")


_watch: _Watch | None = None


def start(seconds: float, descriptor: int) -> None:
    global _watch
    _watch = _Watch(seconds, descriptor)
    beat()


def beat() -> None:
    # Resetting the timer starts a thread, so it is not done at every beat.
    if _watch is not None and (now := time.monotonic()) - _watch.wound_at > (slack := min(1.0, _watch.seconds / 10)):
        _watch.wound_at = now
        faulthandler.dump_traceback_later(_watch.seconds + slack, file=_watch.descriptor, exit=True)


def stop() -> None:
    global _watch
    if _watch is not None:
        _watch = None
        faulthandler.cancel_dump_traceback_later()
