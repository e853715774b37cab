"""Distillation: the student learns a frozen teacher's whole distribution over each next token."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, PositiveInt

from trainer_core import api

if TYPE_CHECKING:
    from torch import nn


_NO_PROMPTS = "documents have no prompt for the student to answer; remove it"


class DistillOptions(api.Options):
    open_keys = ("kl",)
    free_keys = ("gather",)

    teacher: str = Field(min_length=1)
    """The teacher model, as a folder or a Hugging Face Hub name. It must be a causal language model whose tokenizer
    gives the same token ids as the student's."""
    revision: str | None = None
    """The branch, tag or commit of a teacher on the Hugging Face Hub."""
    trust_remote_code: bool = False
    """Whether to run the custom Python code that comes with the teacher."""
    temperature: api.Positive = 1.0
    """The temperature that divides both models' logits in the KL term. The term is multiplied by its square."""
    kl: Literal["forward", "reverse", "auto"] = "forward"
    """The direction of the KL divergence. `forward` is KL(teacher ‖ student), which covers everything that the teacher
    finds likely. `reverse` is KL(student ‖ teacher), which concentrates on the teacher's likeliest tokens.
    `auto` is reverse on the student's own answers and forward on the data's, and is the default with `on_policy`."""
    kl_weight: float = Field(0.5, gt=0, le=1)
    """The weight of the KL term in the training loss. The next-token loss has the weight `1 - kl_weight`. The
    student's own answers have only the KL term."""
    rows: Literal["auto", "pretrain", "sft"] = "auto"
    """Whether the data is read as in the task `pretrain` or as in `sft`. `auto` chooses `pretrain` for indexed datasets
    and plain documents, and `sft` for anything else."""
    on_policy: bool | Annotated[float, Field(ge=0, le=1)] = False
    """Whether the student writes the answers itself, or the share of the steps in which it does. With `true`, the rows
    need only prompts."""
    max_new_tokens: PositiveInt = 256
    """The maximum number of tokens in an answer that the student writes."""
    answers_at_once: PositiveInt = 64
    """The maximum number of answers that a rank generates in one batch."""
    gather: Literal["auto"] | bool = "auto"
    """Whether a sharded engine gathers the student's full weights once for all of a step's answers, instead of for each
    token. `auto` does so if they fit."""


class Distill(api.Task):
    Options = DistillOptions
    loss_is_log_perplexity = True

    def __new__(cls, recipe: Any, options: DistillOptions) -> Distill:
        if options.on_policy and options.rows != "pretrain":
            return super().__new__(_OnPrompts if options.on_policy == 1 else _InTurns)
        on_examples = api.holds_examples(recipe) if options.rows == "auto" else options.rows == "sft"
        return super().__new__(_OnExamples if on_examples else _OnCorpora)

    def check(self) -> Iterator[api.Problem]:
        yield from super().check()
        options, key = self.options, f"tasks.{self.recipe.task}"
        if options.on_policy and options.rows == "pretrain":
            yield api.Problem(_NO_PROMPTS, f"{key}.on_policy")
        unused = ["kl_weight"] if options.on_policy == 1 else []
        for name in unused if options.on_policy else ["max_new_tokens", "answers_at_once", "gather"]:
            if getattr(options, name) != DistillOptions.model_fields[name].default:
                cause = "the student's own answers have only the KL term" if unused else "it is only for `on_policy`"
                yield api.Problem(f"has no effect, since {cause}; remove it", f"{key}.{name}")

    def defaults(self, weights: Any) -> dict[str, Any]:
        direction = "auto" if self.options.on_policy else "forward"
        return super().defaults(weights) | {f"tasks.{self.recipe.task}.kl": direction}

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


class _Written(list[Any]):
    """A row with one example, whose answer the student wrote."""

    def __init__(self, prompt: Sequence[int], answer: Sequence[int]) -> None:
        super().__init__([api.Example((api.Tokens.after(len(prompt), [*prompt, *answer]),))])


