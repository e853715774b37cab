"""Each step samples a group of answers to each prompt, and moves toward those that score above their group's mean."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from itertools import compress, groupby, islice, zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple

from trainer_core import api
from trainer_core.tasks.grpo import maths
from trainer_core.tasks.grpo.advantages import advantages_of, mean
from trainer_core.tasks.grpo.causes import RewardsSeen
from trainer_core.tasks.grpo.episodes import Asked, Player, Stretch, Transcript
from trainer_core.tasks.grpo.options import GrpoOptions
from trainer_core.tasks.grpo.reporting import Scored, metrics_of, written_out
from trainer_core.tasks.grpo.rewards import KEY, EnvironmentReward, Group, Reward, reward_for

if TYPE_CHECKING:
    from torch import nn

_MOST_SHOWN = 32
_LEAST_RATIO, _HIGHEST_RATIO = 0.5, 5.0  # of a token's probability in training to that in another sampler

_Outcome = tuple[api.Prompt, Scored, float | None, float]
"""An answer's prompt, the answer itself, its total reward and its advantage."""


class Answer(NamedTuple):
    """A generated answer with its prompt, as a row to train on."""

    prompt: Sequence[int]
    ids: Sequence[int]
    advantage: float = 0.0
    share: float = 1.0
    """The weight of each of the answer's tokens in the loss."""
    width: int = 0
    """The length by which the rows are sorted into micro-batches."""
    given: Sequence[int] = ()
    """The places in `ids` of tool results and replies."""
    log_probs: Sequence[float] | None = None
    """Those of the generated tokens, if they came from another sampler."""


