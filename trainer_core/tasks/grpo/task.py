"""Each step samples a group of answers to each prompt, and moves toward those that score above their group's mean."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import groupby, islice
from typing import TYPE_CHECKING, Any, NamedTuple

from trainer_core import api
from trainer_core.tasks.grpo import maths
from trainer_core.tasks.grpo.advantages import advantages_of, is_flat, mean, spread
from trainer_core.tasks.grpo.causes import RewardsSeen
from trainer_core.tasks.grpo.options import GrpoOptions
from trainer_core.tasks.grpo.rewards import KEY, Group, reward_for

if TYPE_CHECKING:
    from torch import nn

_MOST_SHOWN = 32


class Answer(NamedTuple):
    """A generated answer with its prompt, as a row to train on."""

    prompt: Sequence[int]
    ids: Sequence[int]
    advantage: float = 0.0
    share: float = 1.0
    """The weight of each of the answer's tokens in the loss."""
    width: int = 0
    """The length by which the rows are sorted into micro-batches."""


class Scored(NamedTuple):
    """An answer with its rewards, in the form that the ranks exchange."""

    sample: api.Sample
    correct: bool
    rewards: list[float | None]
    extras: dict[str, str]


class Grpo(api.PromptTask):
    Options = GrpoOptions
    options: GrpoOptions
    learning_rates = {"tuned": 2e-6, "adapted": 2e-4}
    uses_dropout = False
    main_scores = ("reward", "exact_match", "score", "answer_length")

    def __init__(self, recipe: Any, options: GrpoOptions) -> None:
        super().__init__(recipe, options)
        self.needs_reference = options.beta > 0
        self.length_of = lambda answer: answer.width
        keys = {"group", "max_new_tokens", "temperature", "answers_at_once", "gather"}
        self.sampling = api.Sampling(**options.model_dump(include=keys))
        self._patience = api.seconds_in(recipe.train.hang_timeout)
        self._seconds = api.seconds_in(options.reward_timeout) if options.reward_timeout else self._patience / 6
        self._scorer = api.Scorer(self._seconds)
        self._rewards = [reward_for(one, self, self._scorer) for one in options.rewards]
        self._has_warned, self._seen = False, RewardsSeen()
        if any(reward.is_math for reward in options.rewards):
            self.is_correct = maths.is_correct

    @property
    def row_format(self) -> Any:
        """The prompts' format. If `math` is the only reward, a row that it cannot grade is a bad row."""
        row_format: Any = super().row_format
        if {one.source for one in self.options.rewards if one.weight} != {"math"}:
            return row_format
        check = f"{maths.__name__}:{maths.why_ungradable.__name__}"
        return replace(row_format, row_check=check, row_check_version=maths.grader_version())

    def check(self) -> Iterator[api.Problem]:
        yield from super().check()
        yield from (api.Problem(fault, KEY) for reward in self._rewards for fault in reward.check())
        if 3 * self._seconds > self._patience:
            message = (
                "is over a third of train.hang_timeout, which would end the job before it could save; "
                "raise train.hang_timeout"
            )
            yield api.Problem(message, "tasks.grpo.reward_timeout")

    def datasets(self) -> api.Datasets:
        with closing(self):
            datasets = super().datasets()
            faults = [api.Problem(fault, KEY) for reward in self._rewards for fault in reward.check_against_data()]
        if faults:
            raise api.UserError(*faults)
        options = self.options
        line = f"{options.group} answers are sampled for each prompt, with max_new_tokens={options.max_new_tokens}"
        return replace(datasets, summary=[*datasets.summary, line])

    def companions(self) -> dict[str, api.Companion]:
        judges = {name: one for reward in self._rewards for name, one in reward.companions().items()}
        return {**super().companions(), **judges}

    def close(self) -> None:
        self._scorer.close()
        maths.close_grader()

    def why_no_gradient(self) -> str:
        return self._seen.cause(self.options) or super().why_no_gradient()

    def sample(self, batches: Sequence[Sequence[tuple[Sequence[int], Sequence[int]]]], turn: api.Turn) -> Any:
        """Generates answers with `Turn.sample`. Override it to use an inference server, after sending
        `turn.weights()`."""
        return turn.sample(batches, self.served_stops(), self.sampling)

    def roll_out(self, rows: Sequence[Any], turn: api.Turn) -> api.Rollout:
        prompts = [self.prompt_of(row) for row in rows]
        groups, logged = self._answered(prompts, turn)
        totals = [[self._total(one.rewards) for one in group] for group in groups]
        self._warn_of_unscored(prompts, totals)
        advantages = advantages_of(totals, self.options.scale_rewards)
        answers, size = self._weighed(prompts, groups, advantages)
        metrics: dict[str, Any] = logged | self._metrics(groups, totals)
        if turn.split != "train":  # the loss itself is near 0 however good the model is
            is_scored = not math.isnan(metrics["reward"])  # a NaN would be taken for a run that has diverged
            metrics = {"loss": -metrics["reward"] if is_scored else None} | metrics
        else:
            self._seen.add(totals, any(one.sample.stopped for group in groups for one in group))
        shown = (
            self._shown(prompt, *one)
            for prompt, *lists in zip(prompts, groups, totals, advantages, strict=True)
            for one in zip(*lists, strict=True)
        )
        most = min(self.options.group, _MOST_SHOWN) if turn.split == "train" else _MOST_SHOWN
        # With no advantage, only the KL term is left, and it pulls toward the model that the run started from.
        has_signal = any(one.advantage for one in answers if one.share)
        return api.Rollout(
            rows=answers, size=size, metrics=metrics, answers=[*islice(shown, most)], has_signal=has_signal
        )

    def collate(self, rows: Sequence[Any]) -> api.Batch:
        """Builds a batch of answers. A prompt's row, as `trainer plan` passes it, gets a dummy answer of full
        length."""
        import torch

        longest = [0] * self.options.max_new_tokens
        answers = [row if isinstance(row, Answer) else Answer(self.prompt_of(row).ids, longest) for row in rows]
        advantages, shares = torch.tensor([[one.advantage, one.share] for one in answers]).T
        batch = self.batch_of([(one.prompt, one.ids) for one in answers])
        if isinstance(rows[0], Answer):  # the plan's dummy prompts are all alike, and real ones need not be
            batch = self.sharing_prompts(batch)
        return {**batch, "advantages": advantages.contiguous(), "shares": shares.contiguous()}

    def loss(self, model: nn.Module, batch: api.Batch) -> api.Output:
        beta, temperature, metrics = self.options.beta, self.options.temperature, {}
        # The distribution that the answers were drawn from, in which ids with no token have no share.
        among = self.vocabulary.ids_below(self.config.get_text_config().vocab_size, batch["labels"].device)
        if beta:
            with api.reference_of(model) as reference:
                before = api.token_losses(reference, batch, temperature, among)
        now, is_label = api.token_losses(model, batch, temperature, among), batch["labels"] != api.NO_LABEL
        # The answers come from these very weights, so the ratio is 1 and clipping it would change nothing.
        ratio = (now.detach() - now).exp()
        each = -batch["advantages"][:, None] * ratio
        if beta:
            kl = ((now - before).expm1() - (now - before)) * ratio
            each, metrics = each + beta * kl, {"kl": kl.detach().sum()}
        return api.Output((each * is_label * batch["shares"][:, None]).sum(), metrics)

    def _answered(self, prompts: Sequence[api.Prompt], turn: api.Turn) -> tuple[list[list[Scored]], dict[str, float]]:
        """Returns each prompt's group of scored answers, and the means of the metrics that the rewards logged."""
        count = self.options.group if turn.split == "train" else self.options.eval_group
        # Held-out answers take the same random numbers at every step, which makes steps easier to compare.
        when = turn.step if turn.split == "train" else "held out"

        def seeded(place: int) -> tuple[list[int], list[int]]:
            parts = self.recipe.seed, "answer", when, turn.numbers[place]
            return prompts[place].ids, [api.derive_seed(*parts, member) for member in range(count)]

        # Batches of similar lengths need less padding.
        order = sorted(range(len(prompts)), key=lambda place: -len(prompts[place].ids))
        shares = turn.share(len(prompts), replace(self.sampling, group=count).prompts_at_once)
        batches = [[order[at] for at in share] for share in shares]
        written = self.sample([[seeded(place) for place in batch] for batch in batches], turn)
        own = [
            [self._group(turn.numbers[place], prompts[place], samples) for place, samples in zip(*pair, strict=True)]
            for pair in zip(batches, written, strict=True)
        ]
        for reward in self._rewards:
            reward.prepare([group for batch in own for group in batch], turn)

        def score() -> list[Any]:
            return [self._scored(*pair, turn) for pair in zip(batches, own, strict=True)]

        groups: list[list[Scored]] = [[] for _ in prompts]
        logged = defaultdict(list)
        for answers, metrics in (batch for replica in turn.pooled(score) for batch in replica):
            for place, sample, *rest in answers:
                groups[place].append(Scored(api.Sample(*sample), *rest))
            for name, value in metrics:
                logged[name].append(value)
        return groups, {name: mean(values) for name, values in sorted(logged.items())}

    def _group(self, number: int, prompt: api.Prompt, samples: Sequence[api.Sample]) -> Group:
        return Group(number, prompt, samples, [*map(self._text, samples)], self._asked(prompt))

    def _scored(
        self, places: Sequence[int], groups: Sequence[Group], turn: api.Turn
    ) -> tuple[list[Any], list[tuple[str, float]]]:
        found = [reward.scores(groups, turn) for reward in self._rewards]
        extras = {name: values for scores in found for name, values in scores.extras.items()}
        each = (
            (place, sample, self._judged(group, text, sample.stopped))
            for place, group in zip(places, groups, strict=True)
            for sample, text in zip(group.samples, group.texts, strict=True)
        )
        answers = [
            [*judged, [one.values[at] for one in found], {key: own[at] for key, own in extras.items() if at < len(own)}]
            for at, judged in enumerate(each)
        ]
        return answers, [(name, value) for one in found for name, values in one.metrics.items() for value in values]

    def _judged(self, group: Group, answer: str, stopped: bool) -> bool:
        """Returns whether the answer is correct, by the same rule that `eval.generate` uses."""
        is_correct, expected = self.is_correct or api.is_exact_match, group.prompt.solution
        return bool(expected and is_correct(prompt=group.asked, answer=answer, expected=expected, stopped=stopped))

    def _text(self, sample: api.Sample) -> str:
        return self.text_of(sample.ids[:-1] if sample.stopped else sample.ids)

    def _asked(self, prompt: api.Prompt) -> str:
        assert self.tokenizer is not None
        return self.tokenizer.decode(prompt.ids)

    def _total(self, rewards: Sequence[float | None]) -> float | None:
        weighed = [
            one.weight * value for one, value in zip(self.options.rewards, rewards, strict=True) if value is not None
        ]
        return sum(weighed) if weighed else None

    def _warn_of_unscored(self, prompts: Sequence[api.Prompt], totals: Sequence[Sequence[float | None]]) -> None:
        places = [prompt.place for prompt, group in zip(prompts, totals, strict=True) if None in group]
        if places and not self._has_warned:
            self._has_warned = True
            api.warn(
                f"{places[0]}: no reward applies to an answer. "
                "Such answers get an advantage of 0, and their share is logged as `unscored`"
            )

    def _weighed(
        self, prompts: Sequence[api.Prompt], groups: Sequence[Sequence[Scored]], advantages: Sequence[Sequence[float]]
    ) -> tuple[list[Answer], api.BatchSize]:
        options = self.options
        every = [
            (Answer(prompt.ids, one.sample.ids, advantage), one.sample.stopped or not options.mask_cut_off)
            for prompt, *lists in zip(prompts, groups, advantages, strict=True)
            for one, advantage in zip(*lists, strict=True)
        ]
        weight, written = sum(len(one.ids) for one, counts in every if counts), sum(len(one.ids) for one, _ in every)

        def share(answer: Answer) -> float:
            lengths = {"grpo": len(answer.ids), "dr_grpo": options.max_new_tokens}
            return weight / (len(every) * lengths[options.loss]) if options.loss in lengths else 1.0

        # With no advantage and no KL term, an answer has no loss and no gradient, and needs no pass.
        needed = [one._replace(share=share(one)) for one, counts in every if counts and (one.advantage or options.beta)]
        size = api.BatchSize(weight, written + sum(len(one.prompt) for one, _ in every), written)
        return self._in_order(needed or [every[0][0]._replace(share=0.0)]), size

    def _in_order(self, answers: Sequence[Answer]) -> list[Answer]:
        """Gives the answers their widths. Those that share a prompt get the same, and so stay together."""
        sized = [one._replace(width=len(one.prompt) + len(one.ids)) for one in answers]
        if self.recipe.train.exact:
            return sized
        groups = (sorted(group, key=lambda one: -one.width) for _, group in groupby(sized, lambda one: one.prompt))
        return [one._replace(width=group[0].width) for group in groups for one in group]

    def _metrics(
        self, groups: Sequence[Sequence[Scored]], totals: Sequence[Sequence[float | None]]
    ) -> dict[str, float]:
        answers, rewards = [one for group in groups for one in group], [total for group in totals for total in group]
        tokens = sum(len(one.sample.ids) for one in answers)
        metrics = {"reward": mean(rewards), "reward_std": spread(rewards)}
        for number, reward in enumerate(self.options.rewards):
            metrics[f"reward/{reward.label}"] = mean(one.rewards[number] for one in answers)
        if len(groups[0]) > 1:
            metrics["flat_groups"] = mean(map(is_flat, totals))
        if None in rewards:
            metrics["unscored"] = rewards.count(None) / len(rewards)
        return metrics | {
            "answer_length": tokens / len(answers),
            "cut_off": mean(not one.sample.stopped for one in answers),
            "entropy": mean(one.sample.entropy for one in answers) * len(answers) / tokens,
        }

    def _shown(self, prompt: api.Prompt, one: Scored, total: float | None, advantage: float) -> dict[str, Any]:
        return one.extras | {
            "prompt": self._asked(prompt),
            "expected": prompt.solution or "",
            "answer": self._text(one.sample),
            "stopped": one.sample.stopped,
            "correct": one.correct if prompt.solution else None,
            "reward": total,
            "advantage": advantage,
        }
