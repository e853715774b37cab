"""Starting worker processes. On a CPU they are forked from one that has imported the slow libraries once."""

import atexit
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import forkserver
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import DupFd
from types import ModuleType
from typing import Any

_SHARED_IMPORTS = ("trainer_core.launch.template", "trainer_core.train.rank", "transformers.modeling_layers")
_warm = False


class Descriptor:
    """A file descriptor that arrives in the worker as its own copy, a plain number."""

    def __init__(self, number: int) -> None:
        self._number = number

    def __reduce__(self) -> tuple[Callable[[Any], int], tuple[Any]]:
        return _detach, (DupFd(self._number),)


def _detach(duplicate: Any) -> int:
    return int(duplicate.detach())


def warm_up(modules: Sequence[str]) -> None:
    """Begin importing for CPU workers, while the caller does its own checks."""
    global _warm
    if not _warm:
        _warm = True
        forkserver.set_forkserver_preload([*_SHARED_IMPORTS, *modules])
        forkserver.ensure_running()
        atexit.register(_end_template)


def _end_template() -> None:
    # Left alone, it would finish its imports before noticing that nobody needs it.
    if pid := getattr(forkserver._forkserver, "_forkserver_pid", None):
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def start_process(device: str, target: Callable[..., None], *args: Any) -> BaseProcess:
    # CUDA does not survive a fork.
    context: Any = multiprocessing.get_context("forkserver" if device == "cpu" else "spawn")
    process: BaseProcess = context.Process(target=target, args=args)
    # Hidden, or each worker would run the user's script again.
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        process.start()
    finally:
        sys.modules["__main__"] = main
    return process
