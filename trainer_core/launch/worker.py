"""A rank in a process of its own, under this package's supervisor."""

import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch.distributed as dist
from tqdm import tqdm

from trainer_core.errors import RunError, UserError
from trainer_core.launch import watchdog
from trainer_core.launch.cores import share_cores
from trainer_core.launch.network import Meeting, reach_store
from trainer_core.launch.signals import StopFlag, catching_signals
from trainer_core.parallel.world import NO_TIMEOUT, RankInfo, World, joined

Work = Callable[[World, StopFlag], Any]
STACK_SIGNAL = signal.SIGUSR2


@dataclass(frozen=True)
class Assignment:
    """What every rank is to run, and how."""

    work: Work
    device: str
    hang_seconds: float
    saves_on_signal: bool = True
    """Whether a stop signal lets the ranks save first. If False, a signal ends the job at once."""


@dataclass(frozen=True)
class Report:
    time: float
    result: Any = None
    error: UserError | RunError | None = None
    traceback: str | None = None


def main(launcher: Connection, files: list[int], warm: Callable[[], None] | None) -> None:
    """Wait for an assignment from the launcher, and run it. A standby may never get one."""
    out, err, stacks = files
    os.dup2(out, 1)
    os.dup2(err, 2)
    with catching_signals(at_terminal=False) as flag:
        if warm is not None:
            with suppress(Exception):  # the work would meet the same fault, and report it
                warm()
        try:
            assignment, info, meeting, environment = launcher.recv()
        except EOFError:
            os._exit(0)
        os.environ.clear()
        os.environ.update(environment | meeting.environment | info.variables)
        faulthandler.enable(stacks)
        faulthandler.register(STACK_SIGNAL, stacks)
        tqdm.set_lock(threading.RLock())  # its own is a semaphore, which `_exit` would leave behind
        share_cores(info.local_size)
        threading.Thread(target=_follow, args=(launcher, flag), daemon=True).start()
        report = _run(assignment, info, meeting, flag, stacks)
        # Sent before this rank's connections close, so that the first error is also the first to arrive.
        with suppress(OSError):
            launcher.send(report)
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(0)


def _run(assignment: Assignment, info: RankInfo, meeting: Meeting, flag: StopFlag, stacks: int) -> Report:
    try:
        if info.size > 1:
            watchdog.start(assignment.hang_seconds, stacks)
        store = reach_store(meeting.host, meeting.port, NO_TIMEOUT.total_seconds())
        with joined(info, dist.PrefixStore("ranks", store), assignment.device) as world:
            result = assignment.work(world, flag)
        return Report(time.time(), result)
    except (UserError, RunError) as error:
        return Report(time.time(), error=error)
    except BaseException:
        return Report(time.time(), traceback=traceback.format_exc())


def _follow(launcher: Connection, flag: StopFlag) -> None:
    """Take stop signals from the launcher, and die with it."""
    with suppress(EOFError, OSError):
        while True:
            number = launcher.recv()
            flag.signal = flag.signal or number
    os._exit(1)
