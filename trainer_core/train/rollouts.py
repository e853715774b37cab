"""Gives a task its turn before a step, and keeps the ranks from waiting on each other for ever while they write."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import psutil
import torch
from torch import Tensor, nn

from trainer_core.data.batches import dealt_share, read_row, share_of
from trainer_core.errors import Problem, RunError, UserError
from trainer_core.estimate.generation import gathered_bytes, writing_bytes
from trainer_core.evaluate.loss import evaluating
from trainer_core.generate.decoding import Sequences
from trainer_core.generate.sampling import Sampler
from trainer_core.launch import watchdog
from trainer_core.model.reference import is_reference
from trainer_core.model.vocabulary import vocabulary_of
from trainer_core.model.weights.slices import Slice
from trainer_core.parallel.world import World
from trainer_core.plugins.backend import Engine
from trainer_core.plugins.datasets import Rows
from trainer_core.plugins.rollout import Rollout, Sample, Sampling, Turn
from trainer_core.plugins.task import Task
from trainer_core.startup.setup import Setup

T = TypeVar("T")
_PASSES_BETWEEN_MEETINGS = 64
"""Where ranks write on their own. Those that have finished then know that the others are not hung."""
_USABLE = 0.8


class Halted(Exception):
    """Raised on every rank at once, so that they can still save."""

    def __init__(self, cause: RunError | UserError) -> None:
        self.cause = cause


@dataclass(frozen=True)
class Roller:
    setup: Setup
    engine: Engine
    world: World
    steps: int

    def roll_out(self, task: Task, rows: Sequence[Any], numbers: range, step: int, split: str = "train") -> Rollout:
        turn = _Turn(split=split, step=step, steps=self.steps, numbers=numbers, device=self.world.device, roller=self)
        with evaluating(self.setup.model):
            return task.roll_out(rows, turn)

    def held_out(self, task: Task, rows: Rows, step: int, split: str) -> Rollout:
        numbers = range(min(len(rows), task.recipe.eval.max_samples))
        return self.roll_out(task, [read_row(task, rows.__getitem__, n) for n in numbers], numbers, step, split)


@dataclass(frozen=True, kw_only=True)
class _Turn(Turn):
    roller: Roller

    def share(self, count: int, most: int) -> list[range]:
        world, share = self.roller.world, dealt_share if self.roller.setup.spec.exact else share_of
        return [part for part in share(range(count), world.data_rank, world.data_size, most) if part]

    def sample(
        self, batches: Sequence[Sequence[tuple[Sequence[int], Sequence[int]]]], stops: Sequence[int], how: Sampling
    ) -> list[list[list[Sample]]]:
        engine, tokenizer = self.roller.engine, self.roller.setup.task.tokenizer
        vocabulary = None if tokenizer is None else vocabulary_of(tokenizer)

        def write(run: Callable[[Any], Tensor], in_step: bool) -> list[list[list[Sample]]]:
            pace = _Pace(self.roller.world, run, in_step)
            settings = {"max_new_tokens": how.max_new_tokens, "temperature": how.temperature, "vocabulary": vocabulary}
            sampler = Sampler(run=pace.run, device=self.device, stops=set(stops), **settings)  # type: ignore[arg-type]
            written = [sampler.groups(batch) for batch in batches]
            pace.wait_for_the_others()
            return [[[Sample(a.ids, a.ids[-1] in stops, a.entropy) for a in group] for group in one] for one in written]

        found: list[list[list[Sample]]] = []  # kept out of the results, which an engine's hooks look through

        def alone(model: nn.Module) -> None:
            found.extend(write(lambda fn: fn(model), in_step=False))

        try:
            if not engine.is_sharded:
                engine.evaluate(alone)
            elif engine.can_gather and self._gathers(batches, how):
                blocks = [name for name in self.roller.setup.spec.blocks if not is_reference(name)]
                engine.evaluate_gathered(alone, blocks)
            else:
                return write(engine.evaluate, in_step=True)
        except torch.OutOfMemoryError:
            key = f"tasks.{self.roller.setup.recipe.task}"
            raise RunError(f"out of memory while writing answers; see `trainer plan`, and the keys in {key}") from None
        return found

    def pooled(self, work: Callable[[], T]) -> list[T]:
        world = self.roller.world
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

    def weights(self) -> Iterable[Slice]:
        return self.roller.engine.weights()

    def _gathers(self, batches: Sequence[Sequence[tuple[Sequence[int], Sequence[int]]]], how: Sampling) -> bool:
        if how.gather != "auto":
            return how.gather
        setup, world = self.roller.setup, self.roller.world
        sizes = ((len(one), sum(len(seeds) for _, seeds in one), max(len(ids) for ids, _ in one)) for one in batches)
        needed = gathered_bytes(setup) + max(
            (writing_bytes(setup, *one, how.max_new_tokens) for one in sizes), default=0
        )
        return not world.max([needed > _USABLE * _free_memory(world)])[0]


class _Pace:
    """Ranks that gather weights for each forward pass must make as many, whatever they have left to write."""

    def __init__(self, world: World, run: Callable[[Any], Tensor], in_step: bool) -> None:
        self._world, self._run, self._in_step, self._passes = world, run, in_step, 0

    def run(self, fn: Callable[[Any], Tensor]) -> Tensor:
        self._passes += 1
        watchdog.beat()
        if self._in_step or self._passes % _PASSES_BETWEEN_MEETINGS == 0:
            self._world.max([True])
        return self._run(fn)

    def wait_for_the_others(self) -> None:
        while self._world.max([False])[0]:
            watchdog.beat()
            if self._in_step:
                self._run(Sequences([[0]], self._world.device).next_logits)


def _free_memory(world: World) -> float:
    if world.device.type == "cpu":
        return float(psutil.virtual_memory().available / world.local_size)
    cached = torch.cuda.memory_reserved(world.device) - torch.cuda.memory_allocated(world.device)
    return torch.cuda.mem_get_info(world.device)[0] + cached
