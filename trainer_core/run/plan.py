"""Which rows each step takes. A continued run only appends to its plan, so earlier rows keep their places."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

from trainer_core.errors import Problem, UserError, blaming
from trainer_core.plugins.datasets import Datasets, Rows, Segment, enough_rows
from trainer_core.plugins.progress import Progress
from trainer_core.recipe.layers import LENGTH_KEYS
from trainer_core.recipe.schema import MOST_STEPS, Recipe
from trainer_core.recipe.values import epochs_in


@dataclass(frozen=True)
class PlannedSegment:
    """The run's rows from `start` up to `stop`. They are the first of the `count` rows that its sampler gives."""

    start: int
    stop: int
    count: int
    seed: int
    data: str
    """The fingerprint of the data, and the recipe's seed."""
    first_epoch: float
    rows_per_epoch: float
    description: Any = None
    """The sampler's `description` of the data."""
    continues: bool = True
    """Whether its row order takes account of the rows that earlier segments have read."""
    rows_read: int | None = None
    """If its data is an edited form of the previous segment's, the number of its rows that count as already read."""
    task_start: int = 0
    """The row at which its task began. The sampler is not shown the segments of an earlier task."""

    @property
    def fingerprint(self) -> str:
        return self.data.rpartition("/")[0]


@dataclass(frozen=True)
class Stride:
    """After `step`, which ended at `row`, each step takes `batch` rows of `seq_len` tokens."""

    step: int
    row: int
    batch: int
    seq_len: int


@dataclass(frozen=True)
class Plan:
    steps: int = 0
    rows: int = 0
    segments: tuple[PlannedSegment, ...] = ()
    strides: tuple[Stride, ...] = ()

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        segments = tuple(PlannedSegment(**segment) for segment in stored["segments"])
        return cls(stored["steps"], stored["rows"], segments, tuple(Stride(**stride) for stride in stored["strides"]))

    def rows_of(self, step: int) -> range:
        stride = next(stride for stride in reversed(self.strides) if stride.step < step)
        start = stride.row + (step - 1 - stride.step) * stride.batch
        ends = [later.row for later in self.strides if later.step >= step]
        return range(start, min(start + stride.batch, self.rows, *ends))

    def rows_after(self, steps: int) -> int:
        """Returns how many rows have been read after `steps` steps."""
        return self.rows_of(steps).stop if steps > 0 else 0

    def segment_of(self, row: int) -> PlannedSegment:
        return next(segment for segment in self.segments if row < segment.stop)

    def of_task(self, task_start: int, stop: int) -> list[Segment]:
        """The segments between those rows, as a sampler sees them."""
        return [
            Segment(one.count, one.seed, one.stop - one.start, one.fingerprint, one.description, one.continues)
            for one in self.segments
            if task_start <= one.start < stop
        ]

    def before(self, segment: PlannedSegment) -> list[Segment]:
        """Returns the earlier segments that this segment's row order depends on."""
        return self.of_task(segment.task_start, segment.start) if segment.continues else []

    def tokens_before(self, row: int) -> int:
        """Returns the number of tokens before `row`, counting every row at its full `seq_len`."""
        stops = [*(stride.row for stride in self.strides[1:]), row]
        return sum(
            max(min(stop, row) - one.row, 0) * one.seq_len for one, stop in zip(self.strides, stops, strict=False)
        )

    def knowing(self, datasets: Datasets) -> Self:
        """Returns the plan with this data's description added to the segments that read it and have none."""
        segments = (
            replace(one, description=datasets.sampler.description)
            if one.description is None and one.fingerprint == datasets.fingerprint
            else one
            for one in self.segments
        )
        return replace(self, segments=tuple(segments))

    def ends_period(self, step: int, period: int | str) -> bool:
        """Whether this step reaches a multiple of `period`, which is a number of steps or of epochs."""
        return self.periods(step, period) > self.periods(step - 1, period)

    def periods(self, steps: int, period: int | str) -> int:
        """Returns how many complete intervals of length `period` fit in the first `steps` steps."""
        if (epochs := epochs_in(period)) is None:
            return steps // int(period) if period else 0
        return int(self.epoch_at(self.rows_after(steps)) / epochs + 1e-12)

    def epoch_at(self, rows: int) -> float:
        if not rows:
            return 0.0
        segment = self.segment_of(rows - 1)
        return segment.first_epoch + (rows - segment.start) / segment.rows_per_epoch


def length_key(recipe: Recipe) -> str:
    return next(f"train.{key}" for key in LENGTH_KEYS if getattr(recipe.train, key) is not None)


def data_identity(recipe: Recipe, datasets: Datasets) -> str:
    return f"{datasets.fingerprint}/{recipe.seed}"


