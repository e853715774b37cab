"""Finds the checkpoint that a launch starts from, and the settings that it inherits. Needs no torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from trainer_core.errors import UserError
from trainer_core.launch.job import Job
from trainer_core.model.location import pinned, with_trained_config
from trainer_core.plugins.progress import Progress
from trainer_core.recipe.changes import covers
from trainer_core.recipe.schema import Recipe
from trainer_core.run.checkpoints.choosing import with_kept_best
from trainer_core.run.checkpoints.finding import cached, newest_whole, was_pruned, whole_or_refused
from trainer_core.run.checkpoints.manifest import ARRAYS, ASSETS, Manifest, step_name
from trainer_core.run.history import History, Period
from trainer_core.run.migrations import with_migrated_values
from trainer_core.run.run_folder import RunFolder, history_up_to, history_with
from trainer_core.run.run_state import standing_checkpoints
from trainer_core.stores import StorePath

if TYPE_CHECKING:
    from trainer_core.parallel.world import World


@dataclass(frozen=True)
class Start:
    manifest: Manifest | None = None
    history: History = field(default_factory=History)
    """The run's history, including periods after the checkpoint. A branch has the history of its origin."""
    branching: bool = False
    """Whether the checkpoint is another run's."""
    sources: Sequence[Mapping[str, Any]] = ()
    """The sources of the training data that the launch keeps to, even if more has been appended to them."""

    @property
    def own(self) -> Manifest | None:
        return None if self.branching else self.manifest

    @property
    def step(self) -> int:
        return self.manifest.progress.step if self.manifest else 0

    @property
    def past(self) -> tuple[Period, ...]:
        """The periods that had begun when the checkpoint was saved."""
        return self.history.begun(self.step, self.manifest.history) if self.manifest else ()

    @property
    def launched(self) -> dict[str, Any] | None:
        """The recipe that the run was last launched with. None for a new run or branch."""
        return self.history.periods[-1].recipe if self.history.periods and not self.branching else None

    @cached_property
    def progress(self) -> Progress:
        if self.manifest is None:
            return Progress()
        if not self.branching:
            return with_kept_best(self.manifest)
        return replace(self.manifest.progress, updates=0, valid_updates=0, seconds=0.0, idle_steps=0)

    def inherited(self, recipe: Recipe) -> Recipe:
        """Returns the recipe with the run's earlier values for the keys that it leaves out or sets to `auto`."""
        train, optimizer, own = recipe.train, recipe.optimizer, self.launched
        if own and train.precision == "auto":
            train = train.model_copy(update={"precision": own["train"]["precision"]})
        if train.exact and train.micro_batch == "auto" and own:
            train = train.model_copy(update={"micro_batch": own["train"]["micro_batch"]})
        if train.exact and train.compile == "auto":
            train = train.model_copy(update={"compile": False})
        earlier = own or (self.manifest.recipe if self.manifest else None)
        if earlier and "split_fused" not in optimizer.model_fields_set:
            optimizer = optimizer.model_copy(update={"split_fused": earlier["optimizer"].get("split_fused", True)})
        model = recipe.model
        if earlier and earlier["model"].get("quantize") and "quantize_experts" not in model.model_fields_set:
            # Also in a branch with another task, whose adapter has learned to go with that base.
            model = model.model_copy(update={"quantize_experts": earlier["model"]["quantize_experts"]})
        recipe = recipe.model_copy(update={"train": train, "optimizer": optimizer, "model": model})
        return with_migrated_values(recipe, self.history.periods[-1]) if self.history.periods else recipe

    def pinned(self, recipe: Recipe) -> Recipe:
        """Returns the recipe with a commit for each hub name, and with the checkpoint's config and prompt format.

        This may contact the Hugging Face Hub.
        """
        from trainer_core.model.prompt_format import with_format_of  # which is slow to import

        known = self.manifest.environment.get("commits", {}) if self.manifest else None
        model = pinned(recipe.model, known)
        if self.manifest is not None:
            model = with_trained_config(model, self.manifest.recipe["model"], self.manifest.assets / "config.json")
            model = with_format_of(model, self.manifest.assets, self.manifest.recipe)
        return recipe.model_copy(update={"model": model})


