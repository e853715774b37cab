"""Tells the plugins what happens. On every rank but the first it does nothing."""

import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from trainer_core.plugins.observer import Record, Result, Run
from trainer_core.plugins.registry import Registry
from trainer_core.recipe.schema import Recipe
from trainer_core.run.records import new_best


class Reporter:
    def __init__(self, recipe: Recipe, registry: Registry, active: bool, cleanup: ExitStack) -> None:
        self.wants_stop = False
        self.evaluations: list[Record] = []
        """The run's validation and benchmark records, including those of earlier launches."""
        self._hook = registry.hook if active else None
        self._run: Run | None = None
        self._reported: set[str] = set()
        for make in registry.observers(recipe) if active else ():
            observer = make()
            cleanup.callback(observer.close)
            registry.manager.register(observer)
        registry.manager.check_pending()
        for line in registry.broken:
            self.notice(line)

    def notice(self, message: str) -> None:
        if self._hook:
            self._hook.trainer_notice(message=message)

    def started(self, run: Run, compared_since: int) -> None:
        """Only validations after the step `compared_since` can be the best."""
        self._run = run
        if self._hook:
            for record in run.records():
                if "split" in record:
                    self.evaluations.append(record)
                if record["step"] > compared_since:
                    run.best.update(new_best(run.best, record))
            self._hook.trainer_run_started(run=run)

    def forget_best(self) -> None:
        if self._run:
            self._run.best.clear()

    def step(self, record: Record, logged: bool) -> None:
        self._report("trainer_step_finished", record, logged=logged)

    def evaluation(self, record: Record) -> None:
        self._report("trainer_eval_finished", record)

    def saved(self, step: int, path: Path) -> None:
        if self._hook:
            self._hook.trainer_checkpoint_saved(run=self._run, step=step, path=path)

    def finished(self, result: Result) -> None:
        if self._hook:
            self._hook.trainer_run_finished(run=self._run, result=result)

    def _report(self, hook: str, record: Record, **more: Any) -> None:
        if not self._hook or not self._run:
            return
        record = without_infinities(record)
        for extra in self._hook.trainer_extra_metrics(run=self._run, record=record):
            for name in sorted(extra.keys() & record.keys() - self._reported):
                self._reported.add(name)
                self.notice(f"the extra metric {name!r} is not logged, since the record has that field; rename it")
            added = {name: float(value) for name, value in extra.items() if name not in record}
            record = {**record, **without_infinities(added)}
        if "split" in record:
            self.evaluations.append(record)
        if record["step"] > self._run.start_step:  # the weights before the first step are not this run's
            self._run.best.update(new_best(self._run.best, record))
        getattr(self._hook, hook)(run=self._run, record=record, **more)
        self.wants_stop |= any(self._hook.trainer_should_stop(run=self._run, record=record))


def without_infinities(record: Record) -> Record:
    return {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in record.items()}
