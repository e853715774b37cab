"""Saves checkpoints. Training waits only for a copy to host memory; a thread writes it."""

import math
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch

from indexed_data.syncing import sync
from trainer_core.errors import RunError, UserError
from trainer_core.export.safetensors import export_model
from trainer_core.launch import watchdog
from trainer_core.model.weights.shards import Shard
from trainer_core.model.weights.slices import Slice
from trainer_core.model.weights.tensor_files import write_tensors
from trainer_core.parallel.buffers import refuse_differing
from trainer_core.parallel.world import World, exchange, first_given, for_another_thread, from_first
from trainer_core.plugins.callback import Trainer
from trainer_core.plugins.progress import Progress
from trainer_core.plugins.task import Task
from trainer_core.prefetch import in_background
from trainer_core.run.checkpoints.copies import checksums_of, refuse_differing_copies
from trainer_core.run.checkpoints.division import Division, divide
from trainer_core.run.checkpoints.finding import cached
from trainer_core.run.checkpoints.manifest import ARRAYS, ASSETS, Manifest, describe_file, step_name
from trainer_core.run.checkpoints.pieces import file_of
from trainer_core.run.checkpoints.plugin_state import PluginState, collect_state
from trainer_core.run.checkpoints.retention import is_multiple, prune
from trainer_core.run.launches import best_interval
from trainer_core.run.plan import Plan
from trainer_core.run.run_writer import RunWriter
from trainer_core.startup.setup import Setup
from trainer_core.train.reporter import Reporter


