"""The learning rate, as a function of the step."""

import math
from dataclasses import dataclass

from trainer_core.recipe.schema import Recipe
from trainer_core.recipe.values import rate_of, span_steps
from trainer_core.run.plan import Plan


@dataclass(frozen=True)
class Schedule:
    recipe: Recipe
    total_steps: int
    steps_per_epoch: float

    def rate(self, step: int) -> float:
        """Returns the learning rate of a step. The first step is number 1."""
        section, peak, total = self.recipe.schedule, self.recipe.optimizer.lr, self.total_steps
        rise = span_steps(section.warmup, total, self.steps_per_epoch)
        if section.name == "one_cycle":
            return _one_cycle(step, float(rise), total, peak)
        warmup = math.ceil(rise)
        if step <= warmup:
            return peak * step / warmup
        decay_from = warmup
        if section.name == "wsd":
            decay_from = max(warmup, total - math.ceil(span_steps(section.decay, total, self.steps_per_epoch)))
        if section.name == "constant" or step <= decay_from:
            return peak
        floor, done = rate_of(section.min_lr, peak), (step - decay_from) / (total - decay_from)
        shape = section.decay_shape if section.name == "wsd" else section.name
        if shape == "cosine":
            return _cosine(peak, floor, done)
        return floor + (peak - floor) * (1 - (math.sqrt(done) if shape == "1-sqrt" else done))


def _cosine(start: float, end: float, done: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * done)) / 2


def _one_cycle(step: int, rise: float, total: int, peak: float) -> float:
    first = peak / 25
    if step <= rise:
        return _cosine(first, peak, (step - 1) / (rise - 1) if rise > 1 else 1.0)
    return _cosine(peak, first / 1e4, (step - rise) / (total - rise))


def schedule_of(recipe: Recipe, plan: Plan) -> Schedule:
    return Schedule(recipe, plan.steps, plan.segments[0].rows_per_epoch / plan.strides[0].batch)
