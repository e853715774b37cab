"""Reads any region of a checkpoint's tensors, however they were sharded when it was saved."""

import torch

from trainer_core.model.weights.slices import WEIGHT, Region
from trainer_core.model.weights.source import Reader, StateLayout
from trainer_core.model.weights.tensor_files import StoredTensor, list_tensors, read_region
from trainer_core.run.checkpoints.manifest import Manifest, region_from_json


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
        shape = tuple(entry["shape"])
        wanted = region.boxes(shape)
        pieces = [
            (held, self._stored(piece["file"])[piece["key"]])
            for piece in entry["pieces"]
            if (held := region_from_json(piece))
            and any(box.overlap(other) for box in held.boxes(shape) for other in wanted)
        ]
        return read_region(pieces, shape, region) if pieces else torch.empty(0, dtype=getattr(torch, entry["dtype"]))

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
