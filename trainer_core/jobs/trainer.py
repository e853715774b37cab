"""`EnvTrainer`: checks a job as early as it can, then launches it."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from indexed_data.cache import default_cache_dir
from indexed_data.cache_limit import COMPILED, note_use
from indexed_data.streams import say, tell
from trainer_core.errors import RunError, UserError, choose_from, refuse
from trainer_core.jobs.objects.parts import Parts
from trainer_core.launch.forking import warm_up
from trainer_core.launch.job import Job
from trainer_core.launch.pickling import ByValue
from trainer_core.launch.topology import Topology, find_topology, is_restart
from trainer_core.plugins.observer import Result
from trainer_core.plugins.registry import Registry
from trainer_core.recipe.changes import covers
from trainer_core.recipe.explain import dotted_keys
from trainer_core.recipe.phases import heaviest
from trainer_core.recipe.schema import Recipe, located
from trainer_core.recipe.values import seconds_in
from trainer_core.run.checkpoints.retention import kept_from_pruning
from trainer_core.run.run_folder import RunFolder
from trainer_core.run.start import Start, expected_start
from trainer_core.startup import repeating, user_code
from trainer_core.startup.defaults import reopened_keys, with_defaults, with_stored
from trainer_core.stores import client, store_path
from trainer_core.stores.lease import check_conditional_writes

if TYPE_CHECKING:
    import torch
    from torch import nn

    from trainer_core.jobs.objects.task import LivePlugin
    from trainer_core.plugins.backend import Layout


class EnvTrainer:
    """Runs a recipe from a script or a notebook. `recipe` is a `Recipe`, a mapping of its keys or a YAML file's path.

    The arguments from `model` to `metrics` replace parts of the recipe with your own objects, and all of them need
    `train_data`. See [Train from Python](../guides/python.md#bring-your-own-objects). `plugins` takes objects with
    `@hookimpl` methods. `nproc`, `nnodes`, `node_rank`, `rendezvous` and `max_restarts` mean the same as the flags of
    [`trainer launch`](cli.md#trainer-launch).
    """

    def __init__(
        self,
        recipe: Recipe | Mapping[str, Any] | str | os.PathLike[str],
        *,
        model: nn.Module | None = None,
        train_data: Any = None,
        valid_data: Any = None,
        collate: Callable[[list[Any]], Any] | None = None,
        loss: Callable[[Any, Any], Any] | None = None,
        weight: Callable[[Any], Any] | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        metrics: Mapping[str, Callable[..., Any]] | None = None,
        plugins: Sequence[object] = (),
        nproc: int | None = None,
        nnodes: int | str = 1,
        node_rank: int = 0,
        rendezvous: str | None = None,
        max_restarts: int = 0,
    ) -> None:
        self._topology = find_topology(nproc, nnodes, node_rank, rendezvous, max_restarts)
        self._plugins = tuple(plugins)
        self._live: LivePlugin | None = None
        own: dict[str, Any] = {"model": model, "train_data": train_data, "valid_data": valid_data, "collate": collate}
        own |= {"loss": loss, "weight": weight, "optimizer": optimizer, "metrics": metrics}
        if given := {name: part for name, part in own.items() if part is not None}:
            from trainer_core.jobs.objects.joining import join

            recipe, self._live = join(recipe, Parts(**given))
            self._plugins += (self._live,)
        self.recipe = recipe if isinstance(recipe, Recipe) else Recipe.load(recipe)

    def fit(
        self,
        *,
        stop_at: int | None = None,
        stop_after: str | None = None,
        fresh: bool = False,
        start_from: str | os.PathLike[str] | None = None,
        allow_change: Sequence[str] = (),
    ) -> Result:
        """Trains, or resumes the run in the recipe's `run_dir`, and returns a `Result` when it finishes or stops.

        `stop_at` (a step) and `stop_after` (a duration such as `"3h50m"`) save and stop early. `fresh` renames the
        existing run folder and starts again. `start_from` is a checkpoint to branch from or roll back to.
        `allow_change` lists the recipe keys that may differ from the saved run's. If you passed a `model`, it holds the
        trained weights afterwards. Raises `UserError` for a mistake that you can fix, and `RunError` if the run fails.
        """
        if stop_at is not None and stop_at < 1:
            raise UserError("--stop-at must be a step, 1 or more")
        job = Job(
            recipe=self.recipe,
            fresh=fresh and not is_restart(),
            start_from=None if start_from is None else store_path(start_from),
            allow_change=known_keys(allow_change),
            stop_at=stop_at,
            stop_time=time_to_stop(stop_after),
            plugins=ByValue(self._plugins),
        )
        with job.plugins, located(self.recipe):
            result: Result = run_job(job, self._topology)
        if self._live is not None:
            self._live.hand_back(result)
        return result


def run_job(job: Job, topology: Topology, on_rank: Callable[..., Any] | None = None, check_only: bool = False) -> Any:
    """Checks the job and launches it. Each rank runs `on_rank`, or by default `run_rank`. With `check_only`, nothing is
    launched, and the result is None unless the run has already finished."""
    registry = Registry(job.recipe.plugins, job.plugins.value)
    registry.check(job.recipe)
    if job.fresh and topology.most_nodes:
        raise UserError("--fresh would make each arriving node start the run again; give run_dir a new place")
    folder = RunFolder(job.folder)
    # Other processes skip this: the first rank may be opening the folder now, and it makes these checks itself.
    if topology.is_first:
        folder.check(job)
        if not topology.most_nodes:
            folder.check_not_live()
    # Set these before torch is imported and picks its own cache folder, and before any thread reads the environment.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(default_cache_dir() / COMPILED))
    note_use(default_cache_dir().absolute(), default_cache_dir().absolute() / COMPILED)
    if job.recipe.train.exact:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # without which cuBLAS is not deterministic
    job = repeating.with_return(job, registry, folder)
    start = expected_start(job)
    with ExitStack() as reading:
        if start.manifest and topology.most_nodes:  # the job may be running already
            with suppress(BlockingIOError):
                reading.enter_context(kept_from_pruning(start.manifest.folder))
        job = replace(job, allow_change=(*job.allow_change, *reopened_keys(job.recipe, registry, start)))
        job = replace(job, recipe=with_stored(job.recipe, registry, start, job.allow_change))
        job = replace(job, code=user_code.code_of(job.recipe, registry))
        refuse(repeating.recipe_problems(job.recipe, job.allow_change, registry, start))
        if repeating.is_finished(job, registry, folder, start):
            repeating.check_still_its_result(job, registry, start)
            result = _result_in(folder, start)
            if not check_only:
                _say_finished(result, folder, topology, repeating.unapplied_keys(job, registry, start))
            return result
        if topology.is_first and not folder.path.is_local:
            check_conditional_writes(folder.path)
        if topology.has_workers and (job.recipe.device == "cpu" or not shutil.which("nvidia-smi")):
            warm_up(registry.backend(job.recipe).preload)
        job, layout = _checked(replace(job, recipe=start.pinned(job.recipe)), topology, registry, start)
    return None if check_only else _launch(job, topology, registry, layout, on_rank)


def _say_finished(result: Result, folder: RunFolder, topology: Topology, unapplied: Sequence[str]) -> None:
    again = "--fresh" if folder.path.is_local and not topology.most_nodes else "another run_dir"
    say(
        f"The run in {folder.path} has finished, at step {result.step}; its model, of step "
        f"{result.model_step}, is in {result.model}.\nTo train further: make the run longer, branch with "
        f"--from {folder.path} run_dir=NEW, or start again with {again}."
    )
    if unapplied:
        say(f"The change of {', '.join(unapplied)} was not applied, because the run has no step left.")


def _checked(job: Job, topology: Topology, registry: Registry, start: Start) -> tuple[Job, Layout]:
    from trainer_core.launch.memory import explaining_out_of_memory
    from trainer_core.startup.devices import choose_layout
    from trainer_core.startup.preflight import preflight

    layout = choose_layout(job.recipe, topology)
    if not job.as_stored:
        job = replace(job, recipe=with_defaults(job.recipe, registry, start, job.allow_change))
    job = _settled(job, precision=layout.precision)
    if job.recipe.train.micro_batch == "auto":
        from trainer_core.estimate.planner import Planner

        planner = Planner(heaviest(job.recipe), registry, layout)
        job = _settled(job, micro_batch=planner.as_written().micro_batch)
        if planner.guessed_because:
            tell(f"note: train.micro_batch is {job.recipe.train.micro_batch}; {planner.guess_notice}")
    with explaining_out_of_memory():
        return preflight(job, registry, layout, start), layout


def _launch(job: Job, topology: Topology, registry: Registry, layout: Layout, on_rank: Any) -> Any:
    from trainer_core.launch.launcher import launch
    from trainer_core.launch.node import run_node
    from trainer_core.launch.worker import Assignment
    from trainer_core.startup.environment import identity_of
    from trainer_core.train.rank import run_rank

    if layout.device == "cpu" and not topology.has_workers:
        for module in registry.backend(job.recipe).preload:  # an import may change the environment
            import_module(module)
    # In an elastic job, --stop-after is this node's own time.
    leave_time, job = (job.stop_time, replace(job, stop_time=None)) if topology.most_nodes else (None, job)
    work = partial(on_rank or run_rank, job, layout)
    assignment = Assignment(work, layout.device, seconds_in(job.recipe.train.hang_timeout))
    if topology.nnodes == 1 and not topology.most_nodes:
        return launch(assignment, topology, layout.ranks_per_node)
    folder = RunFolder(job.folder)

    def idle_result(signal: int) -> Result:
        return replace(_result_in(folder, expected_start(replace(job, fresh=False))), signal=signal or None)

    def saved_at() -> object:
        with suppress(RunError, UserError), client.giving_up_after(0):
            return (folder.state() or {}).get("saved_at")
        return None

    identity = identity_of(job) | {"--nnodes": "" if topology.most_nodes else str(topology.nnodes)}
    elastic = folder.path if topology.most_nodes else None
    return run_node(assignment, topology, layout.ranks_per_node, identity, idle_result, elastic, saved_at, leave_time)


def _result_in(folder: RunFolder, start: Start) -> Result:
    """Reads the result from the run folder, for a run that this process has not trained."""
    state = folder.state() or {}
    finished = bool(state.get("finished"))
    return Result(
        folder=folder.path.path,
        step=start.step,
        finished=finished,
        best_step=start.progress.best_step,
        model_step=state["model_step"] if finished else None,
        merged=finished and bool(state.get("merged")),
    )


def _settled(job: Job, **were_auto: object) -> Job:
    train = job.recipe.train.model_copy(update=were_auto)
    return replace(job, recipe=job.recipe.model_copy(update={"train": train}))


def known_keys(keys: Sequence[str]) -> tuple[str, ...]:
    named = tuple(key.strip() for one in ((keys,) if isinstance(keys, str) else keys) for key in one.split(","))
    known = [*dotted_keys(Recipe), user_code.ALLOW_KEY]
    leaves = [key for key in known if not any(other.startswith(f"{key}.") for other in known)]
    for key in named:
        if key not in known and not covers(leaves, key):
            raise UserError(f"--allow-change {key} names no recipe key; {choose_from(key, known)}")
    return named


def time_to_stop(duration: str | None) -> float | None:
    try:
        return None if duration is None else time.time() + seconds_in(duration)
    except ValueError as error:
        raise UserError(f"--stop-after {error}") from None
