"""Plays episodes, in which the model's turns alternate with tool results and an environment's replies.

All ranks go through the turns together, whether they have an episode left or not, so that none waits in vain.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count, groupby
from pathlib import Path
from typing import Any, NamedTuple

from trainer_core import api
from trainer_core.tasks.grpo.faults import fault_on
from trainer_core.tasks.grpo.options import GrpoOptions
from trainer_core.tasks.grpo.tools import Called, Offer, Tools, as_error

Message = dict[str, Any]
Sampler = Callable[[Any, api.Turn], Any]
Asked = tuple[int, "api.Prompt", list[int]]
"""A row's number, its prompt, and a seed for each of its answers."""


class Stretch(NamedTuple):
    """Consecutive turns that train as one row."""

    prompt: list[int]
    ids: list[int]
    given: list[int]
    """The places in `ids` of the tokens that the model did not generate."""


class Transcript(NamedTuple):
    """What the ranks exchange of an episode, besides its generated tokens."""

    stretches: list[Stretch]
    addition: str
    """What the environment's `reset` added to the prompt."""
    messages: list[Message]
    calls: int
    failures: int
    is_unfinished: bool
    """Whether it ended for lack of turns or room, or with the loss of its environment."""


@dataclass
class Episode:
    slot: int
    """The number of the process that holds its environment."""
    row: int
    member: int
    prompt: api.Prompt
    seed: int
    dialogue: Any = None
    addition: str = ""
    stretches: list[Stretch] = field(default_factory=list)
    samples: list[api.Sample] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    replies: list[Message] = field(default_factory=list)
    """What answers the latest turn. It joins `messages` only if the model gets to read it."""
    calls: int = 0
    failures: int = 0
    is_over: bool = False
    is_unfinished: bool = False

    @property
    def sample(self) -> api.Sample:
        """All of its turns as one."""
        ids, logs = [token for one in self.samples for token in one.ids], [one.log_probs for one in self.samples]
        known = None if None in logs else [value for own in logs for value in own or ()]
        return api.Sample(ids, self.samples[-1].stopped, sum(one.entropy for one in self.samples), known)

    @property
    def text(self) -> str:
        return str(self.messages[-1]["content"])

    @property
    def transcript(self) -> Transcript:
        return Transcript(self.stretches, self.addition, self.messages, self.calls, self.failures, self.is_unfinished)

    def break_off(self) -> None:
        self.is_over = self.is_unfinished = True


