"""The kinds of reward: a function, `math`, a model and an environment. Each scores groups, and names a failing row."""

from __future__ import annotations

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from trainer_core import api
from trainer_core.tasks.grpo import maths
from trainer_core.tasks.grpo.episodes import Episode, Player
from trainer_core.tasks.grpo.faults import fault_on
from trainer_core.tasks.grpo.options import RewardOptions
from trainer_core.tasks.reward import SETTINGS_FILE, SETTINGS_VERSION, scores_of

KEY = "tasks.grpo.rewards"
_OUR_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
_ANSWERS_AT_ONCE = 8


@dataclass(frozen=True)
class Group:
    number: int
    """The number of the prompt's row."""
    prompt: api.Prompt
    samples: Sequence[api.Sample]
    texts: Sequence[str]
    """Each answer's text, which in an episode is that of the last turn."""
    asked: str = ""
    """The prompt as the model read it, which may have begun the reasoning or the answer."""
    episodes: Sequence[Episode] = ()
    environments: Sequence[object] = ()
    """A copy of each episode's environment, for reward functions."""

    def for_functions(self) -> Iterator[tuple[Any, Any, list[int]]]:
        """Yields each answer's prompt, completion and ids, as TRL gives them."""
        for one in self.episodes:
            *earlier, last = cast(list[Any], one.prompt.given)
            ids = [token for stretch in one.stretches for token in stretch.ids]
            yield [*earlier, last | {"content": last["content"] + one.addition}], one.messages, ids
        for sample, text in () if self.episodes else zip(self.samples, self.texts, strict=True):
            yield self.prompt.given, _completion(self.prompt, text), sample.ids


def reward_for(options: RewardOptions, task: api.PromptTask, scorer: api.Scorer) -> Reward:
    kind = _Function if options.is_function else _Math if options.is_math else _Model
    return kind(options, task, scorer)


class Reward(ABC):
    def __init__(self, options: RewardOptions, task: api.PromptTask, scorer: api.Scorer) -> None:
        self.options, self._task, self._scorer = options, task, scorer

    @abstractmethod
    def check(self) -> Iterator[str]:
        """Yields the problems that can be found quickly, without reading the data."""

    def check_against_data(self) -> Iterator[str]:
        return iter(())

    def companions(self) -> dict[str, api.Companion]:
        return {}

    def prepare(self, groups: Sequence[Group], turn: api.Turn) -> None:  # noqa: B027
        """Every rank calls this with all of its replica's groups. One rank of the replica then asks for `scores`."""

    def scores(self, groups: Sequence[Group], turn: api.Turn) -> api.Scores:
        found = self._scores(groups, turn)
        owners = (group for group in groups for _ in group.samples)
        for group, reward in zip(owners, found.values, strict=True):
            if reward is not None and not math.isfinite(reward):
                raise self._fault(f"returned {reward}", [group], turn, "return a number, or None where none applies")
        return found

    @abstractmethod
    def _scores(self, groups: Sequence[Group], turn: api.Turn) -> api.Scores: ...

    def _fault(self, cause: object, groups: Sequence[Group], turn: api.Turn, fix: str) -> api.RunError:
        rows = [(group.number, group.prompt) for group in groups]
        return fault_on(rows, turn, f"the reward {self.options.source} {cause}; {fix}")


