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
    """Rows that a function makes from their numbers."""

    count: int
    row: Callable[[int], Any]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        return self.row(range(self.count)[index])


@dataclass(frozen=True)
class Segment:
    """A part of a run, which took the first `rows` of the `count` that it asked for."""

    count: int
    seed: int
    rows: int
    fingerprint: str = ""
    """Of its `Datasets`."""
    description: Any = None
    """Of its `Sampler`, if it had one."""
    continues: bool = True
    """Whether its sampler was given the earlier segments. Only runs of early releases have segments that were not."""


class Sampler(ABC):
    """A `Datasets.train` that decides how a changed run goes on. Each method is given the `count` and `seed` of one
    segment, and the task's `earlier` segments."""

    description: Any = None
    """What it will need to know of this data once the recipe names other data. It is stored as JSON, so use lists, and
    strings as keys."""

    def __call__(self, count: int, seed: int) -> Rows:
        return self.rows(count, seed, ())

    @abstractmethod
    def rows(self, count: int, seed: int, earlier: Sequence[Segment]) -> Rows:
        """At least `count` rows in training order, and always the same ones."""

    def origins(self, count: int, seed: int, earlier: Sequence[Segment]) -> Rows:
        """For `trainer batch` and `trainer replay`: a dict for each row, with its `corpus` and `documents` if known."""
        return RowsBy(count, lambda _: {})

    def summary(self, count: int, seed: int, earlier: Sequence[Segment]) -> Iterable[str]:
        """Further lines to show at the start of a run."""
        return ()

    def rows_unseen_again(self, seed: int, earlier: Sequence[Segment]) -> float | None:
        """If this is an edited form of the last segment's data: by how many rows fewer of it count as read. With None,
        the run goes on at the same share of an epoch."""
        return None


def enough_rows(rows: Rows, count: int) -> Rows:
    if len(rows) < count:
        fix = "return at least as many, starting a new epoch when the data runs out"
        raise UserError(Problem(f"its `Datasets.train` was asked for {count} rows and gave {len(rows)}; {fix}", "task"))
    return rows


class _Sequential(Sampler):
    """Skips the rows that the run has already taken from the same data."""

    def __init__(self, train: Callable[[int, int], Rows], fingerprint: str) -> None:
        self._train, self._fingerprint = train, fingerprint

    def rows(self, count: int, seed: int, earlier: Sequence[Segment]) -> Rows:
        taken = sum(segment.rows for segment in earlier if segment.fingerprint == self._fingerprint)
        rows = enough_rows(self._train(taken + count, seed), taken + count)
        return RowsBy(count, lambda number: rows[taken + number])


@dataclass(frozen=True, kw_only=True)
class Earlier:
    """What the run has settled about its data before a task opens it. A new run has settled nothing."""

    held_out: Mapping[str, Any] = field(default_factory=dict)
    """The `Datasets.held_out` that is in force. None of these rows may train, under whatever name they are listed."""
    validates: bool = True
    """Whether the run is validated on this data. If not, it needs no validation or test rows of its own."""
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    """What is too large for `held_out` or a `description`, such as hashes. Checkpoints keep what is added."""
    is_migrated: bool = False
    """Whether the run began before checkpoints recorded held-out rows. Those are then the last rows of each source,
    and its data is not refused or thinned by checks that are newer than the run."""


@dataclass(frozen=True, kw_only=True)
class DataSource:
    """One corpus or file of the training data, for the table of epochs."""

    name: str
    path: str
    fingerprint: str
    """Of all that it holds, whatever is held out."""
    share: float
    """Of the rows."""
    rows: float
    """In one pass over it."""
    tokens: int
    """Likewise."""


@dataclass(frozen=True, kw_only=True)
class Datasets:
    train: Callable[[int, int], Rows]
    """Given a count and a seed, at least that many rows in training order. A larger count should only add rows, since
    a changed run asks for more and skips those that it has taken. A `Sampler` can go on in another way."""
    rows_in: Callable[[float], int]
    """The rows in a number of epochs."""
    fingerprint: str
    """Changes whenever the training rows would, and is the same on every machine."""
    valid: Rows | None = None
    valid_parts: Mapping[str, Rows] = field(default_factory=dict)
    """Further validation sets by name, such as the corpora of a blend. Each is logged as the split `valid/NAME`."""
    test: Rows | None = None
    held_out: Mapping[str, Any] | None = None
    """JSON for `valid` and for `test`, by which the task finds those rows again in other data. Each is an object, in
    which `is_cut` says whether they came from `data.train`."""
    held_out_found: float | None = None
    """The share of the rows that were cut from `data.train` and are in this data. None if no rows were cut from it."""
    sources: Sequence[DataSource] = ()
    summary: Sequence[str] = ()
    """Lines to show at the start of a run."""
    row_name: str = "row"
    """What those lines call one row of a batch, such as `sequence` or `pair`."""
    typical_rows: Callable[[], Rows] | None = None
    """A few rows to estimate memory by, where `train` would take long."""
    is_packed: bool = False
    """Whether a row holds several examples, which `data.pack: false` would give a row each."""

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
        return self.train if isinstance(self.train, Sampler) else _Sequential(self.train, self.fingerprint)
