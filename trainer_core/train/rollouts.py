"""Lets a task generate a step's rows with the current weights."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain, islice
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from trainer_core.data.batches import read_row, share_of
from trainer_core.errors import Problem, RunError, UserError
from trainer_core.generate.caches import Prefixes
from trainer_core.generate.decoding import Decoding, Request
from trainer_core.generate.generator import Generator
from trainer_core.launch import watchdog
from trainer_core.launch.function_process import close_signalled
from trainer_core.model.images import images_of
from trainer_core.model.labels import Batch
from trainer_core.model.modes import evaluating
from trainer_core.model.vocabulary import vocabulary_of
from trainer_core.model.weights.slices import Slice
from trainer_core.plugins.datasets import Rows
from trainer_core.plugins.rollout import Rollout, Sample, Sampling, Turn
from trainer_core.plugins.task import Task
from trainer_core.run.journal import FOLDER, Entries, read_journal, write_journal
from trainer_core.stores import StorePath

T = TypeVar("T")


class Halted(Exception):
    """Raised on every rank at once, so that they can still save."""

    def __init__(self, cause: RunError | UserError) -> None:
        self.cause = cause


@dataclass(frozen=True)
class RolloutRunner:
    generator: Generator
    steps: int
    folder: StorePath | None = None
    """The folder whose journal is written."""
    replayed: StorePath | None = None
    """In a replay, the run whose journal is read."""

    def roll_out(self, task: Task, rows: Sequence[Any], numbers: range, step: int, split: str = "train") -> Rollout:
        """Starts again if a signal to the whole job may have made a tool or a reward fail meanwhile."""
        world = self.generator.world
        close_signalled()
        for is_last_try in (False, True):  # a tool may itself send such a signal, every time
            turn = self._turn(task, numbers, step, split)
            try:
                with evaluating(self.generator.model):
                    rollout = task.roll_out(rows, turn)
            except Halted:
                if is_last_try or not world.max([close_signalled()])[0]:
                    raise
            else:
                if is_last_try or not world.max([close_signalled()])[0]:
                    break
        if turn.journal and self.folder and world.rank == 0:
            write_journal(self.folder, step, split, turn.journal)
        return rollout

    def _turn(self, task: Task, numbers: range, step: int, split: str) -> "_Turn":
        return _Turn(
            split=split,
            step=step,
            steps=self.steps,
            numbers=numbers,
            device=self.generator.world.device,
            task=task,
            generator=self.generator,
            earlier=None if self.replayed is None else cache(partial(read_journal, self.replayed, step, split)),
        )

    def held_out(self, task: Task, rows: Rows, step: int, split: str) -> Rollout:
        numbers = range(min(len(rows), task.recipe.eval.max_samples))
        return self.roll_out(task, [read_row(task, rows.__getitem__, n) for n in numbers], numbers, step, split)


@dataclass(frozen=True, kw_only=True)
class _Turn(Turn):
    task: Task
    generator: Generator
    earlier: Callable[[], Entries] | None
    journal: dict[str, Any] = field(default_factory=dict)
    prefixes: Prefixes = field(default_factory=Prefixes)

    def share(self, count: int, most: int) -> list[range]:
        world, exact = self.generator.world, self.task.recipe.train.exact
        return [part for part in share_of(range(count), world.data_rank, world.data_size, most, exact) if part]

    def sample(
        self, batches: Sequence[Sequence[Request]], stops: Sequence[int], how: Sampling
    ) -> list[list[list[Sample]]]:
        if self.task.model_processor:  # so that a file which has gone or changed lets all ranks save and stop together
            self.pooled(lambda: [len(one.read()) for batch in batches for ids, _ in batch for one in images_of(ids)])
        decoding = Decoding(
            max_new_tokens=how.max_new_tokens,
            stops=set(stops),
            max_length=how.max_length,
            temperature=how.temperature,
            vocabulary=None
            if self.task.tokenizer is None
            else vocabulary_of(self.task.tokenizer, self.task.model_processor),
            processor=self.task.model_processor,
            at_once=max((sum(len(seeds) for _, seeds in batch) for batch in batches), default=None),
            prefixes=self.prefixes if how.continues else None,
        )
        # An exact run's batches must not depend on which of them a rank has.
        joined = batches if self.task.recipe.train.exact or not batches else [[*chain.from_iterable(batches)]]
        try:
            written = chain.from_iterable(self.generator.generate(joined, decoding, gather=how.gather))
            return [[*islice(written, len(batch))] for batch in batches]
        except torch.OutOfMemoryError:
            key = f"tasks.{self.task.recipe.task}"
            raise RunError(
                f"out of memory while generating answers; see `trainer plan`, and the keys in {key}"
            ) from None

    def forward(self, fn: Callable[[nn.Module, Batch], Tensor], batches: Sequence[Batch]) -> list[Tensor]:
        def run(batch: Batch, model: nn.Module) -> Tensor:
            watchdog.beat()
            return fn(model, {name: tensor.to(self.device) for name, tensor in batch.items()})

        results = [self.generator.engine.evaluate(partial(run, batch)) for batch in self._padded(batches)]
        return results[: len(batches)]

    def _padded(self, batches: Sequence[Batch]) -> Sequence[Batch]:
        """Pads the list of batches to the same length on all ranks, since every pass gathers sharded weights."""
        world = self.generator.world
        counts = world.gather(len(batches))
        if not self.generator.engine.is_sharded or min(counts) == max(counts):
            return batches
        busiest = counts.index(max(counts))
        sent = {name: tensor.tolist() for name, tensor in batches[0].items()} if world.rank == busiest else {}
        filler = {name: torch.tensor(values) for name, values in world.gather(sent)[busiest].items()}
        return [*batches, *[filler] * (max(counts) - len(batches))]

    def pooled(self, work: Callable[[], T]) -> list[T]:
        world = self.generator.world
        own: dict[str, Any] = {}
        try:
            if not world.rank % world.ranks_per_replica:
                own["result"] = work()
        except UserError as error:
            own["problems"] = [[problem.message, problem.key] for problem in error.problems]
        except RunError as error:
            own["fault"] = str(error)
        everyones = world.gather(own)
        watchdog.beat()
        for theirs in everyones:
            if "problems" in theirs:
                raise Halted(UserError(*(Problem(*problem) for problem in theirs["problems"])))
            if "fault" in theirs:
                raise Halted(RunError(theirs["fault"]))
        return [theirs["result"] for theirs in everyones if theirs]

    def recorded(
        self, requests: Mapping[str, Any], work: Callable[[], Mapping[str, Any]], can_repeat: bool = False
    ) -> dict[str, Any]:
        def entries() -> Entries:
            if self.earlier is not None:
                known = self.earlier()
                # As JSON, in which NaN equals itself and a tuple equals a list.
                asked = {key: json.dumps(known[key]["request"], sort_keys=True) for key in requests if key in known}
                new = [key for key, one in requests.items() if asked.get(key) != json.dumps(one, sort_keys=True)]
                if not new:
                    return {key: known[key] for key in requests}
                if not can_repeat:
                    raise RunError(self._about_unrecorded(new[0], has_journal=bool(known)))
            results = work() if requests else {}
            return {key: {"request": request, "result": results[key]} for key, request in requests.items()}

        found = {key: entry for theirs in self.pooled(entries) for key, entry in theirs.items()}
        self.journal.update(found)
        return {key: entry["result"] for key, entry in found.items()}

    def _about_unrecorded(self, key: str, has_journal: bool) -> str:
        if not has_journal:
            return f"the run's {FOLDER}/ has no file for step {self.step}, and a replay calls no tools; restore it"
        return (
            f"the replay differs from the run in step {self.step} or before it: the model wrote something else at "
            f"{key}, so the run's journal has no result for it. Only an exact run is sure to sample the same again"
        )

    def weights(self) -> Iterable[Slice]:
        return self.generator.engine.weights()