class _Function(Reward):
    def check(self) -> Iterator[str]:
        file, _ = api.file_and_name(self.options.source)
        if not file.is_file():
            yield f"there is no file {file}; check the path"

    def check_against_data(self) -> Iterator[str]:
        more = ["environments"] if self._task.options.environment else []
        try:
            self._scorer.check(self.options.source, [*_OUR_ARGUMENTS, *self._columns, *more])
        except api.CallFailed as failure:
            hint = ", or add such a column to the data" if "missing" in str(failure) else ""
            yield f"{self.options.source} {failure}{hint}"

    def _scores(self, groups: Sequence[Group], turn: api.Turn) -> api.Scores:
        try:
            return self._called(groups, turn)
        except api.CallFailed as failure:
            cause, blamed = failure, groups
        for group in groups if len(groups) > 1 else ():
            try:
                self._called([group], turn)
            except api.CallFailed as failure:
                cause, blamed = failure, [group]
                break
        fix = "fix it, or raise tasks.grpo.reward_timeout" if isinstance(cause, api.CallTimedOut) else "fix it"
        if "'list'" in str(cause) and not isinstance(_completion(blamed[0].prompt, ""), str):
            fix += '. For a chat, a completion is a list of one message, whose text is completion[0]["content"]'
        raise self._fault(cause, blamed, turn, fix)

    def _called(self, groups: Sequence[Group], turn: api.Turn) -> api.Scores:
        rows = [group.prompt.columns for group in groups for _ in group.samples]
        arguments = {name: [row.get(name) for row in rows] for name in self._columns}
        each = zip(*(one for group in groups for one in group.for_functions()), strict=True)
        arguments |= dict(zip(("prompts", "completions", "completion_ids"), map(list, each), strict=True))
        if self._task.options.environment:
            arguments["environments"] = [one for group in groups for one in group.environments]
        state = SimpleNamespace(global_step=turn.step - (turn.split == "train"), max_steps=turn.steps)
        seed = api.derive_seed(self._task.recipe.seed, "reward", turn.split, groups[0].number)
        return self._scorer.score_batch(self.options.source, arguments | {"trainer_state": state}, seed)

    @property
    def _columns(self) -> list[str]:
        return [name for name in self._task.columns if name not in ("prompt", "completion", *_OUR_ARGUMENTS)]


class _Math(Reward):
    def check(self) -> Iterator[str]:
        if find_spec("math_verify") is None:
            yield f"the math reward needs math-verify; {api.how_to_install('math-verify')}"

    def check_against_data(self) -> Iterator[str]:
        if not {"solution", "answer"} & set(self._task.columns):
            yield "the math reward needs the column `answer` or `solution`; add one, as data.transform can"

    def _scores(self, groups: Sequence[Group], turn: api.Turn) -> api.Scores:
        rewards: list[float | None] = []
        for group in groups:
            expected, answers = group.prompt.solution or "", zip(group.texts, group.samples, strict=True)
            try:
                verdicts = [maths.grade(expected, text, group.asked, sample.stopped) for text, sample in answers]
            except api.CallFailed as failure:
                raise self._fault(failure, [group], turn, "fix or remove the row") from None
            rewards += [None if verdict is None else float(verdict) for verdict in verdicts]
        return api.Scores(rewards)


class EnvironmentReward(Reward):
    def __init__(self, task: api.PromptTask, scorer: api.Scorer, player: Player) -> None:
        super().__init__(RewardOptions(source=task.options.environment), task, scorer)
        self._player = player

    def check(self) -> Iterator[str]:
        if any(one.label == self.options.label for one in self._task.options.rewards):
            yield f"a reward has the environment's name, {self.options.label}; write it as {{source: ..., name: ...}}"

    def _scores(self, groups: Sequence[Group], turn: api.Turn) -> api.Scores:
        asking = [(one, None) for group in groups for one in group.episodes]
        return api.Scores(self._player.ask("get_reward", asking, turn))


