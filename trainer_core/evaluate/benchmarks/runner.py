"""Scores benchmarks on the model as the engine holds it. The first rank runs lm-eval, and deals its batches out."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from trainer_core.errors import RunError, UserError
from trainer_core.evaluate.benchmarks.opening import open_benchmarks, served_tokenizer
from trainer_core.evaluate.benchmarks.work import Writing
from trainer_core.evaluate.likelihood import likelihoods
from trainer_core.evaluate.loss import evaluating
from trainer_core.generate.decoding import Decoder
from trainer_core.launch import watchdog
from trainer_core.launch.signals import StopFlag
from trainer_core.model.vocabulary import vocabulary_of
from trainer_core.parallel.world import World, from_first
from trainer_core.plugins.backend import Engine
from trainer_core.plugins.observer import Record
from trainer_core.plugins.task import Task
from trainer_core.run.checkpoints.manifest import Manifest
from trainer_core.run.plan import Plan
from trainer_core.train.reporter import Reporter


class Benchmarks:
    def __init__(
        self,
        task: Task,
        engine: Engine,
        model: nn.Module,
        world: World,
        flag: StopFlag,
        stops: Callable[[], Collection[int]],
        checkpoint: Manifest | None = None,
    ) -> None:
        self._engine, self._model, self._world, self._flag = engine, model, world, flag
        self._are_asked = bool(task.recipe.eval.benchmarks)
        self._opened: list[Any] = []
        self._failure: Exception | None = None
        self._is_signalled = False
        if self._are_asked:
            self._tokenizer, self._stops = served_tokenizer(task), stops()
            self._vocabulary = vocabulary_of(task.tokenizer)
            from_first(world, lambda: self._opened.extend(open_benchmarks(task, self._tokenizer, checkpoint)))

    def report(self, step: int, plan: Plan, reporter: Reporter) -> None:
        for record in self.records(step, plan, reporter.notice):
            reporter.evaluation(record)

    def records(self, step: int, plan: Plan, on_fault: Callable[[str], None]) -> list[Record]:
        """Every rank calls it, and the first gets them. A benchmark whose own code fails has none."""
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
                scores = one.scores(self._dealt, trained)
                yield {"kind": "benchmark", "step": step, "split": f"benchmark/{one.name}", **scores}
            except UserError as error:
                if self._failure:  # in the middle of a round, so the ranks are out of step
                    raise self._failure from None
                on_fault(f"no scores at step {step} for {error.problems[0].message}")
            if self._is_signalled:
                return
            watchdog.beat()

    def _dealt(self, batches: Sequence[Sequence[Any]], writing: Writing | None) -> list[Any]:
        world, results = self._world, []
        firsts = range(0, len(batches), world.data_size)
        try:
            for first in tqdm(firsts, "benchmark", unit=" batches", leave=False, disable=None):
                shares = [*batches[first : first + world.data_size], *[[]] * world.data_size]
                orders = [(shares[rank // world.ranks_per_replica], writing) for rank in range(world.size)]
                results += self._take_part(*world.scatter(orders))
                if self._is_signalled:
                    break
        except Exception as error:
            self._failure = error
            raise
        if self._is_signalled:  # the time that is left is for the checkpoint
            raise UserError("a signal came; score the checkpoint with `trainer eval`")
        return results

    def _take_part(self, rows: Sequence[Any], writing: Writing | None) -> list[Any]:
        """One round, in which a rank may have no rows. Returns all the replicas' results."""
        world = self._world
        try:
            with evaluating(self._model):
                own = self._write(rows, writing) if writing else likelihoods(self._engine.evaluate, rows, world.device)
        except torch.OutOfMemoryError:
            raise RunError("out of memory in eval.benchmarks; lower that one's max_length or batch_size") from None
        watchdog.beat()
        self._is_signalled = bool(world.max([self._flag.signal])[0])
        return [one for part in world.gather([] if world.rank % world.ranks_per_replica else own) for one in part]

    def _write(self, prompts: Sequence[Sequence[int]], writing: Writing) -> list[list[int]]:
        written: list[list[int]] = [[] for _ in prompts]
        going = set(range(len(prompts)))
        # A token has a byte at least, and decoding may change the first ones that it is given.
        window = max((len(text.encode()) for text in writing["until"]), default=0) + 2

        def on_any_rank(_: bool) -> bool:
            watchdog.beat()
            return bool(self._world.max([bool(going)])[0])

        decoder = Decoder(
            run=self._engine.evaluate,
            device=self._world.device,
            stops=(),
            max_new_tokens=writing["max_new_tokens"],
            on_any_rank=on_any_rank,
            vocabulary=self._vocabulary,
        )
        for tokens in decoder.steps(prompts):
            for row in sorted(going):
                if tokens[row] not in self._stops:
                    written[row].append(tokens[row])
                ending = self._tokenizer.decode(written[row][-window:])
                if tokens[row] in self._stops or any(text in ending for text in writing["until"]):
                    going.remove(row)
        return written
