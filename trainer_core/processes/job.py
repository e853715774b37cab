"""What one launch is asked to do."""

import uuid
from dataclasses import dataclass, field
from pathlib import Path

from trainer_core.processes.carrying import ByValue
from trainer_core.recipe.schema import Recipe
from trainer_core.recipe.values import expand_path


@dataclass(frozen=True, kw_only=True)
class Job:
    recipe: Recipe
    fresh: bool = False
    start_from: Path | None = None
    allow_change: tuple[str, ...] = ()
    stop_at: int | None = None
    stop_time: float | None = None
    """Seconds since the epoch."""
    saves: bool = True
    """A replay writes no checkpoint."""
    plugins: ByValue = field(default_factory=lambda: ByValue(()))
    """Plugins that are objects in memory, besides those that the recipe names."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    """The same in each restart of one launch, so that `fresh` acts once."""

    @property
    def folder(self) -> Path:
        return Path(expand_path(self.recipe.run_dir))
