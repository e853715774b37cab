"""Processes that each hold a stand-in, and run one job after another as the ranks that torchrun would start."""

import multiprocessing.connection
import os
import traceback
from dataclasses import dataclass, field

import cloudpickle

from trainer_core import EnvTrainer


@dataclass
class Seen:
    """By one rank, in one launch."""

    faults: list = field(default_factory=list)
    steps: list = field(default_factory=list)
    """The log of each."""


class Ranks:
    def __init__(self, count):
        self._count, self._workers = count, []

    def fit(self, recipe, stop_at=None, **objects):
        """Returns the logs of the first rank's steps. Fails on a fault of any rank."""
        seen = self.call(_fit, recipe, stop_at, objects)
        assert not (faults := [fault for rank in seen for fault in rank.faults]), "\n".join(faults)
        return seen[0].steps

    def call(self, function, *args):
        self._workers = self._workers or self._start()
        for _, pipe in self._workers:
            pipe.send_bytes(cloudpickle.dumps((function, args)))
        results, waiting = {}, [pipe for _, pipe in self._workers]
        try:
            while waiting:
                (pipe, *_) = multiprocessing.connection.wait(waiting)
                failure, results[pipe] = pipe.recv()
                assert failure is None, failure
                waiting.remove(pipe)
        except BaseException:
            self.close()
            raise
        return [results[pipe] for _, pipe in self._workers]

    def close(self):
        while self._workers:
            process, _ = self._workers.pop()
            process.kill()
            process.join()

    def _start(self):
        from tests.harness.runs import free_port  # a rank must not import transformers before its stand-in

        context, port, workers = multiprocessing.get_context("spawn"), free_port(), []
        for rank in range(self._count):
            ours, theirs = context.Pipe()
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": self._count, "MASTER_PORT": port}
            process = context.Process(target=_serve, args=(theirs, place | {"MASTER_ADDR": "127.0.0.1"}), daemon=True)
            process.start()
            theirs.close()
            workers.append((process, ours))
        return workers


def _serve(pipe, variables):
    os.environ.update({name: str(value) for name, value in variables.items()})
    from tests.harness.shadow import runtime

    runtime.install()
    while True:
        function, args = cloudpickle.loads(pipe.recv_bytes())
        try:
            pipe.send((None, function(*args)))
        except Exception:
            pipe.send((traceback.format_exc(), None))


def _fit(recipe, stop_at, objects):
    from tests.harness.shadow import log, runtime
    from trainer_core.loop.training import Training

    seen, step = Seen(), Training._step

    def logged_step(*args):
        seen.faults += log.take().faults
        step(*args)
        seen.steps.append(log.take())
        seen.faults += seen.steps[-1].faults

    Training._step = logged_step
    try:
        with runtime.on_the_stand_in():
            EnvTrainer(recipe, **objects).fit(stop_at=stop_at)
    finally:
        Training._step = step
    seen.faults += log.take().faults
    return seen
