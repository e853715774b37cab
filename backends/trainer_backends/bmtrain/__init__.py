"""BMTrain's ZeRO blocks, optimizer and loss scaling, on GPUs and CPUs."""

from __future__ import annotations

import sys
import sysconfig
from importlib import import_module, metadata
from typing import TYPE_CHECKING, Any, Literal

from trainer_core import api

if TYPE_CHECKING:
    from torch import nn

    from trainer_backends.bmtrain.patch import replace_llama_attn_with_bmt

__all__ = ["replace_llama_attn_with_bmt"]
_VERSION = "1.0.1"


class BMTrainOptions(api.Options):
    zero_stage: Literal[2, 3] = 3
    """3 gathers a block's weights again for the backward pass; 2 keeps them from the forward pass."""
    offload: bool = False
    """Keep master weights and optimizer state in host memory, and update them there."""


class BMTrain(api.Backend):
    Options = BMTrainOptions
    options: BMTrainOptions
    _kernels = ""

    @classmethod
    def missing(cls) -> str | None:
        try:
            found = metadata.version("bmtrain")
        except metadata.PackageNotFoundError:
            found = None
        if found == _VERSION:
            return None
        # Its dependencies would replace torch's NCCL, and its wheels stop at Python 3.11.
        command = f"{sys.executable} -m pip install --no-deps"
        if sys.version_info >= (3, 12):
            command += f" --only-binary=:all: --python-version 3.11 --upgrade --target {sysconfig.get_path('platlib')}"
        state = "is not installed" if found is None else f"is version {found}, and only {_VERSION} is supported"
        return f"BMTrain {state}; run: {command} bmtrain=={_VERSION}"

    def limits(self) -> dict[str, str]:
        return {"whole_tensor_optimizers": "this optimizer needs whole tensors, which BMTrain flattens and cuts up"}

    def describe(self) -> str:
        return f"ZeRO-{self.options.zero_stage}{' with offload' if self.options.offload else ''}, {self._kernels}"

    def prepare(self, model: nn.Module, spec: api.Spec, source: api.Source, world: api.World) -> api.Engine:
        from trainer_backends.bmtrain.engine import BMTrainEngine
        from trainer_backends.bmtrain.start import start

        self._kernels = start(world)
        return BMTrainEngine(model, spec, source, world, self.options.zero_stage, self.options.offload)


@api.hookimpl
def trainer_register_backends() -> dict[str, type[api.Backend]]:
    return {"bmtrain": BMTrain}


def __getattr__(name: str) -> Any:
    # Lazy, since it imports torch. From then on `import bmtrain` works on a CPU too.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.patch"), name)
