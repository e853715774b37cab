"""What a task tells the core about its data, and what the core tells it about the run so far."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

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
class Stretch:
    """A part of a run: the first `rows` of `Datasets.train(count, seed)`, from the data that `makeup` describes."""

    makeup: Any
    count: int
    seed: int
    rows: int
    had_cursor: bool
    """Whether `train` was given the stretches before it."""


@dataclass(frozen=True, kw_only=True)
class Earlier:
    """What the run has settled about its data before a task opens it. A new run has settled nothing."""

    held_out: Mapping[str, Any] = field(default_factory=dict)
    """The `Datasets.held_out` that is in force. None of these rows may train, under whatever name they are listed."""
    validates: bool = True
    """Whether the run is validated on this data. If not, it needs no validation or test rows of its own."""
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    """What is too large for `held_out` and `makeup`, such as hashes of rows. Checkpoints keep what a task adds."""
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
    train: Callable[..., Rows]
    """Given a count and a seed, at least that many rows in training order; always the same ones. If it has a parameter
    `cursor`, a changed run gives it the stretches so far, to go on with what they have seen least."""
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
    makeup: Any = None
    """For a `train` with a cursor: what it will need to know of this data once the recipe names other data, as JSON."""
    summary_of: Callable[[Sequence[Stretch]], Sequence[str]] | None = None
    """In place of `summary` in a changed run, given all the stretches of its plan."""
    rows_unseen_again: Callable[[Sequence[Stretch], int], float | None] | None = None
    """If this is an edited form of the last stretch's data: by how many rows fewer of it count as read. It is also
    given the seed. With None, the run goes on at the same share of an epoch."""
    corpus_of: Callable[[Sequence[Stretch], int], str] | None = None
    """The name of the corpus that gave a row of the last stretch, for `trainer replay`."""
    documents_of: Callable[[Sequence[Stretch], int], list[int]] | None = None
    """The numbers, in that corpus and from 0, of the documents that the row was cut from."""
    typical_rows: Callable[[], Rows] | None = None
    """A few rows to estimate memory by, where `train` would take long."""
    is_packed: bool = False
    """Whether a row holds several examples, which `data.pack: false` would give a row each."""
