"""The process's random generators, which only the main thread may use."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from trainer_core.plugins.task import Task
from trainer_core.seeds import derive_seed


def seed_generators(seed: int, device: torch.device | None = None) -> None:
    """The host's, and those of `device`."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.manual_seed(seed)


def read_row(task: Task, row: Callable[[int], Any], number: int) -> Any:
    if not task.prefetches:  # so that a row which is augmented at random is the same on any rank and after a resume
        seed_generators(derive_seed(task.recipe.seed, "row", number))
    return row(number)
