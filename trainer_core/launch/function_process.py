"""Runs users' functions in a separate process, which can be killed if one hangs.

A thread could not be killed, and would keep the functions from using signals, as math-verify does.
"""

import asyncio
import ctypes
import inspect
import os
import pickle
import random
import signal
import subprocess
import sys
import traceback
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil

from trainer_core.errors import UserError
from trainer_core.launch import watchdog
from trainer_core.launch.forks import GRACE, call_in_forks
from trainer_core.launch.signals import STOP_SIGNALS
from trainer_core.recipe.functions import function_of, load_module

_PR_SET_PDEATHSIG = 1


class CallFailed(Exception):
    """Raised by `FunctionProcess.call` when the function raises an exception, times out or ends its process.

    The message is written to follow the function's name, as in `raised KeyError('x')`.
    """


class CallTimedOut(CallFailed):
    """Raised by `FunctionProcess.call` when the function exceeds its time limit. Its process has been killed."""


class ProcessLost(CallFailed):
    """Returned by `FunctionProcess.call_each` for a call whose fork has crashed or been killed, with all its state."""


class FunctionProcess:
    """A child process for calling code that may hang or crash, such as a user's reward function.

    The process starts at the first call, and starts again after a call that timed out or crashed it. It belongs to the
    rank that created it, so calls need no coordination between ranks.
    """

    def __init__(self) -> None:
        self._link: Connection | None = None
        _EVERY.add(self)

    def call(self, seconds: float, function: Callable[..., Any], *args: Any, cpu_time: bool = False) -> Any:
        """Call `function` with `args` in the child process, and return its result.

        `function` must be importable, and its arguments and result must be picklable. It can load a function from a
        user's file with `function_in`. The call raises `CallTimedOut` after `seconds`, and `CallFailed` on any other
        failure. With `cpu_time`, the limit counts the process's CPU time instead of wall-clock time.
        """
        link = self._link or self._start()
        try:
            link.send_bytes(pickle.dumps((function, args)))
            if not (self._answers_in_cpu_time(link, seconds) if cpu_time else link.poll(seconds)):
                self.close()
                raise CallTimedOut(f"did not return within {seconds:g} s")
            fault, result = link.recv()
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            self.close()
            raise CallFailed(f"ended its process, with the status {self._process.returncode}") from None
        finally:
            watchdog.beat()
        if fault:
            raise CallFailed(fault)
        return result

    def call_each(self, seconds: float, function: Callable[..., Any], calls: Mapping[int, Any]) -> dict[int, Any]:
        """Call `function` with each tuple of arguments at once, and return the results under the same numbers.

        Each number has a fork of the child process, which keeps its state between calls. A call that fails gives a
        `CallFailed` in place of its result. One that takes over `seconds` is interrupted and gives `CallTimedOut`. If
        it does not react, or ends its fork, it gives `ProcessLost`, and the number's next call starts a new fork.
        """
        wrapped = {number: (function, arguments) for number, arguments in calls.items()}
        outcomes = self.call(2 * seconds + 10 * GRACE, call_in_forks, seconds, _outcome, wrapped)

        def result(kind: str, value: Any) -> Any:
            if kind != "returned":
                return ProcessLost(value) if kind == "lost" else CallTimedOut(f"did not return within {seconds:g} s")
            return CallFailed(value[0]) if value[0] else value[1]

        return {number: result(*outcome) for number, outcome in outcomes.items()}

    def close(self) -> None:
        """Kill the child process, if it is running. A later call starts a new one."""
        if self._link is not None:
            self._link.close()
            self._signals.close()
            self._link = None
            self._end()

    def _answers_in_cpu_time(self, link: Connection, seconds: float) -> bool:
        process = psutil.Process(self._process.pid)
        start = used = sum(process.cpu_times()[:2])
        while not link.poll(0.1):
            before, used = used, sum(process.cpu_times()[:2])
            if used - start > seconds:
                return False
            if used > before:
                watchdog.beat()
        return True

    def _start(self) -> Connection:
        (self._link, theirs), (self._signals, telling) = Pipe(), Pipe()
        with theirs, telling:
            descriptors = theirs.fileno(), telling.fileno()
            program = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import _serve; _serve{descriptors}"
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", program],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._end = weakref.finalize(self, _kill, self._process, os.getpid())
        return self._link


_EVERY: weakref.WeakSet[FunctionProcess] = weakref.WeakSet()


def close_signalled() -> bool:
    """Closes the processes that a stop signal has reached, and returns whether there were any.

    They outlast the signal, but the programs that a user's function has started in them may have died of it.
    """
    reached = [one for one in _EVERY if one._link is not None and one._signals.poll()]
    for process in reached:
        process.close()
    return bool(reached)


def function_in(file: str, name: str, seed: int | None = None) -> Callable[..., Any]:
    """Return the function `name` from the Python file `file`. Call this inside a `FunctionProcess`.

    The file is imported once in each process, and an `async` function is wrapped so that it can be called like any
    other. If `seed` is given, it seeds `random`, and numpy and torch if they are imported. `CallFailed` is raised if
    the function cannot be loaded.
    """
    try:
        function = function_of(_module_of(file), name)
    except UserError as error:
        raise CallFailed(f"cannot be loaded: {error}") from None
    if seed is not None:
        random.seed(seed)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(seed)
        if torch := sys.modules.get("torch"):
            torch.manual_seed(seed)

    def waited_for(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        return _event_loop().run_until_complete(result) if inspect.isawaitable(result) else result

    waited_for.__wrapped__ = function  # type: ignore[attr-defined]
    return waited_for


@cache
def _module_of(file: str) -> ModuleType:
    sys.path.append(str(Path(file).resolve().parent))
    return load_module(Path(file))


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Return the event loop that all calls share, because async clients keep their connections in it."""
    return asyncio.new_event_loop()


def _kill(process: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() == owner:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _serve(descriptor: int, of_signals: int) -> None:
    with suppress(OSError, AttributeError):  # Linux alone has it
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    for number in STOP_SIGNALS:  # a scheduler signals every process, and the rank has yet to finish its step
        signal.signal(number, lambda *_: os.write(of_signals, b"!"))
    if not os.fork():  # this one waits for the rank's end, to end whatever the functions have started
        os.close(descriptor)
        with suppress(OSError):
            os.read(of_signals, 1)
        os.killpg(0, signal.SIGKILL)
    os.register_at_fork(after_in_child=lambda: [signal.signal(number, signal.SIG_DFL) for number in STOP_SIGNALS])
    link = Connection(descriptor)
    with suppress(EOFError, BrokenPipeError):
        while True:
            function, args = link.recv()
            link.send(_outcome(function, args))


def _outcome(function: Callable[..., Any], args: Any) -> tuple[str | None, Any]:
    try:
        return None, function(*args)
    except CallFailed as fault:
        return str(fault), None
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        files = [str(Path(one)) for one in args if isinstance(one, str)]
        own = [frame for frame in frames if frame.filename in files] or frames
        return f"raised {error!r:.300} at {own[-1].filename}, line {own[-1].lineno}", None
