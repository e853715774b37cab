"""A run's history: the settings, data and validation set of each step, and the run's roll-backs."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Self

from trainer_core.plugins.progress import Progress
from trainer_core.recipe.phases import in_phase
from trainer_core.recipe.schema import Recipe
from trainer_core.run.spikes import Ceilings


@dataclass(frozen=True, kw_only=True)
class HeldOut:
    """A validation set."""

    data: dict[str, Any]
    """The recipe's `data` section under which its rows were last found."""
    rows: Any
    """The task's `Datasets.held_out`."""
    digest: str | None
    """A hash of the validation rows as they are evaluated."""


@dataclass(frozen=True, kw_only=True)
class Period:
    """The steps from one change to the next."""

    after: int
    """The number of steps before this period."""
    cause: Literal["start", "branch", "change", "phase"]
    recipe: dict[str, Any]
    """The recipe as it was launched, with all its phases."""
    phase: int
    """How many of the recipe's phases have begun."""
    data: str
    """The identity of its training rows, as in the plan."""
    sources: list[dict[str, Any]] | None = None
    held_out: HeldOut | None = None
    """The validation set. Both this and `sources` are None in a period that was migrated from an older format."""
    alike_since: int = 0
    """Training losses and gradient norms are comparable since this step, so spike detection may use them."""
    compared_since: int = 0
    """Since this step, validation losses have measured the same thing."""
    is_migrated: bool = False
    """Whether an earlier release started the run (see `Earlier.is_migrated`). Later periods inherit this."""
    older_encoding: bool = False
    """Whether an earlier release encoded its rows, so that the same files may now give other tokens."""
    as_written: dict[str, Any] = field(default_factory=dict)
    """The values that a migration has replaced in `recipe`, by key. The user's own recipe may still have them."""

    @property
    def by_hand(self) -> bool:
        """Whether a launch began this period. Otherwise it is a phase of the previous period's recipe."""
        return self.cause != "phase"

    def in_force(self) -> Recipe:
        """Returns the period's recipe, with the changes of the phases that have begun."""
        recipe: Recipe = in_phase(Recipe.model_validate(self.recipe), self.phase)
        return recipe

    def has_other_data(self, before: "Period", changed_keys: Collection[str]) -> bool:
        """Whether the training data differs from that of `before`, other than through a changed key of `data`."""
        if not changed_keys:
            return self.data != before.data
        if any(key.startswith("data.") for key in changed_keys) or not (self.sources and before.sources):
            return False
        # `data` also changes with keys such as the seed.
        return [one["fingerprint"] for one in self.sources] != [one["fingerprint"] for one in before.sources]

    def entered(self, done: Progress) -> Progress:
        """Returns the progress with its spike window and best loss reset, if they are not valid in this period."""
        if done.step == self.alike_since:
            done = replace(done, recent=[], first_spike=None)
        if done.step == self.compared_since:
            done = replace(done, best_step=None, best_loss=None, since_best=0)
        return done


@dataclass(frozen=True)
class RollBack:
    """After spikes, the run rolled back to step `to`, and it skips the steps from `first` to `last`."""

    to: int
    first: int
    last: int
    ceilings: Ceilings = field(default_factory=Ceilings)
    """The thresholds that those spikes exceeded."""


@dataclass(frozen=True)
class History:
    periods: tuple[Period, ...] = ()
    """The periods in order, including those that the run has yet to reach, or to reach again."""
    roll_backs: tuple[RollBack, ...] = ()

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        periods, fields = [], dict[str, Any]()
        for changes in stored["periods"]:
            fields |= changes
            periods.append(replace(Period(**fields), held_out=fields["held_out"] and HeldOut(**fields["held_out"])))
        returns = zip(stored["roll_backs"], stored["ceilings"], strict=True)
        return cls(tuple(periods), tuple(RollBack(**steps, ceilings=Ceilings(*most)) for steps, most in returns))

    def to_json(self) -> dict[str, Any]:
        """A period lists only the fields in which it differs from the one before."""
        periods, last = [], dict[str, Any]()
        for period in self.periods:
            fields = vars(period) | {"held_out": period.held_out and vars(period.held_out)}
            periods.append({name: value for name, value in fields.items() if name not in last or last[name] != value})
            last = fields
        return {
            "periods": periods,
            "roll_backs": [{name: asdict(one)[name] for name in ("to", "first", "last")} for one in self.roll_backs],
            "ceilings": [[] if one.ceilings == Ceilings() else list(one.ceilings) for one in self.roll_backs],
        }

    def at(self, step: int) -> Period:
        """The period that a step belongs to."""
        return next((one for one in reversed(self.periods) if one.after < step), self.periods[0])

    def between(self, after: int, last: int) -> list[Period]:
        """Returns the periods of the steps from `after + 1` to `last`."""
        return [self.at(after + 1), *(one for one in self.periods if after < one.after < last)]

    def begun(self, step: int, saved: "History") -> tuple[Period, ...]:
        """Returns the periods that had begun when a checkpoint with the history `saved` was written at `step`.

        A branch may save a checkpoint before the first step of its own period.
        """
        return tuple(one for one in self.periods if one.after < step or (one.after == step and one in saved.periods))

    def launched_at(self, step: int) -> Period:
        """Returns the period that a launch resuming at `step` is in. A phase that is due has not begun yet."""
        return next(one for one in reversed(self.periods) if one.after < step or (one.after == step and one.by_hand))

    def changes_after(self, step: int) -> tuple[Period, ...]:
        """Returns the periods from the first manual change after `step` onward, which a roll-back has undone."""
        first = next((at for at, one in enumerate(self.periods) if one.by_hand and one.after > step), len(self.periods))
        return self.periods[first:]

    @property
    def first_step(self) -> int:
        """The step at which this run branched from another, or 0 if it is not a branch."""
        return max((one.after for one in self.periods if one.cause == "branch"), default=0)

    def passes_over(self, step: int) -> bool:
        return any(one.first <= step <= one.last for one in self.roll_backs)

    def ceilings_at(self, step: int) -> Ceilings:
        """Returns the spike thresholds to use while a roll-back has left too few updates to compute new ones."""
        since = self.at(step).alike_since
        earlier = [one for one in self.roll_backs if since < one.first and one.last < step]
        return max(earlier, key=lambda one: one.last).ceilings if earlier else Ceilings()
