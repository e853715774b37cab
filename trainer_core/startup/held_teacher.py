"""A task's teacher as a part of its model, and a reader of that part's weights."""

import copy
from typing import Any

import torch
from torch import nn

from trainer_core.model.config import causal_model
from trainer_core.model.experts import idle_expert_weights
from trainer_core.model.teacher import Teacher
from trainer_core.model.weights.meta import parameters_on_meta
from trainer_core.model.weights.pretrained import PretrainedWeights
from trainer_core.model.weights.slices import Region, cut
from trainer_core.plugins.task import Task


class HeldTeacher:
    def __init__(self, teacher: Teacher, task: Task) -> None:
        """Needs its config and tokenizer, and no weights yet."""
        self._teacher, config = teacher, teacher.config_for(task.recipe)
        self.is_vocabulary_checked = teacher.compare_vocabulary(config, task.config, task.tokenizer)
        with teacher.blamed(), parameters_on_meta():
            self.model: nn.Module = causal_model(config)
        self._untouched = copy.deepcopy(self.model)  # engines take the other one apart
        self.weights = sum(parameter.numel() for parameter in self.model.parameters())
        self.active_weights = self.weights - idle_expert_weights(self.model)
        self._published: PretrainedWeights | None = None
        self._digest = ""

    def open(self) -> PretrainedWeights:
        """This may download its weights, which a plan does without."""
        if self._published is None:
            with self._teacher.blamed():
                self._published = PretrainedWeights(self._untouched, self._teacher.section)
            self._digest = self._published.digest()
        return self._published

    def identity(self) -> dict[str, Any]:
        self.open()
        return {"key": self._teacher.key, "path": self._teacher.path, "weights": self._digest}

    def read(self, name: str, region: Region) -> torch.Tensor:
        if not (published := self.open()).has(name):  # a buffer that its constructor computes
            return cut(self._untouched.get_buffer(name), region)
        with self._teacher.blamed():
            return published.read(name, region)

    def release(self) -> None:
        if self._published is not None:
            self._published.release()
