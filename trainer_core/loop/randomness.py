"""The process's random generators, which only the main thread may use."""

import random

import numpy as np
import torch


def seed_generators(seed: int, device: torch.device | None = None) -> None:
    """The host's, and those of `device`."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.manual_seed(seed)
