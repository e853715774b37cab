"""Runs one node's ranks, and ends them all when one fails.

torch's elastic agent is not used: it kills its workers a fixed time after a signal, and a save has no fixed length.
"""

import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import wait
from typing import Any

from trainer_core.errors import RankFailure, RunError, UserError
from trainer_core.launch import worker
from trainer_core.launch.forking import Descriptor, start_process
from trainer_core.launch.network import Meeting
from trainer_core.launch.signals import catching_signals
from trainer_core.parallel.world import RankInfo

_TICK = 0.2
_HEAD_START = 2.0  # seconds between starting the ranks and starting the standbys
_LIKELY_CAUSES = {
    signal.SIGKILL: "; if nobody sent that, the machine ran out of memory",
    signal.SIGBUS: "; a file that it had mapped, such as a dataset's, was cut short",
}


class _Rank:
    def __init__(self, device: str, warm: Callable[[], None] | None = None) -> None:
        self.number = 0
        self.report: worker.Report | None = None
        self.ended = False
        self.stack_file = tempfile.TemporaryFile()  # noqa: SIM115
        self.link, theirs = Pipe()
        files = [Descriptor(number) for number in (1, 2, self.stack_file.fileno())]
        with theirs:
            self.process = start_process(device, worker.main, theirs, files, warm)

    def assign(self, assignment: worker.Assignment, info: RankInfo, meeting: Meeting) -> None:
        self.number = info.rank
        with suppress(ConnectionError):  # `poll` will find it dead
            self.link.send((assignment, info, meeting, dict(os.environ)))

    @property
    def failed(self) -> bool:
        return self.ended and (self.report is None or bool(self.report.error or self.report.traceback))

    def poll(self) -> None:
        if not self.ended and (self.process.exitcode is not None or self.link.poll()):
            self.ended = True
            with suppress(EOFError, OSError):
                self.report = self.link.recv() if self.link.poll() else None
            self.process.join(5)

    def stacks(self) -> str:
        return os.pread(self.stack_file.fileno(), 1 << 20, 0).decode(errors="replace").strip()

    def close(self) -> None:
        self.process.kill()
        self.process.join()
        self.link.close()
        self.stack_file.close()


class Standbys:
    """Spare processes that do their imports during one attempt, and become the ranks of the next."""

    def __init__(self, warm: Callable[[], None]) -> None:
        self._warm, self._waiting = warm, list[_Rank]()

    def fill(self, device: str, count: int) -> None:
        self._waiting += [_Rank(device, self._warm) for _ in range(count - len(self._waiting))]

    def take(self) -> _Rank | None:
        while self._waiting:
            if (rank := self._waiting.pop()).process.is_alive():
                return rank
            rank.close()
        return None

    def close(self) -> None:
        while self._waiting:
            self._waiting.pop().close()


def supervise(
    assignment: worker.Assignment,
    meeting: Meeting,
    nproc: int,
    trouble: Callable[[], str | None] = lambda: None,
    stop: Callable[[], int] | None = None,
    standbys: Standbys | None = None,
) -> Any:
    """Run this node's ranks, and return the first one's result.

    `trouble` is polled to learn whether another node has failed. A caller that catches signals itself passes `stop`,
    which returns the signal to forward to the ranks, or 0.
    """
    sys.stdout.flush()
    ranks: list[_Rank] = []
    with catching_signals(at_terminal=True, enabled=assignment.saves_on_signal and stop is None) as flag:
        try:
            ranks += ((standbys and standbys.take()) or _Rank(assignment.device) for _ in range(nproc))
            for local, rank in enumerate(ranks):
                rank.assign(assignment, RankInfo(meeting.first_rank + local, meeting.size, local, nproc), meeting)
            elsewhere, told, began = None, False, time.monotonic()
            while running := [rank for rank in ranks if not rank.ended]:
                if (number := stop() if stop else flag.signal) and not told:
                    told = True
                    for rank in running:
                        with suppress(OSError):
                            rank.link.send(number)
                if standbys and time.monotonic() - began > _HEAD_START:
                    standbys.fill(assignment.device, nproc)
                wait([rank.link for rank in running], _TICK)
                for rank in running:
                    rank.poll()
                if any(rank.failed for rank in ranks) or (elsewhere := trouble()):
                    error = _first_error(ranks, elsewhere, assignment.hang_seconds)
                    # A job that was told to stop must not be restarted.
                    raise RunError(str(error)) if flag.signal and isinstance(error, RankFailure) else error
            assert ranks[0].report is not None
            return ranks[0].report.result
        finally:
            for rank in ranks:
                rank.close()


def _first_error(ranks: list[_Rank], elsewhere: str | None, hang_seconds: float) -> UserError | RunError:
    time.sleep(_TICK)  # the rank that caused an error may be the second to end
    for rank in ranks:
        rank.poll()
    if any(rank.stacks().startswith("Timeout") for rank in ranks):
        return _hang(ranks, hang_seconds)
    for rank in ranks:
        if rank.failed and rank.report is None:
            return RankFailure(f"rank {rank.number} {_death(rank.process.exitcode)}\n{rank.stacks()}".strip())
    reports = [(rank.number, rank.report) for rank in ranks if rank.failed and rank.report is not None]
    if not reports:
        return RankFailure(str(elsewhere), float("inf"))
    number, first = min(reports, key=lambda entry: entry[1].time)
    return first.error or RankFailure(f"rank {number} failed first:\n{first.traceback}".strip(), first.time)


def _death(status: int | None) -> str:
    if status is None or status >= 0:
        return f"ended with status {status} and no error message"
    killer = signal.Signals(-status)
    return f"was killed by {killer.name}{_LIKELY_CAUSES.get(killer, '')}"


def _hang(ranks: list[_Rank], seconds: float) -> RankFailure:
    for rank in ranks:
        if not rank.ended and rank.process.pid:
            with suppress(OSError):
                os.kill(rank.process.pid, worker.STACK_SIGNAL)
    time.sleep(1)
    lines = [f"no progress for {seconds:g} s; if the work is only slow, raise train.hang_timeout"]
    for rank in ranks:
        # The main thread is listed last.
        stack = rank.stacks().rpartition("(most recent call first):\n")[2]
        if stack:
            lines.append(f"rank {rank.number} was here, innermost call first:\n{stack}")
        else:
            lines.append(f"rank {rank.number} " + ("was waiting for another" if rank.report else "does not answer"))
    return RankFailure("\n".join(lines))
