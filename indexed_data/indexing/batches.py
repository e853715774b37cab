"""Reads the input in batches, encodes them in parallel, and returns them in order."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, islice

import numpy as np

from indexed_data.errors import DataError
from indexed_data.indexing.encoder import Encoded, Encoder
from indexed_data.indexing.parts import Part, PartReader
from indexed_data.indexing.workers import Workers
from indexed_data.origins import ORIGIN
from indexed_data.read_options import ReadOptions
from indexed_data.readers.records import MAX_ROW_CHARACTERS, BadRow, Content
from indexed_data.readers.streams import Advance

# A fraction of a second's work, so that all workers finish at nearly the same time.
_BATCH_CHARACTERS = 500_000
_BATCH_RECORDS = 8192


@dataclass
class Batch:
    contents: list[Content] = field(default_factory=list)
    origins: list[tuple[PartReader, int]] = field(default_factory=list)
    characters: int = 0
    end: tuple[int, int] = (0, 0)  # the part that it ends in, and how many of that part's records are then read
    last: bool = False
    failure: DataError | None = None  # what stopped the reading after it
    unit: int = 0  # the unit of work that it belongs to, in a job that writes many shards

    def origins_of(self, positions: Sequence[int]) -> np.ndarray:
        return np.array([(self.origins[at][0].source, self.origins[at][1]) for at in positions], ORIGIN)


def read_batches(
    parts: Iterable[Part],
    start: tuple[int, int],
    options: ReadOptions,
    skip_bad: bool,
    advance: Advance,
    all_fields: bool = False,
) -> Iterator[Batch]:
    batch = Batch()
    try:
        for index, part in islice(enumerate(parts), start[0], None):
            reader = PartReader(part, options, all_fields)
            skip = start[1] if index == start[0] else 0
            for count, (number, content) in enumerate(reader.records(skip, advance), skip + 1):
                batch.contents.append(content)
                batch.origins.append((reader, number))
                batch.characters += len(content) if isinstance(content, str) else _characters(content)
                batch.end = (index, count)
                if isinstance(content, BadRow) and not skip_bad:
                    batch.last = True  # the rest of an endless line is not waited for
                    yield batch
                    return
                if batch.characters >= _BATCH_CHARACTERS or len(batch.contents) >= _BATCH_RECORDS:
                    yield batch
                    batch = Batch()
    except DataError as error:  # held back, so that a bad row before it is reported first
        batch.failure = error
    batch.last = True
    yield batch


def encode_in_order(
    batches: Iterator[Batch], encoder: Encoder, count: int
) -> Generator[tuple[Batch, Encoded], None, None]:
    """With a `count` of 0, or with too little work to start a process for, this process encodes."""
    first = next(batches, None)
    head = [first, *(islice(batches, 1) if first.last else ())] if first else []
    if not count or (len(head) == 1 and head[0].last):
        yield from ((batch, encoder(batch.contents)) for batch in chain(head, batches))
        return
    pending: deque[tuple[Batch, Future[Encoded]]] = deque()
    # Giant documents are tokenised one after another, however many workers there are.
    most_characters = MAX_ROW_CHARACTERS + 4 * count * _BATCH_CHARACTERS
    with closing(Workers(encoder, count)) as workers:
        for batch in chain(head, batches):
            while pending and (
                len(pending) >= 4 * count
                or pending[0][1].done()
                or batch.characters + sum(earlier.characters for earlier, _ in pending) > most_characters
            ):
                earlier, future = pending.popleft()
                yield earlier, future.result()
            pending.append((batch, workers.submit(batch.contents)))
        for earlier, future in pending:
            yield earlier, future.result()


def _characters(value: object) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict | list):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return 8