def make_plan(recipe: Recipe, datasets: Datasets, earlier: Plan, done: Progress, is_new_task: bool = False) -> Plan:
    """Extends or shortens the `earlier` plan to the recipe's length. A new task counts its epochs from zero."""
    data, batch, seq_len = data_identity(recipe, datasets), recipe.train.global_batch, recipe.data.seq_len
    segments = list(earlier.segments)
    if any(segment.data != data for segment in segments if segment.stop > done.rows or segment is segments[-1]):
        segments = _cut(segments, done.rows)
    kept = replace(earlier, segments=tuple(segments))
    read = 0 if is_new_task else _rows_read(recipe, datasets, kept)
    rows = _total_rows(recipe, datasets, kept, done, read)
    if rows < max(done.rows, 1):
        cause = (
            f"is less than the {done.step} steps already done"
            if done.step
            else "is too short for even one complete row"
        )
        if done.step and recipe.train.epochs is not None:
            cause = f"counts from the first step, and {earlier.epoch_at(done.rows):.3g} epochs are done already"
        raise UserError(Problem(f"{cause}; raise it", length_key(recipe)))
    if (steps := done.step - (done.rows - rows) // batch) > MOST_STEPS:
        message = f"gives {steps:,} steps, but a run can have at most {MOST_STEPS:,}; lower it"
        raise UserError(Problem(message, length_key(recipe)))
    if rows < earlier.rows:
        # Epochs that were shuffled together are even only if they are read to their end.
        segments = _cut(segments, max([done.rows, *(one.stop for one in segments if not one.continues)]))
    if rows > (start := segments[-1].stop if segments else 0):
        per_epoch = max(datasets.rows_in(1000), 1) / 1000
        # The mapping is built for whole batches, unless the padding alone would shuffle in another epoch.
        padding = -(rows - done.rows) % batch
        count = rows - start + (padding if padding < 0.8 * per_epoch else 0)
        task_start = start if is_new_task or not segments else segments[-1].task_start
        epoch = Plan(segments=tuple(segments)).epoch_at(start) if read is None else read / per_epoch
        description = datasets.sampler.description
        segments.append(
            PlannedSegment(start, rows, count, recipe.seed, data, epoch, per_epoch, description, True, read, task_start)
        )
    strides = [stride for stride in earlier.strides if stride.step < done.step]
    last = strides[-1] if strides else None
    is_in_step = last and last.row + (done.step - last.step) * batch == done.rows  # not after a short batch
    if not (last and is_in_step and (last.batch, last.seq_len) == (batch, seq_len)):
        strides.append(Stride(done.step, done.rows, batch, seq_len))
    return Plan(steps, rows, tuple(segments), tuple(strides))


def _cut(segments: list[PlannedSegment], row: int) -> list[PlannedSegment]:
    return [replace(old, stop=min(old.stop, row)) for old in segments if old.start < row]


def _rows_read(recipe: Recipe, datasets: Datasets, kept: Plan) -> int | None:
    """Returns `PlannedSegment.rows_read` for a segment that would follow those of `kept`."""
    last = kept.segments[-1] if kept.segments else None
    if last is None or last.description is None or last.data == data_identity(recipe, datasets):
        return None
    if (fewer := datasets.sampler.rows_unseen_again(recipe.seed, kept.of_task(last.task_start, last.stop))) is None:
        return None
    return max(int(round(kept.epoch_at(last.stop) * last.rows_per_epoch) - fewer), 0)


def _total_rows(recipe: Recipe, datasets: Datasets, kept: Plan, done: Progress, read: int | None) -> int:
    train = recipe.train
    if train.steps is not None:
        return done.rows + (train.steps - done.step) * train.global_batch
    if train.tokens is not None:
        left = train.tokens - kept.tokens_before(done.rows)
        return done.rows - (-left // (train.global_batch * recipe.data.seq_len)) * train.global_batch
    assert train.epochs is not None
    # Epochs are counted on from where the present data came in.
    data = data_identity(recipe, datasets)
    origin = max((segment.stop for segment in kept.segments if segment.data != data), default=0)
    read = next((segment.rows_read for segment in kept.segments if segment.start == origin), read)
    if read is not None:
        return origin + max(datasets.rows_in(train.epochs) - read, 0)
    left_epochs = train.epochs - kept.epoch_at(origin)
    return origin + datasets.rows_in(left_epochs) if left_epochs > 0 else 0


def training_rows(plan: Plan, datasets: Datasets) -> Callable[[int], Any]:
    """A function from a row's number in the run to the row."""
    return _by_number(plan, datasets.sampler.rows)


def row_origins(plan: Plan, datasets: Datasets) -> Callable[[int], Mapping[str, Any]]:
    """Returns a function from a row's number in the run to a description of where that row came from."""
    return _by_number(plan, datasets.sampler.origins)


def _by_number(plan: Plan, open_rows: Callable[[int, int, Sequence[Segment]], Rows]) -> Callable[[int], Any]:
    @lru_cache(maxsize=2)
    def opened(start: int) -> Rows:
        segment = plan.segment_of(start)
        return enough_rows(open_rows(segment.count, segment.seed, plan.before(segment)), segment.count)

    def row(number: int) -> Any:
        start = plan.segment_of(number).start
        with blaming("data.train"):
            return opened(start)[number - start]

    return row
