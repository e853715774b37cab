"""Distillation: the student learns a frozen teacher's whole distribution over each next token."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from trainer_core import api

if TYPE_CHECKING:
    from torch import nn


class DistillOptions(api.Options):
    teacher: str = Field(min_length=1)
    """The teacher model, as a folder or a Hugging Face Hub name. It must be a causal language model whose tokenizer
    gives the same token ids as the student's."""
    revision: str | None = None
    """The branch, tag or commit of a teacher on the Hugging Face Hub."""
    trust_remote_code: bool = False
    """Whether to run the custom Python code that comes with the teacher."""
    temperature: api.Positive = 1.0
    """The temperature that divides both models' logits in the KL term. The term is multiplied by its square."""
    kl: Literal["forward", "reverse"] = "forward"
    """The direction of the KL divergence. `forward` is KL(teacher ‖ student), which covers everything that the teacher
    finds likely. `reverse` is KL(student ‖ teacher), which concentrates on the teacher's likeliest tokens."""
    kl_weight: float = Field(0.5, gt=0, le=1)
    """The weight of the KL term in the training loss. The next-token loss has the weight `1 - kl_weight`."""
    rows: Literal["auto", "pretrain", "sft"] = "auto"
    """Whether the data is read as in the task `pretrain` or as in `sft`. `auto` chooses `pretrain` for indexed datasets
    and plain documents, and `sft` for anything else."""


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
