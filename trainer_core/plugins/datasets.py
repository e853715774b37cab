"""What a task tells the core about its data, and what the core tells it about the run so far."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, Self

from trainer_core.errors import Problem, UserError
from trainer_core.plugins.removed import refuse_removed_arguments

if TYPE_CHECKING:
    import numpy as np


class Rows(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


@dataclass(frozen=True)
class RowsBy:
    """A sequence of rows that a function computes from their indices."""

    count: int
    row: Callable[[int], Any]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        return self.row(range(self.count)[index])


@dataclass(frozen=True)
class Segment:
    """An earlier part of a run that used one sequence of rows. A change to the run's length or data starts a new
    one."""

    count: int
    """The number of rows that the segment asked for."""
    seed: int
    """The seed that ordered those rows."""
    rows: int
    """How many of those rows the run used, counting from the first."""
    fingerprint: str = ""
    """The `Datasets.fingerprint` of the segment's data."""
    description: Any = None
    """The `Sampler.description` of the segment's data, or None if it had no sampler."""
    continues: bool = True
    """Whether the segment's sampler was given the earlier segments. It is False only in runs from early releases."""


class Sampler(ABC):
    """Decides which rows a run continues with after its length or data changes. Pass an instance as `Datasets.train`.

    Its methods get the `count` of rows and the `seed` of the current segment, and the task's `earlier` segments.
    """

    description: Any = None
    """JSON data about this dataset, which the sampler gets back in `Segment.description` after the data changes. Use
    lists instead of tuples, and only strings as keys."""

    def __call__(self, count: int, seed: int) -> Rows:
        return self.rows(count, seed, ())

    @abstractmethod
    def rows(self, count: int, seed: int, earlier: Sequence[Segment]) -> Rows:
        """Return at least `count` rows in training order. The same arguments must always give the same rows."""

    def origins(self, count: int, seed: int, earlier: Sequence[Segment]) -> Rows:
        """Return a dict for each row, with its `corpus`, `documents` and `sources` if they are known. Each source has
        a `file` and a `line`. `trainer batch` and `trainer replay` show them."""
        return RowsBy(count, lambda _: {})

    def summary(self, count: int, seed: int, earlier: Sequence[Segment]) -> Iterable[str]:
        """Return further lines to print at the start of a run."""
        return ()

    def rows_unseen_again(self, seed: int, earlier: Sequence[Segment]) -> float | None:
        """If this data is an edited version of the last segment's, return how many rows to subtract from those that
        count as already read. With None, the run continues at the same fraction of an epoch."""
        return None


def enough_rows(rows: Rows, count: int) -> Rows:
    if len(rows) < count:
        fix = "return at least as many, starting a new epoch when the data runs out"
        raise UserError(Problem(f"its `Datasets.train` was asked for {count} rows and gave {len(rows)}; {fix}", "task"))
    return rows


class _Sequential(Sampler):
    """Skips the rows that the run has already used from the same data."""

    def __init__(self, train: Callable[[int, int], Rows], fingerprint: str) -> None:
        self._train, self._fingerprint = train, fingerprint

    def rows(self, count: int, seed: int, earlier: Sequence[Segment]) -> Rows:
        taken = sum(segment.rows for segment in earlier if segment.fingerprint == self._fingerprint)
        rows = enough_rows(self._train(taken + count, seed), taken + count)
        return RowsBy(count, lambda number: rows[taken + number])