class _Model(Reward):
    """A reward model. It is a companion, so every rank takes part in its forward passes."""

    def __init__(self, options: RewardOptions, task: api.PromptTask, scorer: api.Scorer) -> None:
        super().__init__(options, task, scorer)
        self._name = f"reward_{task.options.rewards.index(options)}"
        self._found: dict[int, list[float]] = {}
        self._unreadable: api.RunError | None = None

    def check(self) -> Iterator[str]:
        if not any((self._folder / name).is_file() for name in ("config.json", "adapter_config.json")):
            yield f"{self.options.source} is not a model's folder; name one, or write file.py:function, or math"
        elif self._settings is None:
            config = self._json("config.json") or {}
            labels = len(config.get("id2label") or [0] * config.get("num_labels", 2))
            if "ForSequenceClassification" not in str(config.get("architectures")) or labels != 1:
                yield f"{self._folder} does not give one score; name the `model` folder of a reward run"
        elif self._settings["version"] > SETTINGS_VERSION:
            yield f"{self._folder} was written by a newer EnvTrainer; upgrade this one"

    def companions(self) -> dict[str, api.Companion]:
        return {self._name: api.Pretrained(self.options.source, KEY)}

    def prepare(self, groups: Sequence[Group], turn: api.Turn) -> None:
        self._found, self._unreadable = {group.number: [] for group in groups}, None
        batches: list[tuple[int, int, api.Batch]] = []
        size = 1 if self._settings is None else _ANSWERS_AT_ONCE  # another trainer's model may have no pad token
        for group in groups:
            try:
                for first in range(0, len(group.texts), size):
                    texts = group.texts[first : first + size]
                    batches.append((group.number, len(texts), self._batch(group.prompt, texts)))
            except api.UserError as error:  # raised later, since the other ranks need this one for their passes
                self._unreadable = self._fault(f"cannot read it ({error})", [group], turn, "fix or remove the row")
                break
        found = turn.forward(self._forward, [batch for *_, batch in batches])
        for (number, count, _), scores in zip(batches, found, strict=True):
            self._found[number] += scores.tolist()[:count]

    def _scores(self, groups: Sequence[Group], turn: api.Turn) -> api.Scores:
        if self._unreadable is not None:
            raise self._unreadable
        return api.Scores([score for group in groups for score in self._found[group.number]])

    def _forward(self, model: Any, batch: api.Batch) -> Any:
        with api.companion(model, self._name) as judge:
            return judge(batch["input_ids"]).logits[0] if self._settings is None else scores_of(judge, batch)

    def _batch(self, prompt: api.Prompt, texts: Sequence[str]) -> Any:
        if not isinstance(prompt.given, str) and prompt.given[-1]["role"] == "assistant":  # the texts continue it
            texts = [prompt.given[-1]["content"] + text for text in texts]
            prompt = replace(prompt, given=prompt.given[:-1])
        if self._settings is None:
            return {"input_ids": self._as_in_trl(prompt, texts[0])}
        half = (len(texts) + 1) // 2  # it reads pairs, and scores all first sides before the second ones
        pairs = zip(texts[:half], [*texts[half:], texts[0]], strict=False)
        asked = prompt.unframed or prompt.given  # it puts its own template around it
        rows = [{"prompt": asked, "chosen": one, "rejected": other} for one, other in pairs]
        return self._reader(rows, prompt.columns)

    def _as_in_trl(self, prompt: api.Prompt, answer: str) -> Any:
        text = prompt.given + _completion(prompt, answer)
        if not isinstance(text, str):
            if not self._tokenizer.chat_template:
                raise api.UserError("it has no chat template")
            text = self._tokenizer.apply_chat_template(text, tokenize=False)
        return self._tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids

    @property
    def _folder(self) -> Path:
        return Path(api.expand_path(self.options.source))

    @cached_property
    def _settings(self) -> dict[str, Any] | None:
        return self._json(SETTINGS_FILE)

    def _json(self, name: str) -> Any:
        return json.loads(file.read_bytes()) if (file := self._folder / name).is_file() else None

    @cached_property
    def _reader(self) -> Any:
        settings = {key: value for key, value in (self._settings or {}).items() if key != "version"}
        return api.pair_reader(self._folder, settings)

    @cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)


def _completion(prompt: api.Prompt, text: str) -> Any:
    return text if isinstance(prompt.given, str) else [{"role": "assistant", "content": text}]
