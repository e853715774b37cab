"""Switches a model to evaluation and back."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    never_train = [module for module in model.modules() if not module.training]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train()
        for module in never_train:
            module.training = False
