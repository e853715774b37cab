"""What should happen to a run, written without the product's code. Each row or document is one repeated character."""

from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Settings:
    lr: float
    steps: int
    data: tuple[str, ...] = ("main",)
    valid: str | None = None
    """A file. Without one, the rows that were cut from the training data."""


@dataclass
class Expected:
    has_phases: bool
    cut_from: tuple[str, object] = ("main", None)
    """The file that the validation rows were cut from, and the branch that cut them."""
    first_step: int = 0
    changes: list[tuple[int, Settings]] = field(default_factory=list)
    """Each holds for the steps after its own."""
    weights: dict[int, float] = field(default_factory=dict)
    losses: dict[int, float] = field(default_factory=dict)

    def launched(self, step, settings, goes_back):
        if goes_back or not self.changes or settings != self.changes[-1][1]:
            self.changes = [*(change for change in self.changes if change[0] < step), (step, settings)]

    def started(self, step):
        self.losses = {at: loss for at, loss in self.losses.items() if at <= step}

    def settings_at(self, step):
        return next(settings for after, settings in reversed(self.changes) if after < step)

    def rate_at(self, step):
        settings = self.settings_at(step)
        return settings.lr * (1 - 0.5 * step / settings.steps)

    def batch_at(self, step):
        has_ramped = any(10 * (at - 1) >= 3 * self.settings_at(at).steps for at in range(1, step + 1))
        return 3 if self.has_phases and has_ramped else 2

    def validation_at(self, step):
        return self.settings_at(step).valid or self.cut_from

    def best(self, step):
        """Of the steps up to that one which have had its validation set."""
        since = max((at for at in range(1, step) if self.validation_at(at) != self.validation_at(step)), default=0)
        compared = [at for at in self.losses if max(since, self.first_step) < at <= step]
        return min(compared, key=lambda at: (self.losses[at], at), default=None)

    def branch(self, step, settings, name):
        cut_from = self.cut_from if self.cut_from[0] in settings.data else (settings.data[0], name)
        changes = [change for change in self.changes if change[0] < step]
        return replace(self, cut_from=cut_from, first_step=step, changes=changes, weights=dict(self.weights), losses={})