def expected_start(job: Job) -> Start:
    """Finds where the job would start, for the checks before launch. It does not change the run."""
    run = RunFolder(job.folder)
    state = None if job.fresh else run.state()
    if state and (step := run.step_to_go_back_to(job)) is not None:
        if step not in (kept := run.standing()):
            steps = ", ".join(map(str, list(kept)[-20:])) or "none"
            raise UserError(f"{job.start_from} is not kept; the run has these steps to go back to: {steps}")
        manifest = whole_or_refused(kept[step])
        return _with_sources(Start(manifest, history_up_to(manifest, state)), job)
    return _with_sources(_find(run, state, job, None, lambda folder: folder)[0], job)


def verified_start(
    job: Job, run: RunFolder, state: dict[str, Any], world: World, notice: Callable[[str], None], loading: ExitStack
) -> Start:
    """Finds where the job starts, once the folder is open. The ranks verify every file.

    What they download stays in the cache until `loading` is closed. Damaged checkpoints go to `checkpoints/damaged/`.
    """
    job = replace(job, start_from=None)
    start, faults = _find(run, state, job, world, lambda folder: loading.enter_context(cached(folder, world)))
    for damaged, fault in faults.items() if world.rank == 0 else ():
        damaged.move_to(aside := (run.checkpoints / "damaged" / damaged.name).unused())
        notice(f"{damaged} is damaged: {fault}. It is now {aside}, and the run continues from step {start.step}")
    return _with_sources(start, job)


def _with_sources(start: Start, job: Job) -> Start:
    if job.sources or start.launched is None:
        return replace(start, sources=job.sources)
    # Steps that have to be repeated read what they read before.
    if covers(job.allow_change, "data.train") and not start.history.changes_after(start.step):
        return start
    return replace(start, sources=start.history.launched_at(start.step).sources or ())


def _newest_own(
    run: RunFolder, state: dict[str, Any], world: World | None, parent: StorePath
) -> tuple[Manifest | None, dict[StorePath, str]]:
    if world:
        steps = world.gather([] if world.rank else list(standing_checkpoints(run.path, state)))[0]
        return newest_whole({step: parent / step_name(step) for step in steps}, world)
    while True:  # the run may be live, and prune what has just been listed
        own, faults = newest_whole(standing_checkpoints(run.path, state))
        if own:
            own.local_copy(ASSETS)
            own.local_copy(ARRAYS)
        if not any(map(was_pruned, [*faults, *([own.folder] if own else [])])):
            return own, faults


def _find(
    run: RunFolder, state: dict[str, Any] | None, job: Job, world: World | None, keep: Callable[[StorePath], StorePath]
) -> tuple[Start, dict[StorePath, str]]:
    own, faults = _newest_own(run, state, world, keep(run.checkpoints)) if state else (None, {})
    if state and own is not None:
        return Start(own, history_with(own, state)), faults
    if faults or (state and state["saved"]):
        listed = "".join(f"\n  {folder.name}: {fault}" for folder, fault in faults.items())
        raise UserError(
            f"the run in {run.path} has no intact checkpoint; restore one, or start again with --fresh{listed}"
        )
    history = History.from_json(state) if state else History()
    is_repeated = run.own_step(job.start_from) is not None and state is not None
    if (job.start_from is None or is_repeated) and not (state and state["origin"]):
        # Only a roll-back leaves a run with a history and no checkpoint.
        return Start(None, history if history.roll_backs else History()), {}
    origin = whole_or_refused(keep(run.origin_of(job, state)), world, quick=world is None)
    return Start(origin, replace(history, periods=origin.history.periods), branching=True), {}
