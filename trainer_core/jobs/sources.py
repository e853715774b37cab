"""Finds the weights that `trainer export` and `trainer eval` are asked for: a run's, a checkpoint's or a folder's."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer_core.errors import UserError
from trainer_core.model.location import ADAPTER_FILES
from trainer_core.recipe.values import expand_path
from trainer_core.run import run_state
from trainer_core.run.checkpoints.finding import cached, find_fault, is_checkpoint, was_pruned
from trainer_core.run.checkpoints.manifest import Manifest
from trainer_core.run.checkpoints.retention import kept_from_pruning
from trainer_core.run.history import History, Period
from trainer_core.run.run_folder import MODELS, RunFolder
from trainer_core.stores import Location, StorePath, store_path

_MODEL_FILES = ("config.json", "params.json", ADAPTER_FILES[0])


@dataclass(frozen=True)
class ModelFolder:
    """A transformers model or a peft adapter. The other fields are set if it lies in the run that wrote it."""

    path: Path
    run: RunFolder | None = None
    step: int | None = None
    period: Period | None = None

    @property
    def is_adapter(self) -> bool:
        return (self.path / ADAPTER_FILES[0]).is_file()

    def refuse_choices(self, **flags: Any) -> None:
        """Refuses the flags that would pick other weights than the folder's."""
        for flag, value in flags.items():
            if value:
                message = f"--{flag} chooses among a run's checkpoints, and {self.path} holds one model"
                raise UserError(
                    f"{message}; name {self.run.path if self.run else 'the run folder'}, or remove the flag"
                )


def find_source(location: Location) -> StorePath | ModelFolder:
    """Returns a model folder, which is copied to this machine if need be, or else the path of a run or checkpoint."""
    source = store_path(location)
    if source.is_file():
        raise UserError(f"{source} is a file; name a run folder, a checkpoint, or a folder with a model or an adapter")
    if is_checkpoint(source) or (source / run_state.FILE).is_file():
        return source
    real = source.resolve()
    is_in_run = real.name in MODELS and source.exists() and (real.parent / run_state.FILE).is_file()
    if not is_in_run and not any((source / name).is_file() for name in _MODEL_FILES):
        return source
    path = source.path if source.is_local else Path(expand_path(str(source)))
    run = RunFolder(source.parent if source.parent.resolve() == real.parent else real.parent)
    state = (run.state() or {}) if is_in_run else {}
    step = state.get("model_step")
    if step is None or (real.name == "merged" and not state.get("merged")):  # the user exported this one
        return ModelFolder(path)
    return ModelFolder(path, run, step, History.from_json(state).at(step))


@contextmanager
def its_checkpoint(folder: ModelFolder, notice: Callable[[str], None]) -> Iterator[Manifest | None]:
    """Holds the checkpoint that a run's folder was written from, if it is still there and the two still agree."""
    if folder.run is None or folder.step is None:
        yield None
        return
    from trainer_core.export.safetensors import difference_from

    with ExitStack() as held:
        checkpoint = held.enter_context(cached(folder.run.checkpoint(folder.step)))
        try:
            held.enter_context(kept_from_pruning(checkpoint))
            is_there = not was_pruned(checkpoint)
        except BlockingIOError:
            is_there = False
        if not is_there:
            reason = f"the checkpoint of step {folder.step} is gone"
        elif fault := find_fault(checkpoint):
            reason = f"the checkpoint of step {folder.step} is damaged ({fault})"
        elif difference := difference_from(Manifest.read(checkpoint), folder.path):
            reason = f"it does not match the checkpoint of step {folder.step} ({difference})"
        else:
            notice(f"{folder.path} was written from {checkpoint}, which is read in its place, at full precision")
            yield Manifest.read(checkpoint)
            return
    notice(f"reading the files in {folder.path}, because {reason}")
    yield None