class Player:
    def __init__(self, task: api.PromptTask, seconds: float) -> None:
        """`seconds` limits each of the environment's own methods."""
        options: GrpoOptions = task.options
        self._task, self._options, self._seconds = task, options, seconds
        self._key, self._warned_of = f"tasks.{task.recipe.task}", set[str]()
        self.tools = Tools(options.tools, options.environment, options.max_result_length, seconds)
        self.tool_seconds = api.seconds_in(options.tool_timeout) if options.tool_timeout else min(60.0, seconds)

    @cached_property
    def offer(self) -> Offer:
        try:
            return self.tools.describe()
        except api.CallFailed as failure:
            key = "environment" if self._options.environment else "tools"
            raise api.UserError(api.Problem(api.printable(str(failure)), f"{self._key}.{key}")) from None

    def summary(self) -> str:
        """Returns a line for the start of the run, after checking `reset` against the data, and the template."""
        try:
            self.offer.reset.bind(**dict.fromkeys(self._task.columns))
        except TypeError as error:
            fix = "remove or rename that parameter" if "missing" in str(error) else "add **kwargs"
            message = f"`reset` cannot be called ({error}); it is given {', '.join(self._task.columns)}, so {fix}"
            raise api.UserError(api.Problem(api.printable(message), f"{self._key}.environment")) from None
        names = ", ".join(one["function"]["name"] for one in self.offer.schemas)
        tools = f"the tools {names}" if self.dialogues and names else "no tools"
        return f"each answer is an episode with {tools}, and max_turns={self._options.max_turns}"

    @cached_property
    def dialogues(self) -> api.Dialogues:
        key, schema = f"{self._key}.response_template", None
        try:
            if file := self._options.response_template:
                schema = json.loads(Path(api.expand_path(file)).read_bytes())
        except (OSError, ValueError) as error:
            raise api.UserError(api.Problem(f"cannot read {file} as JSON ({error}); fix it", key)) from None
        return self._task.dialogues(self.offer.schemas, schema, key)

    def play(self, batch: Sequence[Asked], sampler: Sampler, turn: api.Turn) -> list[list[Episode]]:
        """Returns each prompt's episodes. Every rank calls this equally often, if need be with an empty batch."""
        slots = count()
        groups = [
            [Episode(next(slots), row, at, prompt, seed) for at, seed in enumerate(own)] for row, prompt, own in batch
        ]
        episodes = [one for group in groups for one in group]
        self._start(episodes, turn)
        for number in range(1, self._options.max_turns + 1):
            live = [one for one in episodes if not one.is_over]
            if not any(turn.pooled(live.__len__)):
                break
            calls = {one.slot: self._read(one, sample) for one, sample in self._sampled(live, sampler, turn)}
            self._call_tools(live, calls, turn)
            self._ask_for_replies([one for one in live if not one.is_over and not one.replies], turn)
            for one in (one for one in live if not one.is_over):
                self._go_on(one, is_last=number == self._options.max_turns)
        return groups

    def copies(self, episodes: Sequence[Episode], turn: api.Turn) -> list[object]:
        return [self.tools.copy_of(one) for one in self.ask("copy", [(one, None) for one in episodes], turn)]

    def _start(self, episodes: Sequence[Episode], turn: api.Turn) -> None:
        additions: dict[int, Any] = {}
        if self._options.environment:
            additions = self._recorded("reset", [(one, None) for one in episodes], "start", turn)
        for one in episodes:
            one.addition = additions.get(one.slot) or ""
            one.dialogue = self.dialogues.start(one.prompt, one.addition)
            one.stretches.append(Stretch(one.dialogue.ids, [], []))

        def check_room() -> None:
            for one in (one for one in episodes if len(one.dialogue.ids) >= self._task.recipe.data.seq_len):
                cause = f"the text of `reset` makes the prompt {len(one.dialogue.ids):,} tokens long"
                raise fault_on([(one.row, one.prompt)], turn, f"{cause}, with no room to answer; raise data.seq_len")

        turn.pooled(check_room)

    def _sampled(self, live: Sequence[Episode], sampler: Sampler, turn: api.Turn) -> list[tuple[Episode, api.Sample]]:
        alike = ((ids, list(group)) for ids, group in groupby(live, lambda one: one.dialogue.ids))
        batch = [(ids, [api.derive_seed(one.seed, len(one.samples)) for one in group]) for ids, group in alike]
        written = sampler([batch] if batch else [], turn)
        return list(zip(live, (one for groups in written for group in groups for one in group), strict=True))

    def _read(self, episode: Episode, sample: api.Sample) -> list[dict[str, Any]]:
        """Adds a turn to the episode, and returns the calls to make."""
        message, fault = episode.dialogue.read(sample.ids)
        episode.samples.append(sample)
        episode.stretches[-1].ids.extend(sample.ids)
        episode.messages += [*episode.replies, message]
        episode.replies = []
        if not sample.stopped:
            episode.is_over = True
        elif fault:
            _add_result(episode, "unknown", as_error(fault), has_failed=True)
        return [] if episode.is_over else [call["function"] for call in message.get("tool_calls", ())]

    def _call_tools(self, live: Sequence[Episode], calls: Mapping[int, list[Any]], turn: api.Turn) -> None:
        """Episodes make their calls side by side, and each makes its own in order."""
        for number in count():
            asking = [
                (one, calls[one.slot][number]) for one in live if number < len(calls[one.slot]) and not one.is_over
            ]
            if not any(turn.pooled(asking.__len__)):
                return
            results = self._recorded("call", asking, f"call {number + 1}", turn)
            for one, call in asking:
                text, has_failed, is_lost = results[one.slot]
                _add_result(one, call["name"], text, has_failed)
                if is_lost:
                    one.break_off()

    def _ask_for_replies(self, unanswered: Sequence[Episode], turn: api.Turn) -> None:
        replies: dict[int, Any] = {}
        if self.offer.has_reply:
            asking = [(one, one.text) for one in unanswered]
            replies = self._recorded("get_reply", asking, "reply", turn)
        for one in unanswered:
            one.is_over = (reply := replies.get(one.slot)) is None
            one.replies = [] if reply is None else [{"role": "user", "content": reply}]

    def _go_on(self, episode: Episode, is_last: bool) -> None:
        before = len(episode.dialogue.ids)
        try:
            is_kept = is_last or episode.dialogue.reply(episode.replies)
        except api.BadRow:  # as a template that allows only one call in a turn does
            episode.failures += 1
            return episode.break_off()
        ids, stretch = episode.dialogue.ids, episode.stretches[-1]
        if is_last or len(ids) >= self._task.recipe.data.seq_len:
            episode.break_off()
        elif is_kept:
            stretch.given.extend(range(len(stretch.ids), len(stretch.ids) + len(ids) - before))
            stretch.ids.extend(ids[before:])
        else:
            episode.stretches.append(Stretch(ids, [], []))

    def _recorded(self, action: str, asking: Sequence[tuple[Episode, Any]], label: str, turn: api.Turn) -> Any:
        """Returns each episode's result by its slot. A replay reads them from the run's journal."""
        keys = {f"row {one.row}, answer {one.member + 1}, turn {len(one.samples)}, {label}": one for one, _ in asking}

        def work() -> dict[str, Any]:
            results = self._called(asking, label, turn) if action == "call" else self.ask(action, asking, turn)
            return dict(zip(keys, results, strict=True))

        found = turn.recorded(dict(zip(keys, (argument for _, argument in asking), strict=True)), work)
        return {one.slot: found[key] for key, one in keys.items()}

    def _called(
        self, asking: Sequence[tuple[Episode, Any]], label: str, turn: api.Turn
    ) -> list[tuple[str, bool, bool]]:
        """Returns each call's text, whether it failed, and whether the episode has lost its environment."""
        found = self._run("call", asking, label, turn, self.tool_seconds)
        is_lost = [isinstance(one, api.ProcessLost) and bool(self._options.environment) for one in found]
        # Such an episode is scored as one in which nothing has happened.
        self.ask("reset", [(one, None) for (one, _), lost in zip(asking, is_lost, strict=True) if lost], turn)
        results = [
            Called(as_error(f"The tool {one}."), True, str(one)) if isinstance(one, Exception) else one for one in found
        ]
        for (_, call), cause in zip(asking, (one.cause for one in results), strict=True):
            if cause and call["name"] not in self._warned_of:
                self._warned_of.add(call["name"])
                note = f"the tool {call['name']} {cause}. The model is told, and later failures are only counted"
                api.warn(api.printable(note))
        return [(one.text, one.has_failed, lost) for one, lost in zip(results, is_lost, strict=True)]

    def ask(self, action: str, asking: Sequence[tuple[Episode, Any]], turn: api.Turn) -> list[Any]:
        """Calls one of the environment's own methods. A failure there is the user's to fix, and ends the run."""
        if action == "reset":
            asking = [(one, dict.fromkeys(self._task.columns) | one.prompt.columns) for one, _ in asking]
        found = self._run(action, asking, action, turn, self._seconds)
        for (one, _), result in zip(asking, found, strict=True):
            if isinstance(result, api.CallFailed):
                fix = f"fix it, or raise {self._key}.reward_timeout" if "within" in str(result) else "fix it"
                cause = f"`{action}` of {self._options.environment} {result}; {fix}"
                raise fault_on([(one.row, one.prompt)], turn, cause)
        return found

    def _run(
        self, action: str, asking: Sequence[tuple[Episode, Any]], label: str, turn: api.Turn, seconds: float
    ) -> list[Any]:
        def seed(one: Episode) -> int:
            if action == "reset":  # the same for a whole group, whose rewards are compared
                return api.derive_seed(self._task.recipe.seed, action, turn.split, one.row)
            return api.derive_seed(one.seed, len(one.samples), label)

        try:
            found = self.tools.run(seconds, {one.slot: (action, argument, seed(one)) for one, argument in asking})
        except api.CallFailed as failure:
            raise api.RunError(api.printable(f"running the tools failed: {failure}; fix it")) from None
        return [found[one.slot] for one, _ in asking]


def _add_result(episode: Episode, name: str, text: str, has_failed: bool) -> None:
    episode.calls, episode.failures = episode.calls + 1, episode.failures + has_failed
    episode.replies.append({"role": "tool", "name": name, "content": text})
