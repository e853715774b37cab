"""Runs calls side by side, each in a numbered fork of a `FunctionProcess`'s child, which keeps its state.

Threads would not do: one could not be stopped, and a crash or a long computation in it would take the others along.
"""

import os
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

import psutil

from trainer_core.launch.signals import STOP_SIGNALS

GRACE = 2.0
"""The seconds that a call gets to react to its interruption, before its fork is killed."""
Outcome = tuple[str, Any]
"""`returned` and the result, `late` if the call was interrupted, or `lost` and what happened to its fork."""
_forks: dict[int, tuple[int, Connection]] = {}


class _Late(BaseException):
    """It is no Exception, so that the user's own `except` clauses let it pass."""


def call_in_forks(seconds: float, function: Callable[..., Any], calls: Mapping[int, Any]) -> dict[int, Outcome]:
    """Calls `function` with each fork's arguments, and waits for all."""
    waiting, outcomes = {}, dict[int, Outcome]()
    for number, arguments in calls.items():
        link = (_forks.get(number) or _start(number))[1]
        with suppress(OSError):  # a fork that has died is noticed below
            link.send((seconds, function, arguments))
        waiting[link] = number
    deadline = time.monotonic() + seconds + GRACE
    while waiting and (ready := wait(waiting, max(deadline - time.monotonic(), 0))):
        for link in [link for link in waiting if link in ready]:
            number = waiting.pop(link)
            try:
                outcomes[number] = link.recv()
            except (EOFError, OSError):
                outcomes[number] = "lost", f"ended its process, with the status {_end(number)}"
    for number in waiting.values():
        _end(number)
        outcomes[number] = "lost", f"did not return within {seconds:g} s"
    return outcomes


def _start(number: int) -> tuple[int, Connection]:
    (link, theirs), handlers = Pipe(), {one: signal.getsignal(one) for one in STOP_SIGNALS}
    if pid := os.fork():
        theirs.close()
        _forks[number] = pid, link
        return pid, link
    try:
        for one, handler in handlers.items():  # a fork is given the default ones, and must outlast a stop signal too
            signal.signal(one, handler)
        for other in (link, *(other for _, other in _forks.values())):
            other.close()
        _serve(theirs)
    except SystemExit as exit:
        os._exit(exit.code if isinstance(exit.code, int) else 1)
    finally:
        os._exit(1)


def _serve(link: Connection) -> None:
    def interrupt(*_: Any) -> None:
        raise _Late

    while True:
        seconds, function, arguments = link.recv()
        try:
            signal.signal(signal.SIGALRM, interrupt)
            signal.setitimer(signal.ITIMER_REAL, seconds)
            outcome = "returned", function(*arguments)
            signal.setitimer(signal.ITIMER_REAL, 0)
        except _Late:
            outcome = "late", None
        link.send(outcome)


def _end(number: int) -> int:
    pid, link = _forks.pop(number)
    link.close()
    for process in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