@dataclass(frozen=True, kw_only=True)
class Earlier:
    """What earlier parts of a run have decided about its data. A task reads it as `self.earlier` in `datasets`.

    In a new run, every attribute has its default.
    """

    held_out: Mapping[str, Any] = field(default_factory=dict)
    """The `Datasets.held_out` that applies to the run. These rows must not be trained on, even if they now appear in
    another source."""
    validates: bool = True
    """Whether the run validates on this data. If not, the data needs no validation or test rows of its own."""
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    """Arrays that are too large for `held_out` or a `description`, such as hashes of rows. Checkpoints save whatever
    the task adds here."""
    sources: Sequence[tuple[str, str]] = ()
    """The `path` and `fingerprint` of each `DataSource` that the run is to keep reading. A source that has only grown
    since then can leave out what was added. It is empty if the user has allowed the data to change."""
    is_migrated: bool = False
    """Whether the run began before checkpoints recorded held-out rows. If so, the last rows of each source are held
    out, and checks that are newer than the run neither refuse its data nor remove rows."""


@dataclass(frozen=True, kw_only=True)
class DataSource:
    """One corpus or file of the training data, for the table of epochs that is printed at the start of a run."""

    name: str
    """The name that the table shows."""
    path: str
    """The path of the source."""
    fingerprint: str
    """A digest of the source's whole content, including any held-out rows."""
    share: float
    """The fraction of the training rows that come from this source."""
    rows: float
    """The number of rows in one epoch of this source."""
    tokens: int
    """The number of tokens in one epoch of this source."""


@dataclass(frozen=True, kw_only=True)
class Datasets:
    """A task's training, validation and test data, which `Task.datasets` returns.

    A row is any object that the task's `collate` accepts, and `Rows` is any sequence with `len` and indexing.
    """

    train: Callable[[int, int], Rows]
    """A function `train(count, seed)` that returns at least `count` rows in training order. A larger count should only
    append rows, because a changed run asks for more and skips those that it has used. Pass a `Sampler` to continue in
    another way."""
    rows_in: Callable[[float], int]
    """A function that returns the number of rows in a given number of epochs."""
    fingerprint: str
    """A digest of the data. It must change whenever the training rows would, and be the same on every machine."""
    valid: Rows | None = None
    """The validation rows, if there are any."""
    valid_parts: Mapping[str, Rows] = field(default_factory=dict)
    """Further validation sets by name, such as the corpora of a blend. Each is logged as the split `valid/NAME`."""
    test: Rows | None = None
    """The test rows, if there are any."""
    held_out: Mapping[str, Any] | None = None
    """JSON data under the keys `valid` and `test`, from which the task can find those rows again after the data
    changes. Each value is an object, whose `is_cut` says whether the rows were split off from `data.train`."""
    held_out_found: float | None = None
    """The fraction of the rows once split off from `data.train` that were found again in this data. It is None if no
    rows were split off."""
    sources: Sequence[DataSource] = ()
    """The sources of the training data, for the table of epochs."""
    summary: Sequence[str] = ()
    """Lines about the data to print at the start of a run."""
    row_name: str = "row"
    """What messages call one row of a batch, such as `sequence` or `pair`."""
    typical_rows: Callable[[], Rows] | None = None
    """A function that returns a few rows for estimating memory. Set it if calling `train` would be slow."""
    is_fetched: bool = False
    """Whether reading a training row waits for a store or a disk. The coming rows are then read ahead in many threads,
    so reading one must be thread-safe, and must draw no random numbers."""
    is_packed: bool = False
    """Whether a row holds several examples, each of which would be a row of its own with `data.pack: false`."""

    def __new__(cls, **arguments: Any) -> Self:
        refuse_removed_arguments(arguments)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        if isinstance(self.train, type) and issubclass(self.train, Sampler):
            raise UserError(Problem(f"Datasets.train is the class {self.train.__name__}; pass an instance", "task"))
        try:
            json.dumps(self.sampler.description)
        except (TypeError, ValueError) as error:  # the first save would fail
            raise UserError(Problem(f"its sampler's `description` must be JSON data: {error}", "task")) from None

    @property
    def sampler(self) -> Sampler:
        """`train` as a `Sampler`. A plain function is wrapped in one that skips the rows which the run has used."""
        return self.train if isinstance(self.train, Sampler) else _Sequential(self.train, self.fingerprint)