class Grpo(api.PromptTask):
    Options = GrpoOptions
    options: GrpoOptions
    learning_rates = {"tuned": 2e-6, "adapted": 2e-4}
    uses_dropout = False
    shares_prompts = True
    takes_images = True
    main_scores = ("reward", "exact_match", "score", "answer_length")

    def __init__(self, recipe: Any, options: GrpoOptions) -> None:
        super().__init__(recipe, options)
        self.needs_reference = options.beta > 0
        self.length_of = lambda answer: answer.width
        keys = {"group", "max_new_tokens", "temperature", "answers_at_once", "gather"}
        longest = recipe.data.seq_len if options.has_episodes else None
        self.sampling = api.Sampling(
            **options.model_dump(include=keys), max_length=longest, continues=options.has_episodes
        )
        self._patience = api.seconds_in(recipe.train.hang_timeout)
        self._seconds = api.seconds_in(options.reward_timeout) if options.reward_timeout else self._patience / 6
        self._scorer = api.Scorer(self._seconds)
        self._listed = [reward_for(one, self, self._scorer) for one in options.rewards]
        self._player = Player(self, self._seconds) if options.has_episodes else None
        self._has_warned, self._seen = False, RewardsSeen()
        if any(reward.is_math for reward in options.rewards):
            self.is_correct = maths.is_correct

    @cached_property
    def _rewards(self) -> list[Reward]:
        if self._player is None or not self._player.offer.has_reward:
            return self._listed
        return [*self._listed, EnvironmentReward(self, self._scorer, self._player)]

    @property
    def row_format(self) -> Any:
        """The prompts' format. If `math` is the only reward, a row that it cannot grade is a bad row."""
        row_format: Any = super().row_format
        if self._player:
            row_format = replace(row_format, tools=json.dumps(self._player.offer.schemas))
        if {one.options.source for one in self._rewards if one.options.weight} != {"math"}:
            return row_format
        check = f"{maths.__name__}:{maths.why_ungradable.__name__}"
        return replace(row_format, row_check=check, row_check_version=maths.grader_version())

    def why_no_images(self) -> str | None:
        if self._player:
            return "episodes with tools or an environment have only text"
        if any(reward.companions() for reward in self._listed):
            return "a reward model reads only text, and would judge answers without their images"
        return None

    def check(self) -> Iterator[api.Problem]:
        yield from super().check()
        yield from (api.Problem(fault, KEY) for reward in self._rewards for fault in reward.check())
        if not self._rewards:
            cause = f"{self.options.environment} has no `get_reward`" if self.options.environment else "is required"
            yield api.Problem(f"{cause}; name a function as file.py:function, a reward model's folder, or math", KEY)
        limits = {"reward_timeout": self._seconds, "tool_timeout": self._player.tool_seconds if self._player else 0}
        for key in (key for key, seconds in limits.items() if 3 * seconds > self._patience):
            message = "is over a third of train.hang_timeout, which would end the job before it could save"
            yield api.Problem(f"{message}; raise train.hang_timeout", f"tasks.grpo.{key}")
        for key in ("max_turns", "tool_timeout", "max_result_length", "response_template") if not self._player else ():
            if getattr(self.options, key) != type(self.options).model_fields[key].default:
                yield api.Problem("applies only with `tools` or an `environment`; remove it", f"tasks.grpo.{key}")

    def datasets(self) -> api.Datasets:
        with closing(self):
            datasets = super().datasets()
            lines = [self._player.summary()] if self._player else []
            faults = [api.Problem(fault, KEY) for reward in self._rewards for fault in reward.check_against_data()]
        if faults:
            raise api.UserError(*faults)
        options = self.options
        line = f"{options.group} answers are sampled for each prompt, with max_new_tokens={options.max_new_tokens}"
        return replace(datasets, summary=[*datasets.summary, line, *lines])

    def companions(self) -> dict[str, api.Companion]:
        judges = {name: one for reward in self._listed for name, one in reward.companions().items()}
        return {**super().companions(), **judges}

    def close(self) -> None:
        self._scorer.close()
        maths.close_grader()
        if self._player:
            self._player.tools.close()

    def questions(self, split: str, most: int) -> Sequence[api.Question]:
        if self._player:
            cause = "eval.generate and --generate write a single turn and call no tools"
            raise api.UserError(f"{cause}; leave them out, since validation already plays whole episodes")
        return super().questions(split, most)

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
        outcomes = [
            (prompt, one, total, advantage)
            for prompt, *lists in zip(prompts, groups, totals, advantages, strict=True)
            for one, total, advantage in zip(*lists, strict=True)
        ]
        answers, size = self._weighted(outcomes)
        metrics: dict[str, Any] = logged | metrics_of(groups, totals, [one.options.label for one in self._rewards])
        if turn.split != "train":  # the loss itself is near 0 however good the model is
            is_scored = not math.isnan(metrics["reward"])  # a NaN would be taken for a run that has diverged
            metrics = {"loss": -metrics["reward"] if is_scored else None} | metrics
        else:
            self._seen.add(totals, any(one.sample.stopped for group in groups for one in group))
        most = min(self.options.group, _MOST_SHOWN) if turn.split == "train" else _MOST_SHOWN
        shown = [self._shown(*one) | api.shown_images(one[0].ids, turn.split != "train") for one in outcomes[:most]]
        # With no advantage, only the KL term is left, and it pulls toward the model that the run started from.
        has_signal = any(one.advantage for one in answers if one.share)
        return api.Rollout(rows=answers, size=size, metrics=metrics, answers=shown, has_signal=has_signal)

    def collate(self, rows: Sequence[Any]) -> api.Batch:
        """Builds a batch of answers. A prompt's row, as `trainer plan` passes it, gets a dummy answer of full
        length."""
        import torch

        longest = [0] * self.options.max_new_tokens
        answers = [row if isinstance(row, Answer) else Answer(self.prompt_of(row).ids, longest) for row in rows]
        advantages, shares = torch.tensor([[one.advantage, one.share] for one in answers]).T
        batch = dict(self.batch_of([(one.prompt, one.ids) for one in answers], [one.given for one in answers]))
        if any(one.log_probs is not None for one in answers):
            batch["sampled"] = torch.full(batch["labels"].shape, math.nan)
            for row, one in ((row, one) for row, one in enumerate(answers) if one.log_probs is not None):
                places = sorted({*range(len(one.ids))} - {*one.given})
                batch["sampled"][row, [len(one.prompt) - 1 + at for at in places]] = torch.tensor(one.log_probs)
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
        if "sampled" in batch:
            importance = (-now.detach() - batch["sampled"]).nan_to_num(0.0).exp()
            each = each * importance.where((importance >= _LEAST_RATIO) & (importance <= _HIGHEST_RATIO), 0)
        if beta:
            kl = ((now - before).expm1() - (now - before)) * ratio
            each, metrics = each + beta * kl, {"kl": kl.detach().sum()}
        return api.Output((each * is_label * batch["shares"][:, None]).sum(), metrics)

    def _answered(self, prompts: Sequence[api.Prompt], turn: api.Turn) -> tuple[list[list[Scored]], dict[str, float]]:
        """Returns each prompt's group of scored answers, and the means of the metrics that the rewards logged."""
        count = self.options.group if turn.split == "train" else self.options.eval_group
        # Held-out answers take the same random numbers at every step, which makes steps easier to compare.
        when = turn.step if turn.split == "train" else "held out"

        def seeds_of(place: int) -> list[int]:
            parts = self.recipe.seed, "answer", when, turn.numbers[place]
            return [api.derive_seed(*parts, member) for member in range(count)]

        # Batches of similar lengths need less padding.
        order = sorted(range(len(prompts)), key=lambda place: -len(prompts[place].ids))
        shares = turn.share(len(prompts), replace(self.sampling, group=count).prompts_at_once)
        batches = [
            [(turn.numbers[at], prompts[at], seeds_of(at)) for at in order[one.start : one.stop]] for one in shares
        ]
        scored, logged = dict[int, list[Scored]](), defaultdict[str, list[float]](list)
        for own in self._played(batches, turn) if self._player else [self._written(batches, turn)]:
            scored |= self._scored(own, turn, logged)
        return [scored[number] for number in turn.numbers], {name: mean(logged[name]) for name in sorted(logged)}

    def _written(self, batches: Sequence[Sequence[Asked]], turn: api.Turn) -> list[list[Group]]:
        written = self.sample([[(prompt.ids, seeds) for _, prompt, seeds in batch] for batch in batches], turn)
        return [
            [
                Group(number, prompt, samples, [*map(self._text, samples)], self._asked(prompt))
                for (number, prompt, _), samples in zip(*pair, strict=True)
            ]
            for pair in zip(batches, written, strict=True)
        ]

    def _played(self, batches: Sequence[Sequence[Asked]], turn: api.Turn) -> Iterator[list[list[Group]]]:
        """Yields one batch at a time, since it must be scored before the next one takes over its environments."""
        assert self._player is not None
        for _, batch in zip_longest(range(max(turn.pooled(batches.__len__))), batches, fillvalue=()):
            groups = [
                Group(own[0].row, own[0].prompt, [one.sample for one in own], [one.text for one in own], "", own)
                for own in self._player.play(batch, self.sample, turn)
            ]
            yield [groups] if groups else []

    def _scored(
        self, batches: Sequence[Sequence[Group]], turn: api.Turn, logged: dict[str, list[float]]
    ) -> dict[int, list[Scored]]:
        """Returns all replicas' groups by their rows' numbers, and adds to what the rewards have `logged`."""
        own = [group for batch in batches for group in batch]
        for reward in self._rewards:
            reward.prepare(own, turn)

        def score() -> dict[str, Any]:
            return dict(zip(requests, (one for batch in batches for one in self._rewarded(batch, turn)), strict=True))

        def described() -> list[Any]:
            found = []
            for group in own:
                members = zip_longest(group.samples, group.texts, group.episodes)
                for member, (sample, text, episode) in enumerate(members):
                    correct = self._judged(group, text, sample.stopped)
                    found.append((group.number, member, sample, episode and episode.transcript, correct))
            return found

        answers = ((group.number, *one) for group in own for one in enumerate(group.samples))
        requests = {_key(number, member): api.derive_seed(*one.ids) for number, member, one in answers}
        results = turn.recorded(requests, score, can_repeat=not self.options.environment)
        groups = defaultdict(list)
        for number, member, sample, transcript, correct in (one for theirs in turn.pooled(described) for one in theirs):
            found = results[_key(number, member)]
            transcript = transcript and Transcript([Stretch(*one) for one in transcript[0]], *transcript[1:])
            groups[number].append(Scored(api.Sample(*sample), transcript, correct, found["rewards"], found["extras"]))
            for name, value in found["metrics"]:
                logged[name].append(value)
        return groups

    def _rewarded(self, groups: Sequence[Group], turn: api.Turn) -> Iterator[dict[str, Any]]:
        """Yields each answer's rewards. The first also carries the metrics that they logged for the batch."""
        if self._player and self.options.environment and any(one.is_function for one in self.options.rewards):
            copies = iter(self._player.copies([one for group in groups for one in group.episodes], turn))
            groups = [replace(group, environments=[*islice(copies, len(group.episodes))]) for group in groups]
        found = [reward.scores(groups, turn) for reward in self._rewards]
        extras = {name: values for scores in found for name, values in scores.extras.items()}
        metrics = [(name, value) for one in found for name, values in one.metrics.items() for value in values]
        for at, rewards in enumerate(zip(*(one.values for one in found), strict=True)):
            own = {key: values[at] for key, values in extras.items() if at < len(values)}
            yield {"rewards": rewards, "extras": own, "metrics": [] if at else metrics}

    def _judged(self, group: Group, answer: str, stopped: bool) -> bool:
        """Returns whether the answer is correct, by the same rule that `eval.generate` uses."""
        is_correct, expected = self.is_correct or api.is_exact_match, group.prompt.solution
        return bool(expected and is_correct(prompt=group.asked, answer=answer, expected=expected, stopped=stopped))

    def _text(self, sample: api.Sample) -> str:
        return self.text_of(sample.ids[:-1] if sample.stopped else sample.ids)

    def _asked(self, prompt: api.Prompt) -> str:
        assert self.tokenizer is not None
        return api.prompt_text(prompt.ids, self.tokenizer.decode)

    def _total(self, rewards: Sequence[float | None]) -> float | None:
        pairs = zip(self._rewards, rewards, strict=True)
        weighed = [one.options.weight * value for one, value in pairs if value is not None]
        return sum(weighed) if weighed else None

    def _warn_of_unscored(self, prompts: Sequence[api.Prompt], totals: Sequence[Sequence[float | None]]) -> None:
        places = [prompt.place for prompt, group in zip(prompts, totals, strict=True) if None in group]
        if places and not self._has_warned:
            self._has_warned = True
            api.warn(
                f"{places[0]}: no reward applies to an answer. "
                "Such answers get an advantage of 0, and their share is logged as `unscored`"
            )

    def _weighted(self, outcomes: Sequence[_Outcome]) -> tuple[list[Answer], api.BatchSize]:
        options, samples = self.options, [one.sample for _, one, _, _ in outcomes]
        is_counted = [sample.stopped or not options.mask_cut_off for sample in samples]
        weight = sum(len(sample.ids) for sample in compress(samples, is_counted))
        rows, needed = list[Answer](), list[Answer]()
        for (prompt, one, _, advantage), counts in zip(outcomes, is_counted, strict=True):
            lengths = {"grpo": len(one.sample.ids), "dr_grpo": options.max_new_tokens}
            share = weight / (len(outcomes) * lengths[options.loss]) if options.loss in lengths else 1.0
            own = [row._replace(advantage=advantage, share=share) for row in _rows_of(prompt, one)]
            # With no advantage and no KL term, an answer has no loss and no gradient, and needs no pass.
            needed += own if counts and (advantage or options.beta) else []
            rows += own
        tokens = sum(len(one.prompt) + len(one.ids) for one in rows)
        written = sum(len(sample.ids) for sample in samples)
        return self._in_order(needed or [rows[0]._replace(share=0.0)]), api.BatchSize(weight, tokens, written)

    def _in_order(self, answers: Sequence[Answer]) -> list[Answer]:
        """Gives the answers their widths. Those that share a prompt get the same, and so stay together."""
        sized = [one._replace(width=len(one.prompt) + len(one.ids)) for one in answers]
        if self.recipe.train.exact:
            return sized
        groups = (sorted(group, key=lambda one: -one.width) for _, group in groupby(sized, lambda one: one.prompt))
        return [one._replace(width=group[0].width) for group in groups for one in group]

    def _shown(self, prompt: api.Prompt, one: Scored, total: float | None, advantage: float) -> dict[str, Any]:
        shown = one.extras | {
            "prompt": self._asked(prompt),
            "expected": prompt.solution or "",
            "answer": self._text(one.sample),
            "stopped": one.sample.stopped,
            "correct": one.correct if prompt.solution else None,
            "reward": total,
            "advantage": advantage,
        }
        if (episode := one.transcript) is None:
            return shown
        asked = self._asked(replace(prompt, ids=episode.stretches[0].prompt))
        return shown | {
            "prompt": asked,
            "answer": written_out(episode.messages),
            "messages": episode.messages,
            "unfinished": episode.is_unfinished,
        }


def _key(row: int, member: int) -> str:
    return f"row {row}, answer {member + 1}, rewards"


def _rows_of(prompt: api.Prompt, scored: Scored) -> Iterator[Answer]:
    sample = scored.sample
    if sample.log_probs is not None and len(sample.log_probs) != len(sample.ids):
        raise api.RunError("the sampler returned `log_probs` of another length than `ids`; give one for each token")
    logs = iter(sample.log_probs or ())
    for one in scored.transcript.stretches if scored.transcript else [Stretch(prompt.ids, sample.ids, [])]:
        own = None if sample.log_probs is None else [*islice(logs, len(one.ids) - len(one.given))]
        yield Answer(one.prompt, one.ids, given=one.given, log_probs=own)
