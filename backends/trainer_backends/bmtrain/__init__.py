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
    """The ZeRO stage. Stage 3 frees a block's gathered weights after the forward pass and gathers them again for the
    backward pass. Stage 2 keeps them in between, which takes more memory and less communication.
    """
    offload: bool = False
    """Keep the fp32 master weights and the optimizer state in CPU memory, and run the optimizer step on the CPU."""


class BMTrain(api.Backend):
    Options = BMTrainOptions
    options: BMTrainOptions
    variants = ({"zero_stage": 2}, {"zero_stage": 3}, {"zero_stage": 3, "offload": True})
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
        options = ["--no-deps"]
        if sys.version_info >= (3, 12):
            options += ["--only-binary=:all:", "--python-version", "3.11"]
            options += ["--upgrade", "--target", sysconfig.get_path("platlib")]
        state = "is not installed" if found is None else f"is version {found}, and only {_VERSION} is supported"
        return f"BMTrain {state}; {api.how_to_install(f'bmtrain=={_VERSION}', *options)}"

    def limits(self) -> dict[str, str]:
        return {"coupled_optimizers": "this optimizer needs all tensors on one rank, and BMTrain shards them"}

    def copies(self, layout: api.Layout) -> int:
        return 1

    def memory(self, size: api.ModelSize, layout: api.Layout) -> api.Memory:
        total, half, trained = size.trained + size.frozen, size.itemsize < 4, size.trained / layout.ranks
        held = size.itemsize * total / layout.ranks
        if not self.options.offload or layout.device == "cpu":
            masters = 4 if half or self.options.offload else 0
            held += trained * (masters + 4 * size.state_per_weight - 2 * (layout.precision == "fp16" and size.is_adamw))
        gradients = trained * (size.itemsize + 4 * (half and size.accumulates))
        # Each gathered block holds its weights and a buffer for their gradients.
        gathered = size.itemsize * (1 + size.trained / total)
        held += gathered * size.outside_blocks
        if self.options.zero_stage == 2:
            held += size.itemsize * (total - size.outside_blocks)
        widened = 4 * trained * (half and not size.accumulates and not size.is_adamw)  # a torch optimizer takes fp32
        blocks = gathered * 2 * size.largest_block
        return api.Memory(held + gradients * size.accumulates, held + gradients, blocks, widened)

    def traffic(self, size: api.ModelSize, step: api.StepSize, layout: api.Layout) -> api.Traffic:
        total = size.trained + size.frozen
        again = total - size.outside_blocks if self.options.zero_stage == 3 else 0  # for the backward pass
        each = size.itemsize * (total + again + size.trained)
        return api.Traffic.ring(each, layout.ranks, layout.ranks_per_node) * step.micro_batches

    def shards_weights(self, layout: api.Layout) -> bool:
        return True

    def why_not_exact(self) -> None:
        return None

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
