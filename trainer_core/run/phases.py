"""When a recipe's phases begin."""

from bisect import bisect_left
from fractions import Fraction
from functools import partial

from trainer_core.recipe.schema import Recipe
from trainer_core.recipe.values import epochs_in, span_steps
from trainer_core.run.history import Period
from trainer_core.run.plan import Plan


def begun_at(recipe: Recipe, plan: Plan, step: int, before: Period | None) -> int:
    """Returns how many phases have begun at `step`. A phase that had begun stays so, even if the run is now longer."""
    had_begun = before.recipe.get("phases", [])[: before.phase] if before else []
    for place, phase in enumerate(recipe.phases):
        is_under_way = place < len(had_begun) and had_begun[place]["after"] == phase.after
        if not is_under_way and not _has_come(recipe, place, plan, step - 1):
            return place
    return len(recipe.phases)


def steps_before(recipe: Recipe, place: int, plan: Plan, done: int = 0) -> int:
    """Returns the number of steps before the phase at index `place`, which has not begun in the first `done` steps."""
    return bisect_left(range(plan.steps + 1), True, lo=done, key=partial(_has_come, recipe, place, plan))


def naming_validation(recipe: Recipe, begun: int) -> int:
    """Returns the number, counted from 1, of the last of the `begun` phases that sets `data.valid`, or else 0."""
    return max((place + 1 for place in range(begun) if "valid" in recipe.phases[place].data), default=0)


def _has_come(recipe: Recipe, place: int, plan: Plan, steps: int) -> bool:
    """Whether a phase is due after `steps` steps. A percentage refers to the run's steps, tokens or epochs."""
    after, train = recipe.phases[place].after, recipe.train
    rows = plan.rows_after(steps)
    if (epochs := epochs_in(after)) is not None:
        return plan.epoch_at(rows) >= epochs - 1e-12
    if "%" not in str(after) or train.steps is not None:
        return steps >= span_steps(after, train.steps or 0, 1)
    share: Fraction = span_steps(after, 1, 1)
    if train.tokens is not None:
        return plan.tokens_before(rows) >= share * train.tokens
    return plan.epoch_at(rows) >= share * (train.epochs or 0) - 1e-12
