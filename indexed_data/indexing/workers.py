"""Worker processes that each encode one batch at a time.

Threads would share one interpreter for parsing and for unpacking the tokenizer's results, which limits throughput.
`multiprocessing` would fork a trainer that has threads, or run its script again, and leaves workers behind when their
parent is killed. These end when their pipe closes.
"""

import os
import pickle
import queue
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Generic, TypeVar

from indexed_data.errors import DataError

Batch = TypeVar("Batch")
Result = TypeVar("Result")
_ONE_THREAD = {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def usable_cores() -> int:
    """Return how many cores this process may use. Slurm or `taskset` may allow fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Workers(Generic[Batch, Result]):
    """Up to `count` processes, started as the work calls for them."""

    def __init__(self, encoder: Callable[[Batch], Result], count: int) -> None:
        self._encoder = encoder
        self._threads = ThreadPoolExecutor(count)
        self._started: list[subprocess.Popen[bytes]] = []
        self._idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()

    def submit(self, contents: Batch) -> Future[Result]:
        return self._threads.submit(self._encode, contents)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in self._started:
            process.kill()  # frees the threads that are waiting for it
        self._threads.shutdown()
        for process in self._started:
            process.kill()
            with suppress(OSError), process:
                pass

    def _encode(self, contents: Batch) -> Result:
        messages: list[object] = [contents]
        try:
            process: Any = self._idle.get_nowait()
        except queue.Empty:
            process = self._start()
            messages.insert(0, self._encoder)
        try:
            for message in messages:
                pickle.dump(message, process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            reply = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise DataError(
                f"A tokenizer process ended with status {process.wait()}. If memory ran out, use fewer --workers."
            ) from None
        self._idle.put(process)
        if isinstance(reply, DataError):
            raise reply
        return reply

    def _start(self) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(
            # -P: a user's tokenizers.py or json.py in the working directory must not be imported.
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | _ONE_THREAD,
            start_new_session=True,  # Ctrl-C is for the parent to handle
        )
        self._started.append(process)
        return process


def serve() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # for the few tokenizers that need transformers
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # or each worker would say that torch is missing
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must stay out of the replies
    try:
        encoder = pickle.load(sys.stdin.buffer)
        while True:
            contents = pickle.load(sys.stdin.buffer)
            try:
                reply = encoder(contents)
            except DataError as error:
                reply = error
            pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()
    except (EOFError, BrokenPipeError, pickle.UnpicklingError):  # the parent is gone
        os._exit(0)
