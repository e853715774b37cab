"""The mean of several checkpoints' weights, a tensor at a time."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from trainer_core.errors import UserError
from trainer_core.models.weights.slices import Region
from trainer_core.storage.checkpoints.finding import reading
from trainer_core.storage.checkpoints.manifest import Manifest, step_folders
from trainer_core.storage.checkpoints.reader import CheckpointReader


@contextmanager
def reading_earlier(newest: Manifest, count: int) -> Iterator[list[Manifest]]:
    """The checkpoints that make `count` with this one, oldest first. Their run does not prune them meanwhile."""
    beside = step_folders(newest.folder.resolve().parent)
    folders = [folder for step, folder in beside.items() if step < newest.progress.step]
    if len(folders) + 1 < count:
        raise UserError(
            f"--average {count}: up to step {newest.progress.step}, the run has kept {len(folders) + 1}; "
            "lower it. checkpoint.keep says how many a run keeps"
        )
    with ExitStack() as held:
        earlier = [held.enter_context(reading(folder)) for folder in folders[len(folders) + 1 - count :]]
        for one in earlier:
            if one.weight_shapes() != newest.weight_shapes():
                raise UserError(f"{one.folder} has other weights than {newest.folder}; lower --average")
        yield earlier


def mean_of(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    """Of whole numbers, such as a counter's, the last."""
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
