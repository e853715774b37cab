"""Does work in threads ahead of the caller, and gives the results in order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, TypeVar

T = TypeVar("T")
_END: Any = object()


def in_threads(function: Callable[[Any], T], items: Iterable[Any], at_once: int = 16, held: int = 0) -> Iterator[T]:
    """Like `map`, for requests that mostly wait. It holds only `at_once` or `held` results."""
    threads, coming = ThreadPoolExecutor(at_once, "transfer"), deque[Future[T]]()
    try:
        for item in items:
            coming.append(threads.submit(copy_context().run, function, item))
            if len(coming) > max(at_once, held):
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def for_each(function: Callable[[Any], object], items: Iterable[Any], at_once: int = 16) -> None:
    deque(in_threads(function, items, at_once), maxlen=0)


def in_background(work: Callable[[], T]) -> Future[T]:
    thread = ThreadPoolExecutor(1)
    result = thread.submit(work)
    thread.shutdown(wait=False)
    return result


def ahead(items: Iterator[T]) -> Generator[T, None, None]:
    """Computes an iterator's next item while the caller uses the current one."""
    with ThreadPoolExecutor(1, "prefetch") as thread:
        coming = thread.submit(next, items, _END)
        while (item := coming.result()) is not _END:
            coming = thread.submit(next, items, _END)
            yield item
