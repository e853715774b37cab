"""Direct preference optimisation (DPO) and the related losses IPO, SimPO and ORPO, which train on pairs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from trainer_core import api

if TYPE_CHECKING:
    from torch import Tensor, nn

# An answer that the model is sure of would have infinite odds.
_SUREST = -1e-7


class DirectPreferenceOptions(api.Options):
    open_keys = ("beta",)
    kind_key = "loss"

    loss: Literal["sigmoid", "ipo", "simpo", "orpo"] = "sigmoid"
    """The preference loss. `sigmoid` is standard DPO. `sigmoid` and `ipo` keep the starting model as a reference, while
    `simpo` and `orpo` need none."""
    beta: api.Positive = 0.1
    """How strongly `sigmoid` and `ipo` keep the model close to the starting model. In `simpo` it scales the rewards,
    and in `orpo` it weights the odds-ratio term. The default is 2 for `simpo`, and 0.1 for the other losses."""
    gamma: float = Field(default=0.5, ge=0, allow_inf_nan=False)
    """The margin by which the chosen answer's reward should exceed the rejected one's. Only `simpo` uses it."""


class DirectPreference(api.PairTask):
    Options = DirectPreferenceOptions
    learning_rates = {"tuned": 1e-6, "adapted": 2e-5}
    uses_dropout = False
    shares_prompts = True
    takes_images = True

    def __init__(self, recipe: Any, options: DirectPreferenceOptions) -> None:
        super().__init__(recipe, options)
        self.needs_reference = options.loss in ("sigmoid", "ipo")

    def check(self) -> Iterator[api.Problem]:
        yield from super().check()
        if self.options.loss != "simpo" and self.options.gamma != DirectPreferenceOptions().gamma:
            message = f"is the margin of simpo, and the loss is {self.options.loss}; remove it"
            yield api.Problem(message, f"tasks.{self.recipe.task}.gamma")

    def defaults(self, weights: Any) -> dict[str, Any]:
        # simpo's rewards are means over tokens, and so far smaller than DPO's sums.
        beta = 2.0 if self.options.loss == "simpo" else 0.1
        return super().defaults(weights) | {f"tasks.{self.recipe.task}.beta": beta}

    def loss(self, model: nn.Module, batch: api.Batch) -> api.Output:
        from torch.nn.functional import logsigmoid

        kind, beta, p_chosen = self.options.loss, self.options.beta, batch["p_chosen"]
        gains = self._gains(model, batch)
        if kind == "sigmoid":
            return api.preference_loss(beta * gains, p_chosen)
        means = gains / (batch["labels"] != api.NO_LABEL).sum(1)

        def loss_of(better: Tensor, worse: Tensor) -> Tensor:
            if kind == "ipo":
                return (better - worse - 1 / (2 * beta)).square()
            if kind == "simpo":
                return -logsigmoid(beta * (better - worse) - self.options.gamma)
            return -better - beta * logsigmoid(_log_odds(better) - _log_odds(worse))

        chosen, rejected = means.chunk(2)
        losses = p_chosen * loss_of(chosen, rejected) + (1 - p_chosen) * loss_of(rejected, chosen)
        return api.Output(losses.sum().float(), api.preference_loss(beta * means.detach(), p_chosen).metrics)

    def _gains(self, model: nn.Module, batch: api.Batch) -> Tensor:
        """Returns each answer's log-probability, minus the reference model's if there is one."""
        if not self.needs_reference:
            return -api.row_losses(model, batch)
        # A small difference of two large sums, which fp32 would round by the batch's width.
        with api.reference_of(model) as reference:
            before = api.row_losses(reference, batch)
        return before - api.row_losses(model, batch)


def _log_odds(log_probabilities: Tensor) -> Tensor:
    return log_probabilities - (-log_probabilities.clamp(max=_SUREST).expm1()).log()
