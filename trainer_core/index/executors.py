"""Where a job's steps run: in processes on this machine, or as tasks on a Ray cluster."""

import logging
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from importlib.util import find_spec

from indexed_data.errors import DataError
from indexed_data.indexing.progress import byte_bar
from indexed_data.indexing.workers import Workers
from trainer_core.errors import RunError, UserError, how_to_install
from trainer_core.index.job import IndexJob
from trainer_core.index.planning import Unit
from trainer_core.index.units import tokenise

Step = Callable[[IndexJob], None]
_RETRIES = 8


class LocalExecutor:
    def __init__(self, job: IndexJob, workers: int) -> None:
        self._job, self._workers = job, workers

    def tokenise(self, units: Sequence[Unit]) -> None:
        with byte_bar("Indexing", sum(map(_size, units))) as bar:
            tokenise(self._job, units, self._workers, bar.update)

    def run(self, steps: Sequence[Step]) -> None:
        if len(steps) < 2 or self._workers < 2:
            for step in steps:
                step(self._job)
            return
        with closing(Workers[Step, None](partial(_run_step, self._job), self._workers)) as workers:
            for future in list(map(workers.submit, steps)):
                future.result()

    def close(self) -> None:
        pass


class RayExecutor:
    """Ray runs a task again if its worker or node is lost. Each task writes the same bytes however often it runs."""

    def __init__(self, job: IndexJob, address: str) -> None:
        if find_spec("ray") is None:
            raise UserError(f"--ray needs the ray package; {how_to_install('ray')}")
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        import ray

        self._ray, self._is_ours = ray, not ray.is_initialized()
        try:
            if self._is_ours:
                _check_listening(address)
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (OSError, ValueError, RuntimeError) as error:
            raise UserError(f"cannot connect to Ray at {address} ({error!s:.200}); check `ray status`") from None
        self._job, self._task = ray.put(job), ray.remote(num_cpus=1, max_retries=_RETRIES)(_run_on_ray)

    def tokenise(self, units: Sequence[Unit]) -> None:
        with byte_bar("Indexing", sum(map(_size, units))) as bar:
            self.run([partial(tokenise, units=[unit]) for unit in units], lambda place: bar.update(_size(units[place])))

    def run(self, steps: Sequence[Step], done: Callable[[int], object] = int) -> None:
        waiting = {self._task.remote(self._job, step): place for place, step in enumerate(steps)}
        try:
            while waiting:
                for task in self._ray.wait(list(waiting))[0]:
                    if error := self._ray.get(task):
                        raise error
                    done(waiting.pop(task))
        except self._ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1][:400]
            raise RunError(
                f"a task on Ray has failed ({cause}). Check that every node has this EnvTrainer, and run the command "
                "again; the finished shards are kept"
            ) from None
        finally:
            for task in waiting:
                self._ray.cancel(task, force=True)

    def close(self) -> None:
        if self._is_ours:
            self._ray.shutdown()


def _check_listening(address: str) -> None:
    """Ray would retry a wrong address for many minutes."""
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if address != "auto":
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()


def _run_step(job: IndexJob, step: Step) -> None:
    try:
        step(job)
    except (UserError, RunError) as error:
        raise DataError(str(error)) from None


def _run_on_ray(job: IndexJob, step: Step) -> Exception | None:
    """Returns our own errors, since Ray would wrap them in its traceback."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    try:
        step(job)
    except (DataError, UserError, RunError) as error:
        return error
    return None


def _size(unit: Unit) -> int:
    return sum(one.stop - one.start for one in unit.inputs)
