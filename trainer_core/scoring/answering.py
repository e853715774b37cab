"""Generating answers from a checkpoint: in this process, with whole weights, and so without an engine."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from trainer_core.checkpoints.manifest import Manifest
from trainer_core.checkpoints.reader import CheckpointReader
from trainer_core.models.storage import materialize
from trainer_core.startup.loading import ContinuedReader
from trainer_core.startup.setup import Setup
from trainer_core.state.slices import WEIGHT, Box


def answerer(setup: Setup, manifest: Manifest, max_new_tokens: int) -> Callable[[str], list[dict[str, Any]]]:
    """A function from a split's name to the model's answers on it. The weights are loaded once."""
    reader = ContinuedReader(CheckpointReader(manifest, with_optimizer=False), setup.blueprint)
    model, device = setup.model, setup.layout.device
    dtype = setup.spec.dtype if device == "cuda" else torch.float32

    def stored(name: str, like: torch.Tensor) -> torch.Tensor:
        return reader.read(name, WEIGHT, Box.whole(tuple(like.shape))).reshape(like.shape)

    materialize(model, lambda name, empty: nn.Parameter(stored(name, empty).to(device, dtype), requires_grad=False))
    for name, buffer in setup.blueprint.buffers().items():
        buffer.copy_(stored(name, buffer))
    reader.release()
    model.to(device).eval()

    def answers(split: str) -> list[dict[str, Any]]:
        written = tqdm(setup.task.answers(model, split, max_new_tokens), split, unit=" answers", disable=None)
        return [{"split": split, **answer} for answer in written]

    return answers