class Saver:
    def __init__(
        self,
        trainer: Trainer,
        setup: Setup,
        folder: RunWriter,
        described: Callable[[int], Mapping[str, Any]],
        arrays: Mapping[str, np.ndarray],
        reporter: Reporter,
    ) -> None:
        """`described` gives the fields of a manifest that are not about its tensors and files."""
        self._trainer, self._engine, self._world = trainer, trainer.engine, trainer.world
        self._blueprint, self.folder, self._described, self._arrays = setup.blueprint, folder, described, arrays
        self._reporter, self._callbacks, self._recipe = reporter, setup.callbacks, trainer.task.recipe
        self._replicas_differ = setup.backend.replicas_differ()
        self.last_step, self.last_good = trainer.progress.step, trainer.progress
        self._last_good_state: PluginState | None = None
        self._rules = self._recipe.checkpoint
        self._writers = for_another_thread(self._world)
        self._saved_at = time.monotonic()
        self._cost = 0.0
        """The seconds for which the last save blocked training."""
        self._mark = ""
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self._unproven: Progress | None = None
        """The newest checkpoint's progress, until a later update shows that older checkpoints can be pruned."""
        self._pruning: Future[list[str]] | None = None
        self._has_checked_state = False
        self._division: Division | None = None

    def is_due(self, progress: Progress, plan: Plan) -> bool:
        rules = self._rules
        is_best = rules.keeps_best and progress.best_step == progress.step
        if is_best or any(is_multiple(progress.step, period) for period in (rules.keep_every, rules.snapshot_every)):
            return True
        # A save that is due on a non-finite step waits for the next good step.
        return not progress.bad_steps and plan.periods(progress.step, rules.period) > plan.periods(
            self.last_step, rules.period
        )

    def is_overdue(self) -> bool:
        minutes, waited = self._rules.every_minutes, time.monotonic() - self._saved_at
        if self._rules.every == "auto" and self._world.rank == 0 and self._thread is None:
            return waited >= min(best_interval(self.folder.launches, self._cost), 60 * (minutes or math.inf))
        return minutes is not None and waited >= minutes * 60

    def note_good(self, progress: Progress) -> None:
        self.last_good, self._last_good_state = progress, None

    def note_bad(self) -> None:
        """Copies the callbacks' state after a non-finite step. Such a step keeps the weights, but that state may
        change."""
        if self._last_good_state is None:
            self._last_good_state = collect_state(self._callbacks, self._world).on_host()

    def save_last_good(self) -> None:
        """Saves the last good step. No update has been applied since, so the weights are still that step's."""
        if self.last_good.step > self.last_step:
            self.save(self.last_good)

    def save(self, progress: Progress) -> None:
        began = time.monotonic()
        self.wait()
        self._has_checked_state = True
        self.poll(progress)
        self._end_pruning()
        blueprint = self._blueprint
        # Named anew each time, since a killed job's ranks may write on for a moment.
        token = from_first(self._world, lambda: uuid.uuid4().hex[:8])
        self._mark = "" if self.folder.path.is_local else f"-{token}"
        state = self._last_good_state if progress is self.last_good else None
        state = state or collect_state(self._callbacks, self._world)
        slices, division = self._divided(state)
        compare = partial(refuse_differing_copies, checksums_of(slices, division), division, set(state.shapes))
        copies = {key: host_copy(slices[index].tensor) for key, index in division.own.items()}
        manifest = Manifest(
            folder=self.folder.unfinished_checkpoint(progress.step, token),
            progress=progress,
            trained=blueprint.trained,
            tensors={},
            plugin_state=state.values,
            files={},
            base=blueprint.base,
            **self._described(progress.step),
        )
        self.last_step, self._saved_at, self._unproven = progress.step, time.monotonic(), progress
        write = partial(self._write, manifest, division, compare, copies, self._trainer.task)
        self._thread = threading.Thread(target=write, name="checkpoint", daemon=True)
        self._thread.start()
        self._cost = time.monotonic() - began
        watchdog.beat()

    def _divided(self, state: PluginState) -> tuple[list[Slice], Division]:
        """Returns the slices that this rank holds, and which of them it writes."""
        blueprint = self._blueprint
        buffers = blueprint.buffers()
        refuse_differing(buffers, self._world)  # a checkpoint holds those of one rank
        slices = [*self._engine.state(), *(Shard.whole(name, one).slice_of(one) for name, one in buffers.items())]
        left_out = {*blueprint.shapes, *buffers} - blueprint.saved_shapes.keys()
        slices = [*(part for part in slices if part.name not in left_out), *state.slices]
        shapes = blueprint.saved_shapes | state.shapes
        self._division = divide(slices, shapes, self._world, self._replicas_differ, self._division)
        return slices, self._division

    def poll(self, progress: Progress) -> None:
        self.folder.check_held()
        if not self._has_checked_state:  # after a launch's first step, so that no more work is lost
            self._has_checked_state = True
            slices, division = self._divided(state := collect_state(self._callbacks, self._world))
            refuse_differing_copies(checksums_of(slices, division), division, state.shapes, self._world)
        if self._thread is not None and not self._thread.is_alive():
            self.wait()
        if self._thread is None and self._unproven and progress.updates > self._unproven.updates:
            self._start_pruning()

    def finish(self, is_sound: bool) -> None:
        """Waits for any save, then prunes. After a failure, pass `is_sound=False` to start no further pruning."""
        self.wait()
        if is_sound and self._unproven:
            self._start_pruning()
        self._end_pruning()

    def _start_pruning(self) -> None:
        saved, self._unproven = self._unproven, None
        if saved and self._world.rank == 0:
            self._pruning = in_background(partial(self._prune, saved))

    def _prune(self, saved: Progress) -> list[str]:
        self.folder.confirm_lease()
        return list(prune(self.folder.checkpoints, self._rules, saved, self._recipe.train.spikes))

    def _end_pruning(self) -> None:
        pruning, self._pruning = self._pruning, None
        for failure in pruning.result()[:1] if pruning else ():
            self._reporter.notice(failure)

    def wait(self) -> None:
        if self._thread is None:
            return
        self._thread.join()
        self._thread = None
        watchdog.beat()
        if self._error is not None:
            raise self._error
        self._reporter.saved(self.last_step, self.folder.checkpoint(self.last_step).path)

    def close(self, failure: type[BaseException] | None, *_: object) -> None:
        """After an error in training, let a save that is under way finish, unless the user is quitting."""
        if self._thread is not None and self._world.size == 1 and failure is not KeyboardInterrupt:
            self._thread.join()

    def _write(
        self,
        manifest: Manifest,
        division: Division,
        compare: Callable[[World], None],
        copies: dict[str, torch.Tensor],
        task: Task,
    ) -> None:
        try:
            compare(self._writers)
            self._together(manifest, self.folder.finish_moving)
            own = self._together(manifest, lambda: self._write_own(manifest, copies, task))
            for files in exchange(self._writers, {0: own}).values():
                manifest.files.update(files)
            for name, kinds in division.in_files(self._mark).items():
                (manifest.tensors if name in self._blueprint.saved_shapes else manifest.plugin_tensors)[name] = kinds
            self._together(manifest, lambda: self._commit(manifest) if self._world.rank == 0 else None)
        except BaseException as error:
            self._error = error

    def _together(self, manifest: Manifest, work: Callable[[], Any]) -> Any:
        """Returns this rank's result once all have theirs, or raises the same error on all."""
        result, fault = None, None
        try:
            result = work()
        except OSError as error:
            fault = f"{error}. Make room or repair the disk, then launch again"
        except Exception as error:
            fault = str(error) if isinstance(error, RunError | UserError) else repr(error)
        if fault := first_given(self._writers, fault):
            if manifest.folder.is_local:  # in a bucket, the next launch removes it
                shutil.rmtree(manifest.folder.path, ignore_errors=True)
            target = self.folder.checkpoint(manifest.progress.step)
            raise RunError(f"cannot save {target}: {fault}; the earlier checkpoints are intact")
        return result

    def _write_own(self, manifest: Manifest, copies: dict[str, torch.Tensor], task: Task) -> dict[str, Any]:
        for key, tensor in copies.items():
            name, kind, _ = key.rsplit(":", 2)
            # Extremes keep a NaN, and need no second tensor. Buffers may hold infinite masks.
            if name in self._blueprint.shapes and not torch.stack(tensor.aminmax()).isfinite().all():
                raise RunError(f"the {kind} of {name} is not finite. Lower optimizer.lr")
        with self.folder.writing(manifest.folder, replaces=False) as scratch:
            return self._write_files(scratch, copies, task)

    def _write_files(self, scratch: Path, copies: dict[str, torch.Tensor], task: Task) -> dict[str, Any]:
        paths = [scratch / file_of(self._world.rank, self._mark)]
        write_tensors(copies, paths[0])
        copies.clear()
        if self._world.rank == 0:
            (scratch / ASSETS).mkdir()
            task.save_assets(self._blueprint.model, scratch / ASSETS)
            if (adapter := self._blueprint.adapter) is not None:
                adapter.save_config(scratch / ASSETS)
            paths += [scratch / ASSETS, *(scratch / ASSETS).rglob("*")]
            if arrays := dict(self._arrays):
                (scratch / ARRAYS).write_bytes(safetensors.numpy.save(arrays))
                paths.append(scratch / ARRAYS)
        for path in paths:
            sync(path)
        return {path.relative_to(scratch).as_posix(): describe_file(path) for path in paths if path.is_file()}

    def _commit(self, manifest: Manifest) -> None:
        step = manifest.progress.step
        # Before the checkpoint appears: a run that continues from it would never come back to this step.
        if is_multiple(step, self._rules.snapshot_every):
            snapshot = self.folder.path / "snapshots" / step_name(step)
            with cached(manifest.folder) as source, self.folder.writing(snapshot) as scratch:
                export_model(replace(manifest, folder=source), scratch)
        self.folder.commit(manifest)


def host_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True).contiguous()
