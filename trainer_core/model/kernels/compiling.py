"""torch.compile, one block at a time: the blocks of a model then share one compiled graph."""

import os
import shutil
import sysconfig
import traceback
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

# Compiling takes about a minute and saves a tenth or more, so it repays a run of some twenty minutes.
_WORTHWHILE_FLOPS = {"cpu": 2e14, "cuda": 4e17}
Function = Callable[..., Any]


class Compiler:
    """Compiles functions, and calls `on_failure` at the first failure. If that returns, functions run uncompiled."""

    def __init__(self, on_failure: Callable[[str], None]) -> None:
        self._on_failure, self._failed = on_failure, False

    def compiled(self, plain: Function) -> Function:
        fast, works = torch.compile(plain), False

        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal works
            # One that has run compiled stays so: recomputing its activations must save the same tensors.
            if works or not self._failed:
                try:
                    result, works = fast(*args, **kwargs), True
                    return result
                except Exception as error:
                    if not _is_the_compilers(error):
                        raise
                    if not self._failed:
                        self._on_failure(_cause_of(error))
                    works, self._failed = False, True
            return plain(*args, **kwargs)

        return call


class Compilable:
    """Takes the place of a block's forward, so that it can be compiled after an engine has wrapped the block."""

    def __init__(self, block: torch.nn.Module) -> None:
        self._plain = self._training = block.forward
        block.forward = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Evaluation is too short to repay a graph of its own.
        return (self._training if torch.is_grad_enabled() else self._plain)(*args, **kwargs)

    def compile(self, compiler: Compiler) -> None:
        self._training = compiler.compiled(self._plain)


def missing_tool(device: str) -> str | None:
    """Returns the name of a tool that torch.compile needs and this machine lacks, or None."""
    variable, names = ("CXX", ("g++",)) if device == "cpu" else ("CC", ("gcc", "clang"))
    if not any(map(shutil.which, [os.environ[variable]] if variable in os.environ else names)):
        return names[0]
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        return "Python.h (the package python3-dev)"
    return "triton" if device == "cuda" and find_spec("triton") is None else None


def is_worthwhile(flops_per_rank: float, device: str) -> bool:
    return flops_per_rank > _WORTHWHILE_FLOPS[device]


def _is_the_compilers(error: Exception) -> bool:
    from torch._dynamo import convert_frame, exc

    files = {frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)}
    return isinstance(error, exc.TorchDynamoException) or convert_frame.__file__ in files


def _cause_of(error: Exception) -> str:
    error = getattr(error, "inner_exception", error)
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return next((line for line in lines if "error:" in line), lines[0])[:300]
