"""Which rows each step takes. A continued run only appends to its plan, so earlier rows keep their places."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from trainer_core.errors import Problem, UserError
from trainer_core.interfaces.task import Datasets
from trainer_core.loop.progress import Progress
from trainer_core.recipe.layers import LENGTH_KEYS
from trainer_core.recipe.schema import Recipe
from trainer_core.seeds import derive_seed


@dataclass(frozen=True)
class Segment:
    """Rows `start` up to `stop` of the run: the first ones of `Datasets.train(count, seed)`."""

    start: int
    stop: int
    count: int
    seed: int
    data: str
    """The fingerprint of the data, and the recipe's seed."""
    first_epoch: float
    rows_per_epoch: float


@dataclass(frozen=True)
class Stride:
    """After `step`, which ended at `row`, each step takes `batch` rows."""

    step: int
    row: int
    batch: int


@dataclass(frozen=True)
class Plan:
    steps: int = 0
    rows: int = 0
    segments: tuple[Segment, ...] = ()
    strides: tuple[Stride, ...] = ()

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        segments = tuple(Segment(**segment) for segment in stored["segments"])
        return cls(stored["steps"], stored["rows"], segments, tuple(Stride(**stride) for stride in stored["strides"]))

    def rows_of(self, step: int) -> range:
        stride = next(stride for stride in reversed(self.strides) if stride.step < step)
        start = stride.row + (step - 1 - stride.step) * stride.batch
        ends = [later.row for later in self.strides if later.step >= step]
        return range(start, min(start + stride.batch, self.rows, *ends))

    def segment_of(self, row: int) -> Segment:
        return next(segment for segment in self.segments if row < segment.stop)

    def epoch_at(self, rows: int) -> float:
        if not rows:
            return 0.0
        segment = self.segment_of(rows - 1)
        return segment.first_epoch + (rows - segment.start) / segment.rows_per_epoch


def length_key(recipe: Recipe) -> str:
    return next(f"train.{key}" for key in LENGTH_KEYS if getattr(recipe.train, key) is not None)


def data_identity(recipe: Recipe, datasets: Datasets) -> str:
    return f"{datasets.fingerprint}/{recipe.seed}"


def make_plan(recipe: Recipe, datasets: Datasets, earlier: Plan, done: Progress) -> Plan:
    data, batch = data_identity(recipe, datasets), recipe.train.global_batch
    segments = list(earlier.segments)
    if any(segment.data != data for segment in segments if segment.stop > done.rows or segment is segments[-1]):
        segments = [replace(old, stop=min(old.stop, done.rows)) for old in segments if old.start < done.rows]
    rows = _total_rows(recipe, datasets, replace(earlier, segments=tuple(segments)), done)
    if rows < max(done.rows, 1):
        cause = f"is less than the {done.step} steps already done" if done.step else "gives not one whole row"
        raise UserError(Problem(f"{cause}; raise it", length_key(recipe)))
    steps = done.step + math.ceil((rows - done.rows) / batch)
    if rows > (start := segments[-1].stop if segments else 0):
        per_epoch = max(datasets.rows_in(1000), 1) / 1000
        # The mapping is built for whole batches, unless the padding alone would shuffle in another epoch.
        padding = -(rows - done.rows) % batch
        count = rows - start + (padding if padding < 0.8 * per_epoch else 0)
        seed = derive_seed(recipe.seed, "segment", len(segments)) if segments else recipe.seed
        epoch = Plan(segments=tuple(segments)).epoch_at(start)
        segments.append(Segment(start, rows, count, seed, data, epoch, per_epoch))
    strides = [stride for stride in earlier.strides if stride.step < done.step]
    last = strides[-1] if strides else None
    if last is None or last.batch != batch or last.row + (done.step - last.step) * batch != done.rows:
        strides.append(Stride(done.step, done.rows, batch))
    return Plan(steps, rows, tuple(segments), tuple(strides))


def _total_rows(recipe: Recipe, datasets: Datasets, kept: Plan, done: Progress) -> int:
    train = recipe.train
    if train.steps is not None:
        return done.rows + (train.steps - done.step) * train.global_batch
    if train.tokens is not None:
        left = train.tokens - done.rows * recipe.data.seq_len
        return done.rows - (-left // (train.global_batch * recipe.data.seq_len)) * train.global_batch
    assert train.epochs is not None
    # Epochs are counted on from where the present data came in.
    data = data_identity(recipe, datasets)
    origin = max((segment.stop for segment in kept.segments if segment.data != data), default=0)
    left_epochs = train.epochs - kept.epoch_at(origin)
    return origin + datasets.rows_in(left_epochs) if left_epochs > 0 else 0
