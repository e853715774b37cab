"""Scores benchmarks on the model in training, sharded or not. Rank 0 runs lm-eval, and sends batches to every rank."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from tqdm import tqdm

from trainer_core.errors import RunError, UserError
from trainer_core.evaluate.benchmarks.opening import open_benchmarks, served_tokenizer
from trainer_core.evaluate.benchmarks.work import Generation
from trainer_core.evaluate.likelihood import likelihoods
from trainer_core.generate.decoding import Decoding
from trainer_core.generate.generator import Generator
from trainer_core.launch import watchdog
from trainer_core.launch.signals import StopFlag
from trainer_core.model.modes import evaluating
from trainer_core.model.vocabulary import vocabulary_of
from trainer_core.parallel.world import from_first
from trainer_core.plugins.observer import Record
from trainer_core.plugins.task import Task
from trainer_core.run.checkpoints.manifest import Manifest
from trainer_core.run.plan import Plan


class Benchmarks:
    def __init__(
        self,
        task: Task,
        generator: Generator,
        flag: StopFlag,
        stops: Callable[[], Collection[int]],
        checkpoint: Manifest | None = None,
    ) -> None:
        self._generator, self._world, self._flag = generator, generator.world, flag
        self._are_asked = bool(task.recipe.eval.benchmarks)
        self._opened: list[Any] = []
        self._failure: Exception | None = None
        self._is_signalled = False
        if self._are_asked:
            self._tokenizer, self._stops = served_tokenizer(task), stops()
            self._vocabulary = vocabulary_of(task.tokenizer)
            from_first(self._world, lambda: self._opened.extend(open_benchmarks(task, self._tokenizer, checkpoint)))

    def records(self, step: int, plan: Plan, on_fault: Callable[[str], None]) -> list[Record]:
        """Every rank must call this. Rank 0 gets a record for each benchmark, except those whose own code fails."""
        if not self._are_asked:
            return []
        if self._world.rank:
            while (order := self._world.scatter(None)) is not None:
                self._take_part(*order)
            return []
        trained = max(stride.seq_len for stride in plan.strides if stride.step < max(step, 1))
        records = list(self._scored(step, trained, on_fault))
        self._world.scatter([None] * self._world.size)
        return records

    def _scored(self, step: int, trained: int, on_fault: Callable[[str], None]) -> Iterator[Record]:
        for one in self._opened:
            try:
                scores = one.scores(self._scattered, trained)
                yield {"kind": "benchmark", "step": step, "split": f"benchmark/{one.name}", **scores}
            except UserError as error:
                if self._failure:  # in the middle of a round, so the ranks are out of step
                    raise self._failure from None
                on_fault(f"no scores at step {step} for {error.problems[0].message}")
            if self._is_signalled:
                return
            watchdog.beat()

    def _scattered(self, batches: Sequence[Sequence[Any]], generation: Generation | None) -> list[Any]:
        world, results = self._world, []
        # All generation is one round, so that sharded weights are gathered once.
        size = max(len(batches), 1) if generation else world.data_size
        rounds = [batches[first : first + size] for first in range(0, len(batches), size)]
        try:
            for part in tqdm(rounds, "benchmark", unit=" batches", leave=False, disable=True if generation else None):
                shares = [part[rank // world.ranks_per_replica :: world.data_size] for rank in range(world.size)]
                found = self._take_part(*world.scatter([(share, generation) for share in shares]))
                if self._is_signalled:
                    break
                for number in range(len(part)):
                    results += found[number % world.data_size][number // world.data_size]
        except Exception as error:
            self._failure = error
            raise
        if self._is_signalled:  # the time that is left is for the checkpoint
            raise UserError("a signal interrupted the benchmark; score the checkpoint with `trainer eval`")
        return results

    def _take_part(self, batches: Sequence[Sequence[Any]], generation: Generation | None) -> list[list[Any]]:
        """One round, in which a rank may have no batch. Returns, for each replica, the results of each batch."""
        world, engine = self._world, self._generator.engine
        try:
            with evaluating(self._generator.model):
                if generation:
                    own: list[Any] = self._generated(batches, generation)
                else:
                    own = [likelihoods(engine.evaluate, rows, world.device) for rows in batches or [[]]]
        except torch.OutOfMemoryError:
            fix = "lower its max_length or batch_size in eval.benchmarks"
            raise RunError(f"out of memory while scoring a benchmark; {fix}") from None
        watchdog.beat()
        self._is_signalled = bool(world.max([self._flag.signal])[0])
        return world.gather([] if world.rank % world.ranks_per_replica else own)[:: world.ranks_per_replica]

    def _generated(self, batches: Sequence[Sequence[Sequence[int]]], generation: Generation) -> list[list[list[int]]]:
        # A token has a byte at least, and decoding may change the first ones that it is given.
        window = max((len(text.encode()) for text in generation["until"]), default=0) + 2

        def is_complete(ids: Sequence[int]) -> bool:
            ending = self._tokenizer.decode(ids[-window:])
            return any(text in ending for text in generation["until"])

        decoding = Decoding(
            max_new_tokens=generation["max_new_tokens"],
            stops=self._stops,
            vocabulary=self._vocabulary,
            is_complete=is_complete,
        )
        requests = [[(prompt, [None]) for prompt in batch] for batch in batches]
        found = self._generator.generate(
            requests, decoding, is_cancelled=lambda: bool(self._flag.signal), label="benchmark"
        )
        return [[one.ids[:-1] if one.stopped else one.ids for [one] in batch] for batch in found]
