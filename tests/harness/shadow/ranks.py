"""Processes that each hold a stand-in, and run one job after another as the ranks that torchrun would start."""

import multiprocessing.connection
import os
import traceback
from contextlib import suppress
from dataclasses import dataclass, field

import cloudpickle
import psutil

from trainer_core import EnvTrainer


@dataclass
class Seen:
    """By one rank, in one launch."""

    faults: list = field(default_factory=list)
    steps: list = field(default_factory=list)
    """The log of each."""


class Ranks:
    def __init__(self, count):
        self._count, self._pipes = count, ()

    def fit(self, recipe, stop_at=None, **objects):
        """Returns the logs of the first rank's steps. Fails on a fault of any rank."""
        seen = self.call(_fit, recipe, stop_at, objects)
        assert not (faults := [fault for rank in seen for fault in rank.faults]), "\n".join(faults)
        return seen[0].steps

    def call(self, function, *args):
        if not self._pipes:
            self._start()
        for pipe in self._pipes:
            pipe.send_bytes(cloudpickle.dumps((function, args)))
        results = {}
        try:
            while waiting := [pipe for pipe in self._pipes if pipe not in results]:
                (pipe, *_) = multiprocessing.connection.wait(waiting)
                failure, results[pipe] = pipe.recv()
                assert failure is None, failure
        except BaseException:
            self.close()
            raise
        return [results[pipe] for pipe in self._pipes]

    def close(self):
        if self._pipes:
            self._pipes = ()
            with suppress(psutil.NoSuchProcess):
                for other_rank in psutil.Process(self._first.pid).children():
                    other_rank.kill()
            self._first.kill()
            self._first.join()

    def _start(self):
        from tests.harness.runs import free_port  # a rank must not import transformers before its stand-in

        context = multiprocessing.get_context("spawn")
        self._pipes, theirs = zip(*(context.Pipe() for _ in range(self._count)), strict=True)
        self._first = context.Process(target=_serve, args=(theirs, free_port()), daemon=True)
        self._first.start()
        for pipe in theirs:
            pipe.close()


def _serve(pipes, port):
    from tests.harness.shadow import runtime

    runtime.install()
    rank = next((rank for rank in range(1, len(pipes)) if os.fork() == 0), 0)  # so that they import once
    for other in {*pipes} - {pipes[rank]}:
        other.close()
    runtime.card.uuid = f"GPU-{rank}"
    if len(pipes) > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(len(pipes)))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    while True:
        function, args = cloudpickle.loads(pipes[rank].recv_bytes())
        try:
            pipes[rank].send((None, function(*args)))
        except Exception:
            pipes[rank].send((traceback.format_exc(), None))


def _fit(recipe, stop_at, objects):
    from tests.harness.shadow import log, runtime
    from trainer_core.train.loop import Loop

    seen, step = Seen(), Loop.step

    def logged_step(*args):
        seen.faults += log.take().faults
        taken = step(*args)
        seen.steps.append(log.take())
        seen.faults += seen.steps[-1].faults
        return taken

    Loop.step = logged_step
    try:
        with runtime.on_the_stand_in():
            EnvTrainer(recipe, **objects).fit(stop_at=stop_at)
    finally:
        Loop.step = step
    seen.faults += log.take().faults
    return seen
