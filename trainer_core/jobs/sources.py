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
from trainer_core.run.checkpoints.finding import find_fault, is_checkpoint
from trainer_core.run.checkpoints.manifest import Manifest
from trainer_core.run.checkpoints.retention import kept_from_pruning
from trainer_core.run.history import History, Period
from trainer_core.run.run_folder import MODELS, RunFolder
from trainer_core.stores.addresses import is_address
from trainer_core.stores.mirror import local_view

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


def find_source(place: Path | str) -> Path | ModelFolder:
    """Returns a model folder, or else the local path of a run or checkpoint."""
    path = local_view(place)
    if path.is_file():
        raise UserError(f"{path} is a file; name a run folder, a checkpoint, or a folder with a model or an adapter")
    if is_checkpoint(path) or (path / run_state.FILE).exists():
        return path
    real = path.resolve()
    is_in_run = path.is_dir() and real.name in MODELS and (real.parent / run_state.FILE).is_file()
    if not is_in_run and not any((path / name).is_file() for name in _MODEL_FILES):
        return path
    if is_address(place):  # the view has no weights
        return ModelFolder(Path(expand_path(str(place))))
    run = RunFolder(path.parent if path.parent.resolve() == real.parent else real.parent)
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

    checkpoint = folder.run.checkpoint(folder.step)
    with ExitStack() as held:
        try:
            held.enter_context(kept_from_pruning(checkpoint))
            is_there = checkpoint.is_dir()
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
