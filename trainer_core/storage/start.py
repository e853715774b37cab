"""Where a launch starts from, and what it takes over from there. Needs no torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer_core.errors import UserError
from trainer_core.files import unused_name
from trainer_core.models.location import pinned, with_trained_config
from trainer_core.processes.job import Job
from trainer_core.recipe.schema import Recipe
from trainer_core.storage.checkpoints.finding import named_checkpoint, newest_whole, whole_or_refused
from trainer_core.storage.checkpoints.manifest import ASSETS, Manifest
from trainer_core.storage.places import folder_of
from trainer_core.storage.run_folder import RunFolder
from trainer_core.stores.mirror import local_view
from trainer_core.timeline.progress import Progress

if TYPE_CHECKING:
    from trainer_core.processes.world import World

_NEWEST_ROW_VERSION = 4
_NEWEST_BUILD_VERSION = 3


@dataclass(frozen=True)
class Start:
    manifest: Manifest | None = None
    branching: bool = False
    """Whether the checkpoint is another run's."""

    @property
    def own(self) -> Manifest | None:
        return None if self.branching else self.manifest

    @property
    def progress(self) -> Progress:
        progress = self.manifest.progress if self.manifest else Progress()
        if not self.branching:
            return progress
        return replace(progress, best_step=None, best_loss=None, since_best=0, seconds=0.0, idle_steps=0)

    def inherited(self, recipe: Recipe) -> Recipe:
        """With what it leaves open as the run had it."""
        data, train, own = recipe.data, recipe.train, self.own
        if data.row_version is None:
            data = data.model_copy(
                update={"row_version": own.recipe["data"]["row_version"] if own else _NEWEST_ROW_VERSION}
            )
        if own and train.precision == "auto":
            train = train.model_copy(update={"precision": own.layout["precision"]})
        if train.exact and train.micro_batch == "auto" and own:
            train = train.model_copy(update={"micro_batch": own.recipe["train"]["micro_batch"]})
        if train.exact and train.compile == "auto":
            train = train.model_copy(update={"compile": False})
        first = self.manifest.recipe["model"]["build_version"] if self.manifest else _NEWEST_BUILD_VERSION
        model = recipe.model.model_copy(update={"build_version": recipe.model.build_version or first})
        return recipe.model_copy(update={"model": model, "data": data, "train": train})

    def pinned(self, recipe: Recipe) -> Recipe:
        """With a commit for each hub name, and the config that the run has trained with. This may ask the hub."""
        known = self.manifest.environment.get("commits", {}) if self.manifest else None
        model = pinned(recipe.model, known)
        if self.manifest is not None:
            config = self.manifest.folder / ASSETS / "config.json"
            model = with_trained_config(model, self.manifest.recipe["model"], config)
        return recipe.model_copy(update={"model": model})


def expected_start(job: Job) -> Start:
    """For the checks before launch. It changes nothing."""
    if job.working_folder is None:
        job, run = folder_of(job)
        run.refresh()
    run = RunFolder(job.folder)
    if (back := run.back_to(job)) is not None:
        return Start(whole_or_refused(back))
    return _find(run, None if job.fresh else run.state(), job.start_from, None)[0]


def verified_start(run: RunFolder, state: Mapping[str, Any], world: World, notice: Callable[[str], None]) -> Start:
    """By the same rule, in the opened folder. The ranks verify every file, and set damaged checkpoints aside."""
    start, faults = _find(run, state, None, world)
    for damaged, fault in faults.items() if world.rank == 0 else ():
        (run.checkpoints / "damaged").mkdir(exist_ok=True)
        aside = damaged.rename(unused_name(run.checkpoints / "damaged" / damaged.name))
        notice(
            f"{damaged} is damaged: {fault}. It is now {aside}, and the run continues from step {start.progress.step}"
        )
    return start


def _find(
    run: RunFolder, state: Mapping[str, Any] | None, asked: Path | None, world: World | None
) -> tuple[Start, dict[Path, str]]:
    own, faults = newest_whole(run.checkpoints, world) if state else (None, {})
    if own is not None:
        return Start(own), faults
    if faults or (state and state["saved"]):
        listed = "".join(f"\n  {folder.name}: {fault}" for folder, fault in faults.items())
        raise UserError(
            f"the run in {run.path} has no whole checkpoint; restore one, or start again with --fresh{listed}"
        )
    if (origin := asked or (state["origin"] if state else None)) is None:
        return Start(), {}
    return Start(whole_or_refused(named_checkpoint(local_view(origin)), world, quick=world is None), branching=True), {}
