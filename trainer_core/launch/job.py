"""What one launch is asked to do."""

import uuid
from dataclasses import dataclass, field
from pathlib import Path

from trainer_core.launch.pickling import ByValue
from trainer_core.recipe.schema import Recipe
from trainer_core.recipe.values import filled_in


@dataclass(frozen=True)
class Team:
    """The nodes of an elastic job, from one change to the next."""

    turn: int
    nodes: dict[str, str]
    """Each one's host name, by an id that lasts as long as its command."""


@dataclass(frozen=True, kw_only=True)
class Job:
    recipe: Recipe
    fresh: bool = False
    start_from: Path | None = None
    return_number: int | None = None
    """If it goes back to `start_from`: which of the run's returns by hand that is, so that restarts make it once."""
    allow_change: tuple[str, ...] = ()
    stop_at: int | None = None
    stop_time: float | None = None
    """Seconds since the epoch."""
    saves: bool = True
    """A replay writes no checkpoint."""
    as_stored: bool = False
    """Whether the recipe is one that a run stored, to which today's defaults must add nothing."""
    holds_out: bool = True
    """False in a replay of migrated steps, which may have trained on validation rows."""
    plugins: ByValue = field(default_factory=lambda: ByValue(()))
    """Plugins that are objects in memory, besides those that the recipe names."""
    code: dict[str, str] = field(default_factory=dict)
    """Digests of the user's code, taken once in the launcher, by the names that messages use."""
    started_from: dict[str, str] = field(default_factory=dict)
    """Likewise, of the local models that the recipe names, by key."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    """The same in each restart of one launch, so that `fresh` acts once."""

    team: Team | None = None
    """In an elastic job."""
    working_folder: Path | None = None
    """Where this process has the run, if `run_dir` is a URL."""

    @property
    def folder(self) -> Path:
        return self.working_folder or Path(filled_in(self.recipe.run_dir))
