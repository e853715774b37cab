"""What one launch is asked to do."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainer_core.launch.pickling import ByValue
from trainer_core.recipe.schema import Recipe
from trainer_core.recipe.values import filled_in
from trainer_core.stores import StorePath, store_path


@dataclass(frozen=True)
class Team:
    """The nodes that train together in an elastic job, until one joins or leaves."""

    turn: int
    nodes: dict[str, str]
    """Each node's name, keyed by an id that lasts as long as that node's `trainer launch` command."""


@dataclass(frozen=True, kw_only=True)
class Job:
    recipe: Recipe
    fresh: bool = False
    start_from: StorePath | None = None
    return_number: int | None = None
    """If the run rolls back to `start_from`, the number of this manual rollback, so that restarts do not repeat it."""
    allow_change: tuple[str, ...] = ()
    stop_at: int | None = None
    stop_time: float | None = None
    """The Unix time at which to stop."""
    saves: bool = True
    """Whether to write checkpoints. It is False in a replay."""
    replayed: StorePath | None = None
    """In a replay, the folder of the run that is replayed."""
    as_stored: bool = False
    """Whether the recipe is one that a run stored, to which today's defaults must add nothing."""
    holds_out: bool = True
    """False in a replay of migrated steps, which may have trained on validation rows."""
    sources: Sequence[Mapping[str, Any]] = ()
    """In a replay, the sources of the training data as they were."""
    plugins: ByValue = field(default_factory=lambda: ByValue(()))
    """Plugins that are objects in memory, besides those that the recipe names."""
    code: dict[str, str] = field(default_factory=dict)
    """Digests of the user's code, taken once in the launcher, by the names that messages use."""
    started_from: dict[str, str] = field(default_factory=dict)
    """Digests of the local models that the recipe names, by recipe key."""
    data: dict[str, str] = field(default_factory=dict)
    """Digests of the data of each phase that is still to come, by the names that messages use."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Identifies the launch. It stays the same across restarts, so that `fresh` takes effect only once."""

    team: Team | None = None
    """The current nodes of an elastic job, or None if the job is not elastic."""

    @property
    def folder(self) -> StorePath:
        return store_path(filled_in(self.recipe.run_dir))
