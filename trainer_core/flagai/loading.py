"""Applies FlagAI's `load_dir`, and makes ranks take turns to load their models."""

import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

from filelock import FileLock
from torch import nn

from trainer_core.errors import Problem, UserError
from trainer_core.jobs.objects.models import load_weights
from trainer_core.recipe.convert.flagai_flags import Flags
from trainer_core.run.checkpoints.finding import named_checkpoint, whole_or_refused
from trainer_core.run.run_folder import RunFolder
from trainer_core.stores import store_path

_WAVES = 4


def turn_to_load(local_rank: int) -> ExitStack:
    """Waits until none of this rank's three neighbours is loading. Closing the result ends its turn."""
    # The ranks of one node have one parent, under any launcher.
    path = Path(tempfile.gettempdir(), f"envtrainer-{os.getuid()}-{os.getppid()}-{local_rank // _WAVES}.lock")
    turn = ExitStack()
    turn.enter_context(FileLock(path))
    return turn


def apply_load_dir(flags: Flags, model: nn.Module, run: RunFolder) -> Path | None:
    """Loads the weights alone, or returns the checkpoint that the whole run is to start from."""
    if flags.load_dir is None:
        return None
    source = store_path(flags.load_dir)
    if source.resolve().path.is_relative_to(run.path.resolve().path):
        if flags.load_type == "best" or source.resolve() != run.path.resolve():
            raise _refusal("a run resumes from its newest checkpoint; to start from another, choose a new save_dir")
        if run.newest_manifest() is None:
            raise _refusal(
                f"{source} holds no checkpoint; leave load_dir out, since a run in save_dir resumes by itself"
            )
    if run.newest_manifest() is not None:
        return None
    if (source / "latest_iteration.txt").exists() or any(source.path.glob("*/pytorch_model.bin")):
        raise _refusal(f"{source} is in FlagAI's format; load its weights in the script, and leave load_dir out")
    checkpoint = named_checkpoint(source)
    if flags.load_type == "best":
        if (best := whole_or_refused(checkpoint).progress.best_step) is None:
            raise _refusal(
                f"the run in {source} had no validation data, so it has no best checkpoint; use load_type latest"
            )
        checkpoint = RunFolder(checkpoint.parent.parent).checkpoint(best)
    if flags.load_optim or flags.resume_dataset:
        return checkpoint.path
    load_weights(model, whole_or_refused(checkpoint), only_trained=False)
    return None


def _refusal(message: str) -> UserError:
    return UserError(Problem(message, "load_dir"))
