"""Generating answers from a checkpoint: in this process, with whole weights, and so without an engine."""

from collections.abc import Callable
from typing import Any

import torch
from tqdm import tqdm

from trainer_core.checkpoints.manifest import Manifest
from trainer_core.checkpoints.reader import CheckpointReader
from trainer_core.startup.loading import ContinuedReader, load_whole
from trainer_core.startup.setup import Setup


def answerer(setup: Setup, manifest: Manifest, max_new_tokens: int) -> Callable[[str], list[dict[str, Any]]]:
    """A function from a split's name to the model's answers on it. The weights are loaded once."""
    reader = ContinuedReader(CheckpointReader(manifest, with_optimizer=False), setup.blueprint)
    model = load_whole(setup, reader, setup.spec.dtype if setup.layout.device == "cuda" else torch.float32).eval()

    def answers(split: str) -> list[dict[str, Any]]:
        written = tqdm(setup.task.answers(model, split, max_new_tokens), split, unit=" answers", disable=None)
        return [{"split": split, **answer} for answer in written]

    return answers
