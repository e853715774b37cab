"""The process's random generators, which only the main thread may use."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from trainer_core.plugins.task import Task
from trainer_core.seeds import derive_seed

_States = tuple[Any, Any, torch.Tensor]


def seed_generators(seed: int, device: torch.device | None = None) -> None:
    """Seeds Python's, NumPy's and torch's CPU generators, and the CUDA generator if `device` is a GPU."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.manual_seed(seed)


def generator_states() -> _States:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


@contextmanager
def kept_generators(start: _States | None = None) -> Iterator[None]:
    """Restores the CPU generators after the block. Inside it, they continue from `start` if that is given."""
    before = generator_states()
    _set_states(*(start or before))
    try:
        yield
    finally:
        _set_states(*before)


def _set_states(python: Any, numpy: Any, tensors: torch.Tensor) -> None:
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_rng_state(tensors)


def read_row(task: Task, row: Callable[[int], Any], number: int) -> Any:
    if not task.prefetches:  # so that a row which is augmented at random is the same on any rank and after a resume
        seed_generators(derive_seed(task.recipe.seed, "row", number))
    return row(number)
