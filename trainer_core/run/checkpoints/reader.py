"""Reads any region of a checkpoint's tensors, however they were sharded when it was saved."""

from collections.abc import Iterable
from typing import Any

import torch

from trainer_core.launch import watchdog
from trainer_core.model.weights.slices import WEIGHT, Region, Slice
from trainer_core.model.weights.source import Reader, StateLayout
from trainer_core.model.weights.tensor_files import StoredTensor, list_tensors, read_region, reads_of
from trainer_core.prefetch import in_threads
from trainer_core.run.checkpoints.manifest import Manifest
from trainer_core.run.checkpoints.pieces import pieces_over
from trainer_core.stores.bucket import BucketPath
from trainer_core.stores.scratch import BLOCK


class CheckpointReader:
    def __init__(self, manifest: Manifest, with_optimizer: bool = True) -> None:
        self._manifest = manifest
        self._with_optimizer = with_optimizer
        self._files: dict[str, dict[str, StoredTensor]] = {}
        self._folder_weights: Reader | None = manifest.from_folder.open_weights() if manifest.from_folder else None

    def read(self, name: str, kind: str, region: Region) -> torch.Tensor:
        if self._folder_weights is not None:
            return self._folder_weights.read(name, kind, region)
        entry = self._manifest.tensors[name][kind]
        if pieces := self._pieces(name, kind, region):
            return read_region(pieces, tuple(entry["shape"]), region)
        return torch.empty(0, dtype=getattr(torch, entry["dtype"]))

    def prefetch(self, slices: Iterable[Slice]) -> None:
        """Downloads the blocks that hold these slices, many at once, since each request has a long delay."""
        if self._manifest.folder.is_local:
            return
        blocks: dict[tuple[Any, int], None] = {}
        for part in slices:
            for held, stored in self._pieces(part.name, part.kind, part.region):
                for read in reads_of(held, part.shape, part.region):
                    start = stored.start + read.first * stored.dtype.itemsize
                    numbers = range(start // BLOCK, (start + read.size * stored.dtype.itemsize - 1) // BLOCK + 1)
                    blocks |= dict.fromkeys((stored.path, number) for number in numbers)
        for _ in in_threads(lambda block: BucketPath.fetch_block(*block), blocks):
            watchdog.beat()

    def _pieces(self, name: str, kind: str, region: Region) -> list[tuple[Region, StoredTensor]]:
        entry = self._manifest.tensors[name][kind]
        found = pieces_over(entry["pieces"], tuple(entry["shape"]), region)
        return [(held, self._stored(file)[key]) for held, file, key in found]

    def optimizer_state(self, name: str) -> StateLayout:
        if not self._with_optimizer or name not in self._manifest.tensors:
            return {}
        kinds = self._manifest.tensors[name].items()
        return {kind: (tuple(e["shape"]), getattr(torch, e["dtype"])) for kind, e in kinds if kind != WEIGHT}

    def release(self) -> None:
        self._files.clear()
        if self._folder_weights is not None:
            self._folder_weights.release()

    def _stored(self, file: str) -> dict[str, StoredTensor]:
        if file not in self._files:
            self._files[file] = list_tensors(self._manifest.folder / file)
        return self._files[file]
