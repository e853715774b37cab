"""torch.compile, one block at a time: the blocks of a model then share one compiled graph."""

import os
import shutil
from collections.abc import Callable
from typing import Any

import torch

from indexed_data.cache import default_cache_dir

# Compiling takes about a minute and saves a tenth or more, so it repays a run of some twenty minutes.
_WORTHWHILE_FLOPS = {"cpu": 2e14, "cuda": 4e17}


class Compilable:
    """Takes the place of a block's forward, so that it can be compiled after an engine has wrapped the block."""

    def __init__(self, block: torch.nn.Module) -> None:
        self._plain = self._training = block.forward
        block.forward = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Evaluation is too short to repay a graph of its own.
        return (self._training if torch.is_grad_enabled() else self._plain)(*args, **kwargs)

    def compile(self) -> None:
        self._training = compiled(self._plain)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(default_cache_dir() / "compiled"))
    return torch.compile(function)


def missing_compiler(device: str) -> str | None:
    variable, names = ("CXX", ("g++",)) if device == "cpu" else ("CC", ("gcc", "clang"))
    if any(map(shutil.which, [os.environ[variable]] if variable in os.environ else names)):
        return None
    return f"compiling needs {names[0]}, which is not installed; install it, or set train.compile=false"


def is_worthwhile(flops_per_rank: float, device: str) -> bool:
    return flops_per_rank > _WORTHWHILE_FLOPS[device]