class _OnPolicy(Distill, api.RowFormatTask):
    """The student writes answers, and the teacher scores each of their tokens."""

    rolls_out = True
    loss_is_log_perplexity = False
    sampling: api.Sampling

    def __init__(self, recipe: Any, options: DistillOptions) -> None:
        super().__init__(recipe, options)
        keys = {"max_new_tokens", "temperature", "answers_at_once", "gather"}
        self.sampling = api.Sampling(**options.model_dump(include=keys), group=1, max_length=recipe.data.seq_len)

    def collate(self, rows: Sequence[Any]) -> api.Batch:
        batch = super().collate(rows)
        # Only its presence counts, which a GPU need not be asked for.
        return {**batch, "written": batch["lengths"]} if isinstance(rows[0], _Written) else batch

    def loss(self, model: nn.Module, batch: api.Batch) -> api.Output:
        options, is_own = self.options, "written" in batch
        is_reverse = is_own if options.kl == "auto" else options.kl == "reverse"
        found = api.distillation_loss(
            model, batch, options.temperature, 1.0 if is_own else options.kl_weight, is_reverse
        )
        return api.Output(found.mixed, {"kl": found.kl} | ({} if is_own else {"next_token_loss": found.next_token}))

    def _answered(self, prompts: Sequence[list[int]], turn: api.Turn) -> api.Rollout:
        # Held-out answers take the same random numbers at every step, which makes steps easier to compare.
        when = turn.step if turn.split == "train" else "held out"
        order = sorted(range(len(prompts)), key=lambda place: -len(prompts[place]))
        batches = [order[share.start : share.stop] for share in turn.share(len(order), self.sampling.answers_at_once)]
        asked = [
            [(prompts[at], [api.derive_seed(self.recipe.seed, "answer", when, at)]) for at in one] for one in batches
        ]
        written = (one for batch in turn.sample(asked, self.served_stops(), self.sampling) for [one] in batch)
        own = list(zip((place for batch in batches for place in batch), written, strict=True))
        found = {place: api.Sample(*one) for theirs in turn.pooled(lambda: own) for place, one in theirs}
        samples = [found[place] for place in range(len(prompts))]
        rows = [_Written(prompts[place], samples[place].ids) for place in order]
        size = _size_of(rows)
        metrics = {
            "answer_length": size.weight / len(samples),
            "cut_off": sum(not one.stopped for one in samples) / len(samples),
            "entropy": math.fsum(one.entropy for one in samples) / size.weight,
        }
        shown = [*map(self._shown, prompts, samples[: 4 if turn.split == "train" else 32])]
        return api.Rollout(rows=rows, size=size, metrics=metrics, answers=shown)

    def _shown(self, prompt: list[int], sample: api.Sample) -> dict[str, Any]:
        assert self.tokenizer is not None
        texts = {"prompt": self.tokenizer.decode(prompt), "answer": self.tokenizer.decode(sample.ids), "expected": ""}
        return texts | {"stopped": sample.stopped, "correct": None}


class _OnPrompts(_OnPolicy, api.PromptTask):
    def roll_out(self, rows: Sequence[Any], turn: api.Turn) -> api.Rollout:
        return self._answered([self.prompt_of(row).ids for row in rows], turn)

    def collate(self, rows: Sequence[Any]) -> api.Batch:
        """A prompt's row, as `trainer plan` passes it, gets a dummy answer of full length."""
        longest = [0] * self.options.max_new_tokens
        return super().collate(
            [row if isinstance(row, _Written) else _Written(self.prompt_of(row).ids, longest) for row in rows]
        )


class _InTurns(_OnPolicy, api.ExampleTask):
    """Takes some steps on the student's answers, evenly spread, and the others and validation on the data's."""

    def check(self) -> Iterator[api.Problem]:
        yield from super().check()
        if self.options.rows == "auto" and not api.holds_examples(self.recipe):
            yield api.Problem(_NO_PROMPTS, f"tasks.{self.recipe.task}.on_policy")
        if self.recipe.data.train_on_prompt:
            yield api.Problem(
                "leaves the student no prompt to answer; remove it or `on_policy`", "data.train_on_prompt"
            )
        if self.recipe.train.spikes:
            message = "cannot tell a spike from the change between the two kinds of step; remove it, or set `on_policy`"
            yield api.Problem(f"{message} to true or false", "train.spikes")

    def roll_out(self, rows: Sequence[Any], turn: api.Turn) -> api.Rollout:
        share = self.options.on_policy
        if turn.split != "train" or int(turn.step * share) == int((turn.step - 1) * share):
            return api.Rollout(rows=rows, size=_size_of(rows))
        return self._answered([_before_last_answer(one.sequences[0]) for row in rows for one in row], turn)


def _before_last_answer(example: api.Tokens) -> list[int]:
    starts = (example.in_answer[1:] & ~example.in_answer[:-1]).nonzero()[0] + 1
    return list(example.ids[: starts[-1] if len(starts) else 1].tolist())


def _size_of(rows: Sequence[Any]) -> api.BatchSize:
    sequences = [one.sequences[0] for row in rows for one in row]
    labelled = sum(int(one.in_answer[1:].sum()) for one in sequences)
    return api.BatchSize(labelled, sum(len(one.ids) for one in sequences), labelled)
