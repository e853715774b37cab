"""Distillation: the student learns a frozen teacher's whole distribution over each next token."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from trainer_core import api

if TYPE_CHECKING:
    from torch import nn


class DistillOptions(api.Options):
    teacher: str = Field(min_length=1)
    """A folder or hub name: a causal language model with the student's tokenizer."""
    revision: str | None = None
    """A branch, tag or commit of a teacher on the hub."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the teacher."""
    temperature: api.Positive = 1.0
    """Both models' logits are divided by it for the KL term, which is multiplied by its square."""
    kl: Literal["forward", "reverse"] = "forward"
    """`forward` is KL(teacher, student), which covers all that the teacher finds likely. `reverse` seeks its modes."""
    kl_weight: float = Field(0.5, gt=0, le=1)
    """The KL term's share of what is trained on. The next-token loss has the rest."""
    rows: Literal["auto", "pretrain", "sft"] = "auto"
    """The task whose rows to take. `auto` is `pretrain` for indexed data and plain documents, and otherwise `sft`."""


class Distill(api.Task):
    Options = DistillOptions
    loss_is_log_perplexity = True

    def __new__(cls, recipe: Any, options: DistillOptions) -> Distill:
        on_examples = api.holds_examples(recipe) if options.rows == "auto" else options.rows == "sft"
        return super().__new__(_OnExamples if on_examples else _OnCorpora)

    def companions(self) -> dict[str, api.Companion]:
        options, key = self.options, f"tasks.{self.recipe.task}.teacher"
        return {"teacher": api.Teacher(options.teacher, key, options.revision, options.trust_remote_code)}

    def loss(self, model: nn.Module, batch: api.Batch) -> api.Output:
        options = self.options
        found = api.distillation_loss(model, batch, options.temperature, options.kl_weight, options.kl == "reverse")
        # The value is the plain next-token loss, to compare with any other run's. The gradient is the mixture's.
        loss = found.next_token + (found.mixed - found.mixed.detach())
        return api.Output(loss, {"kl": found.kl, "distill_loss": found.mixed.detach()})


class _OnCorpora(Distill, api.CorpusTask):
    pretrains = True


class _OnExamples(Distill, api.ExampleTask):
    pass
