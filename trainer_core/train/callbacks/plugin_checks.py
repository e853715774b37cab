"""Checks what the plugins' callbacks have done to a step. Ranks that disagree would hang or drift apart."""

import math
from typing import Any

from trainer_core.errors import RunError
from trainer_core.parallel.world import gather_unless_alike
from trainer_core.plugins.callback import Callback, Step, Trainer


class PluginChecks(Callback):
    def __init__(self) -> None:
        self._reported: set[str] = set()

    def before_step(self, trainer: Trainer, step: Step) -> None:
        step.lr, step.skip = _number(step.lr, "step.lr", step), bool(step.skip)
        if not 0 <= step.lr < math.inf:
            fix = "give a finite learning rate of 0 or more"
            raise RunError(f"a callback set step.lr to {step.lr} in step {step.number}; {fix}")
        first, *others = gather_unless_alike(trainer.world, {"lr": step.lr, "skip": step.skip})
        for rank, theirs in enumerate(others, 1):
            for name, value in theirs.items():
                if value != first[name]:
                    raise RunError(
                        f"in step {step.number}, step.{name} is {first[name]} on rank 0 and {value} on rank {rank}. "
                        "A callback must set it in the same way on every rank; combine values with `trainer.world`"
                    )

    def after_step(self, trainer: Trainer, step: Step) -> None:
        step.metrics = {name: _number(value, f"step.metrics[{name!r}]", step) for name, value in step.metrics.items()}
        for name in sorted((step.metrics.keys() & step.record.keys()) - self._reported):
            self._reported.add(name)
            trainer.notice(f"step.metrics[{name!r}] is not logged, since the record has that field; rename it")

    def between_steps(self, trainer: Trainer, step: Step) -> None:
        for name in sorted(step.metrics.keys() - step.record.keys() - self._reported):
            self._reported.add(name)
            trainer.notice(f"step.metrics[{name!r}] is added after the step is logged; add it in after_step")


def _number(value: Any, name: str, step: Step) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise RunError(f"a callback set {name} to {value!r:.80} in step {step.number}; give one number") from None
