"""An exponential moving average of the weights, which `trainer export --ema` writes as a model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from trainer_core import api


class MovingAverage(api.Callback):
    state_per_weight = 1

    class Options(api.Options):
        decay: Annotated[float, Field(ge=0, lt=1)] = 0.999
        """The fraction of the moving average that each update keeps. The average then covers about `1 / (1 - decay)`
        updates."""

    def setup(self, trainer: api.Trainer) -> None:
        self.average = [replace(part, tensor=part.tensor.clone()) for part in trainer.weights()]
        self.correction = 0.0
        """Adam's bias correction, 1 - decay ** updates. It is updated step by step, so that the decay may change."""

    def after_step(self, trainer: api.Trainer, step: api.Step) -> None:
        if not step.applied:
            return
        decay = self.options.decay
        self.correction = decay * self.correction + (1 - decay)
        rate = (1 - decay) / self.correction
        for average, weight in zip(self.average, trainer.weights(), strict=True):
            # Not lerp_, whose rounding depends on where a shard begins.
            average.tensor.add_((weight.tensor - average.tensor).mul_(rate))

    def state_dict(self) -> dict[str, Any]:
        return {"correction": self.correction, "weights": self.average}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.correction = state["correction"]
        # A weight that was frozen until now is its own average.
        state["weights"].fill(part for part in self.average if part.name in state["weights"].shapes)
