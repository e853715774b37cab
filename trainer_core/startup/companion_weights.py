"""A pretrained companion with no storage yet, and a reader of its weights."""

import copy
from functools import cached_property
from typing import Any

import torch
from torch import nn

from trainer_core.model.companions import Pretrained
from trainer_core.model.exported import MergedWeights, is_adapter
from trainer_core.model.weights.meta import parameters_on_meta
from trainer_core.model.weights.pretrained import PretrainedWeights
from trainer_core.model.weights.slices import Region, cut
from trainer_core.plugins.task import Task


class CompanionWeights:
    def __init__(self, companion: Pretrained, task: Task) -> None:
        """Reads the companion's config and tokenizer, but not yet its weights."""
        self.companion = companion
        self.notices = companion.compare_with(task)
        with companion.blamed(), parameters_on_meta():
            self.model: nn.Module = companion.build(task.recipe)
        self._untouched = copy.deepcopy(self.model)  # engines take the other one apart
        self.weights = sum(parameter.numel() for parameter in self.model.parameters())

    @cached_property
    def _files(self) -> PretrainedWeights | MergedWeights:
        """The weight files, opened on first use. That may download them, which `trainer plan` must avoid."""
        if is_adapter(self.companion.folder):
            return MergedWeights(self.companion.folder)
        return PretrainedWeights(self._untouched, self.companion.section)

    @cached_property
    def identity(self) -> dict[str, Any]:
        with self.companion.blamed():
            return {"path": self.companion.path, "weights": self._files.digest()}

    def read(self, name: str, region: Region) -> torch.Tensor:
        with self.companion.blamed():
            if self._files.has(name):
                return self._files.read(name, region)
        return cut(self._untouched.get_buffer(name), region)  # one that its constructor computes

    def release(self) -> None:
        if "_files" in vars(self):
            self._files.release()
