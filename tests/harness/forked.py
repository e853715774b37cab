"""A `trainer` command as a fork of the warm process, which saves the launcher and its ranks 15 s of imports.

It has its own session and its own tree of processes, as a command from a shell has, so tests can signal and kill it.
"""

import ctypes
import multiprocessing.util
import os
import signal
import subprocess
import sys
from pathlib import Path

from trainer_core.launch.forking import start_process, warm_up
from trainer_core.launch.signals import STOP_SIGNALS


class Forked:
    """The part of `subprocess.Popen` that the tests use."""

    def __init__(self, words, log, env=None, cwd=None, network=None):
        """`network` is the name of a namespace of `ip netns`."""
        self._process = start_process("cpu", _run, words, log, dict(env or os.environ), cwd or Path.cwd(), network)
        self._words, self.pid = words, self._process.pid
        self.terminate, self.kill = self._process.terminate, self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self._words, timeout)
        return self.poll()


def _run(words, log, variables, folder, network):
    from trainer_core.cli import main

    os.setsid()
    if network:
        with Path("/run/netns", network).open() as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    sys.stdout.reconfigure(line_buffering=True)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    multiprocessing.util.spawnv_passfds = _fork_the_fork_server
    if "AWS_ENDPOINT_URL" in variables:
        warm_up(())  # now, since a fork cannot use a bucket once its parent has
    sys.exit(main(words))


def _fork_the_fork_server(_python, arguments, kept_files):
    """multiprocessing would start it as `python -c CODE`."""
    if pid := os.fork():
        return pid
    try:
        first = 3
        for kept in (*sorted(kept_files), os.sysconf("SC_OPEN_MAX")):
            os.closerange(first, kept)
            first = kept + 1
        del sys.modules["trainer_core.launch.template"]  # whose import sets the server's signals
        exec(arguments[-1], {})
    finally:
        os._exit(0)
