"""DeepSpeed's ZeRO stages 1 to 3, on GPUs and CPUs."""

from __future__ import annotations

from collections.abc import Iterable
from importlib import metadata
from typing import TYPE_CHECKING, Any, Literal

from trainer_backends.deepspeed import config, estimates
from trainer_core import api

if TYPE_CHECKING:
    from torch import nn

# Loading and saving state uses DeepSpeed's private attributes, so only a tested release series is accepted.
_SERIES = "0.20"


class DeepSpeedOptions(api.Options):
    zero_stage: Literal[1, 2, 3] = 2
    """The ZeRO stage. Stage 1 shards the optimizer state, stage 2 also shards the gradients, and stage 3 also shards
    the weights.
    """
    offload: bool = False
    """Keep the fp32 master weights and the optimizer state in CPU memory, and run the optimizer step on the CPU."""
    config: str | dict[str, Any] | None = None
    """The path of a DeepSpeed JSON config, or the same keys written inline. Use it to tune speed and memory, for
    example with bucket sizes, communication overlap or NVMe offload. A key that contradicts the recipe is an error.
    """


class DeepSpeed(api.Backend):
    Options = DeepSpeedOptions
    options: DeepSpeedOptions
    variants = ({"zero_stage": 1}, {"zero_stage": 2}, {"zero_stage": 3}, {"zero_stage": 3, "offload": True})
    preload = ("trainer_backends.deepspeed.on_cpu",)

    @classmethod
    def missing(cls) -> str | None:
        try:
            found = metadata.version("deepspeed")
        except metadata.PackageNotFoundError:
            found = None
        if found is not None and found.startswith(f"{_SERIES}."):
            return None
        state = "is not installed" if found is None else f"is version {found}, and only {_SERIES} is supported"
        return f"DeepSpeed {state}; {api.how_to_install(f'deepspeed~={_SERIES}.3')}"

    def check(self, model: nn.Module, spec: api.Spec, layout: api.Layout) -> Iterable[api.Problem]:
        return config.config_problems(self.options, spec, layout)

    def limits(self) -> dict[str, str]:
        return {"coupled_optimizers": "this optimizer needs all tensors on one rank, and DeepSpeed shards them"}

    def copies(self, layout: api.Layout) -> int:
        return 1

    def shards_weights(self, layout: api.Layout) -> bool:
        return self.options.zero_stage == 3

    def memory(self, size: api.ModelSize, layout: api.Layout) -> api.Memory:
        return estimates.memory(self.options, size, layout)

    def traffic(self, size: api.ModelSize, step: api.StepSize, layout: api.Layout) -> api.Traffic:
        stage, passes = self.options.zero_stage, step.micro_batches
        gathered = 2 * (size.trained + size.frozen) * passes if stage == 3 else size.trained
        # Stages 1 and 2 all-reduce their buckets of gradients, and stage 3 reduce-scatters them.
        reduced = size.trained * {1: 2, 2: 2 * passes, 3: passes}[stage]
        return api.Traffic.ring(size.itemsize * gathered + 4 * reduced, layout.ranks, layout.ranks_per_node)

    def why_not_exact(self) -> str:
        return "DeepSpeed averages and clips gradients in its own step, in an order that depends on the layout"

    def first_loss_scale(self) -> float | None:
        return config.first_loss_scale(self.options)

    def describe(self) -> str:
        unused = "".join(f", {key} not used" for key in config.unused_keys(self.options))
        return f"ZeRO-{self.options.zero_stage}{' with offload' if self.options.offload else ''}{unused}"

    def prepare(self, model: nn.Module, spec: api.Spec, source: api.Source, world: api.World) -> api.Engine:
        if world.device.type == "cpu":
            import trainer_backends.deepspeed.on_cpu  # noqa: F401
        from trainer_backends.deepspeed.engine import DeepSpeedEngine

        weights = sum(parameter.numel() for parameter in model.parameters())
        return DeepSpeedEngine(model, spec, source, world, config.build_config(self.options, spec, weights, world))


@api.hookimpl
def trainer_register_backends() -> dict[str, type[api.Backend]]:
    return {"deepspeed": DeepSpeed}
