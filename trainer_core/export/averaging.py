"""The mean of several checkpoints' weights, a tensor at a time."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise

import torch

from trainer_core.errors import UserError
from trainer_core.files import counted
from trainer_core.model.weights.slices import Region
from trainer_core.recipe.schema import Checkpoint
from trainer_core.recipe.values import epochs_in
from trainer_core.run.checkpoints.finding import reading
from trainer_core.run.checkpoints.manifest import Manifest, step_folders
from trainer_core.run.checkpoints.reader import CheckpointReader
from trainer_core.run.checkpoints.retention import is_multiple


@contextmanager
def reading_earlier(newest: Manifest, count: int) -> Iterator[list[Manifest]]:
    """Yields the `count - 1` checkpoints before `newest`, oldest first, and keeps their run from deleting them."""
    beside = step_folders(newest.folder.resolve().parent)
    steps = [*(step for step in beside if step < newest.progress.step), newest.progress.step]
    if len(steps) < count:
        raise UserError(
            f"--average {count}: up to step {newest.progress.step}, the run has kept "
            f"{counted(len(steps), 'checkpoint')}; lower --average. checkpoint.keep sets how many a run keeps"
        )
    if not _are_evenly_spaced(steps[-count:], steps, newest):
        raise UserError(
            f"--average {count} takes checkpoints that were saved at even intervals, and the run has steps "
            f"{', '.join(map(str, steps[-20:]))}; lower it, or name the checkpoint at which the average should end"
        )
    with ExitStack() as held:
        earlier = [held.enter_context(reading(beside[step])) for step in steps[-count:-1]]
        for one in earlier:
            if one.weight_shapes() != newest.weight_shapes():
                raise UserError(f"{one.folder} and {newest.folder} have different tensors; lower --average")
        yield earlier


def _are_evenly_spaced(chosen: Sequence[int], kept: Sequence[int], newest: Manifest) -> bool:
    rules = Checkpoint.model_validate(newest.recipe["checkpoint"])
    gaps = [later - earlier for earlier, later in pairwise(chosen)]
    if max(gaps) - min(gaps) > (0 if epochs_in(rules.period) is None else 1):  # epochs end within a step
        return False
    if rules.keep == "all" or all(is_multiple(step, rules.keep_every) for step in chosen):
        return True
    # Any two are evenly spaced, but one that is only there as the best or as a milestone may be far older.
    older = [step for step in chosen if step not in kept[-rules.keep :]]
    return not any(step == newest.progress.best_step or is_multiple(step, rules.keep_every) for step in older)


def mean_of(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    """Returns the mean in fp32. For integer tensors, such as counters, it returns the last one instead."""
    total, count = torch.zeros(()), 0
    for last in tensors:
        total = total.add_(last) if count else last.to(torch.float64, copy=True)
        count += 1
    return total.div_(count).float() if last.is_floating_point() else last


class MeanReader(CheckpointReader):
    def __init__(self, newest: Manifest, earlier: Sequence[Manifest]) -> None:
        super().__init__(newest, with_optimizer=False)
        self._earlier = [CheckpointReader(one) for one in earlier]

    def read(self, name: str, kind: str, region: Region) -> torch.Tensor:
        if not self._earlier:
            return super().read(name, kind, region)
        reads = [*(one.read for one in self._earlier), super().read]
        return mean_of(read(name, kind, region) for read in reads)
