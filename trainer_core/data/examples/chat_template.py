"""Finds the assistant's turns in the text that a chat template renders.

`{% generation %}` marks are not used: most templates lack them, and the others disagree on what they enclose. A turn
starts where the prompt for generating it ends. It stops after the first end token behind its content, which is found
by rendering the chat again with other content. That also holds for templates that write earlier turns differently.

GLM's templates have no end token: the model stops by writing the next role's token, so the last turn is given one.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date
from functools import cache, cached_property
from typing import Any

from indexed_data.errors import DataError
from indexed_data.readers.records import BadRow
from trainer_core.data.examples.messages import REASONING, Chat, Message
from trainer_core.model.images import MARK

_OTHER = "ZqOtherQz"
ADVICE = "Set model.chat_template to `plain`, or to another template."
# A template that prints today's date would give other tokens tomorrow, and so another run.
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_FIXED_DAY = date(2025, 1, 1)


def _said(role: str, content: str, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


_CALL = {"id": "call00001", "type": "function", "function": {"name": "ZqName", "arguments": {"key": "ZqArgument"}}}
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": "ZqName", "description": "ZqTool", "parameters": _SCHEMA}}]
_ASK, _ANSWER = _said("user", "ZqAsk"), _said("assistant", "ZqAnswer")
_CALLING, _RESULT = _said("assistant", "", tool_calls=[_CALL]), _said("tool", "ZqResult", tool_call_id="call00001")
_TURNS = [_ASK, _ANSWER, _said("user", "ZqAgain"), _said("assistant", "ZqLast")]
# Many templates silently omit features that they do not support. Each trial has a word that must be in the output.
_TRIALS: dict[str, tuple[list[Message], str]] = {
    "system messages": ([_said("system", "ZqSystem"), _ASK, _ANSWER], "ZqSystem"),
    "developer messages": ([_said("developer", "ZqSystem"), _ASK, _ANSWER], "ZqSystem"),
    "tools": ([_ASK, _ANSWER], "ZqTool"),
    "tool calls": ([_ASK, _CALLING], "ZqArgument"),
    "tool results": ([_ASK, _CALLING, _RESULT, _ANSWER], "ZqResult"),
    "text beside a tool call": ([_ASK, _CALLING | {"content": "ZqBeside"}], "ZqBeside"),
}


class ChatTemplate:
    def __init__(self, tokenizer: Any, arguments: Mapping[str, Any], image_token: Callable[[], str] = str) -> None:
        """`image_token` returns the text that the template writes for an image."""
        self._tokenizer, self._arguments, self._image_token = tokenizer, arguments, image_token
        self._source = cache(self._source_for)
        self._fault_with = cache(self._try)
        added = {token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()}
        self._special = _any_of(added)
        self._wants_parts = False
        self.added_ends: dict[str, str] = {}
        """For a template that leaves the last turn open, maps the next speaker's role to the token that closes it."""
        try:
            self._study()
        except BadRow as fault:
            raise DataError(f"The assistant's tokens cannot be told apart: {fault}") from None

    def marked(self, chat: Chat, from_reasoning: bool = False) -> tuple[str, list[tuple[int, int]]]:
        """Returns the chat's text, and the character range of each turn that carries loss, including its end token.

        `from_reasoning` makes a turn start no later than its reasoning, which some templates render as its own message.
        """
        for feature in _features(chat):
            if fault := self._fault_with(feature):
                raise BadRow(fault)
        text = self._render(chat.messages, chat.tools)
        return text, list(self._spans(chat, text, from_reasoning))

    def prompt_for(self, chat: Chat, turn: int) -> str:
        """Returns the prompt that an inference server would give the model to generate that turn."""
        return self._render(chat.messages[:turn], chat.tools, prompting=True) + self._header

    def end_of_turn(self, text: str, within: int) -> re.Match[str] | None:
        """Finds the end token of the assistant's turn that the place `within` of a rendered chat belongs to."""
        return self._end.search(text, within)

    def prefilled(self, chat: Chat) -> str:
        """Returns the chat's text up to the end of the prefill, which is the given start of its last turn."""
        if self.knows_think_tags and chat.prefill.lstrip().startswith("<think>"):
            # Such templates rewrite the reasoning in a message, and some open it in their prompts.
            prompt = self.prompt_for(chat, len(chat.messages) - 1)
            if prompt.rstrip().endswith("<think>"):
                return prompt + chat.prefill.lstrip().removeprefix("<think>").lstrip()
            return prompt + chat.prefill
        messages = [*chat.messages[:-1], chat.messages[-1] | {"content": chat.prefill}]
        return self._render(messages, chat.tools, continuing=True)

    @cached_property
    def reasoning_key(self) -> str | None:
        """The message key that the template reads reasoning from, or None if there is none."""
        for key in REASONING:
            for turn, tools in ((_ANSWER, None), (_CALLING, _TOOLS)):
                with suppress(BadRow):
                    if "ZqThought" in self._render([_ASK, turn | {key: "ZqThought"}], tools):
                        return key
        return None

    @cached_property
    def knows_think_tags(self) -> bool:
        return "<think>" in self._source(False) or "</think>" in self._source(False)

    def _study(self) -> None:
        try:
            self._check_trial()
        except BadRow as fault:
            self._wants_parts = True
            try:
                self._check_trial()
            except BadRow:
                raise fault from None
        self.added_ends = self._next_roles_tokens()
        text = self._render(_TURNS, None)
        closers = [self._special.match(text.partition(word)[2].lstrip()) for word in ("ZqAnswer", "ZqLast")]
        if not all(closers):
            raise BadRow(f"the chat template closes an answer with no end token, so a model could not stop. {ADVICE}")
        earlier_end, last_end = (closer[0] for closer in closers if closer)
        self.stops = {last_end, self._tokenizer.eos_token}
        """The tokens that end the last turn of a chat, and therefore a turn that the model generates."""
        if self.added_ends:
            self.stops.update(map(str.strip, self.added_ends.values()))
        elif self._writes("tool calls"):
            after_call = self._render([_ASK, _CALLING], _TOOLS).rpartition("ZqArgument")[2]
            self.stops.update(self._special.findall(after_call)[-1:])
        self._end = _any_of(self.stops | {earlier_end})
        prompt, unprompted = (
            self._render([_ASK], None, prompting).partition("ZqAsk")[2] for prompting in (True, False)
        )
        between = text.partition("ZqAsk")[2].partition("ZqAnswer")[0]
        shared = shared_length(prompt, between)
        if self.added_ends:  # `<think>` and `</think>` begin alike
            shared = min([shared, *(one.start() for one in self._special.finditer(prompt) if one.end() > shared)])
        # Text that prompts end with and earlier turns lack, such as `<think>`.
        self.prompt_only = prompt[shared:]
        # A template that knows no generation prompt still writes a header, which is not the assistant's.
        self._header = between[shared:] if prompt == unprompted and between[shared:].strip() else ""
        if self._marks_others(_TURNS, None):
            raise BadRow(f"the chat template does not separate the assistant's turns from the user's. {ADVICE}")

    def _check_trial(self) -> None:
        text = self._render(_TURNS, None)
        if any(text.count(turn["content"]) != 1 for turn in _TURNS):
            raise BadRow(f"the chat template does not write each message once and unchanged. {ADVICE}")

    def _next_roles_tokens(self) -> dict[str, str]:
        text = self._render(_TURNS, None)
        if not text.rstrip().endswith("ZqLast"):
            return {}
        following = {"user": text.partition("ZqAnswer")[2]}
        with suppress(BadRow):
            call, answered = (self._render([_ASK, _CALLING, *result], _TOOLS) for result in ([], [_RESULT]))
            if answered.startswith(call.rstrip()):
                following["tool"] = answered.removeprefix(call.rstrip())
        opener = re.compile(rf"\s*?(?:{self._special.pattern})")
        return {role: found[0] for role, rest in following.items() if (found := opener.match(rest))}

    def _try(self, feature: str) -> str | None:
        if not self._writes(feature):
            return f"the chat template cannot write {feature}, and this row has some. {ADVICE}"
        if self._marks_others(_TRIALS[feature][0], _TOOLS if "tool" in feature else None):
            return f"with {feature}, the chat template does not close the assistant's turn. {ADVICE}"
        return None

    def _writes(self, feature: str) -> bool:
        messages, word = _TRIALS[feature]
        try:
            return word in self._render(messages, _TOOLS if "tool" in feature else None)
        except BadRow:
            return False

    def _marks_others(self, messages: list[Message], tools: list[Any] | None) -> bool:
        text = self._render(messages, tools)
        chat = Chat(messages, [message["role"] == "assistant" for message in messages], tools)
        own = "".join(text[start:stop] for start, stop in self._spans(chat, text))
        return any(m["content"] and (m["content"] in own) != (m["role"] == "assistant") for m in messages)

    def _spans(self, chat: Chat, text: str, from_reasoning: bool = False) -> Iterator[tuple[int, int]]:
        done = 0
        for number in (number for number, trains in enumerate(chat.trains) if trains):
            earlier, turn, later = chat.messages[:number], chat.messages[number], chat.messages[number + 1 :]
            if self.added_ends and (role := _next_role(turn, later)) not in self.added_ends:
                cause = (
                    f"the chat template ends a turn with the next role's token, and has none that stops for `{role}`"
                )
                raise BadRow(f"{cause}, which follows message {number + 1}. Put a user message between them. {ADVICE}")
            turn = turn | {key: _OTHER for key in REASONING if from_reasoning and key in turn}
            other = self._render([*earlier, _reworded(turn), *later], chat.tools)
            first = shared_length(text, other)
            last = len(text) - shared_length(text[first:][::-1], other[first:][::-1])
            start = self._start(text, self._render(earlier, chat.tools, prompting=True), done, first)
            if other == text or start is None or (end := self._end.search(text, last)) is None:
                raise BadRow(f"cannot find where message {number + 1} starts or ends in the template's text. {ADVICE}")
            done = end.end()
            yield start, done

    def _start(self, text: str, prompt: str, after: int, before: int) -> int | None:
        prompt = prompt.removesuffix(self.prompt_only)
        start = len(prompt)
        if not text.startswith(prompt):
            # Earlier turns have changed, so look for the prompt's last special token and what follows it.
            tail = prompt[max((found.start() for found in self._special.finditer(prompt)), default=0) :]
            if (place := text.rfind(tail, after, before)) < 0:
                return None
            start = place + len(tail)
        if not after <= start <= before:
            return None
        for given in (self.prompt_only, self._header):
            if text.startswith(given, start):
                start += len(given)
        return start

    def _source_for(self, with_tools: bool) -> str:
        source = self._tokenizer.get_chat_template(tools=_TOOLS if with_tools else None)
        return _TODAY.sub(lambda found: repr(_FIXED_DAY.strftime(found[2])), source)

    def _render(
        self, messages: list[Message], tools: list[Any] | None, prompting: bool = False, continuing: bool = False
    ) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                [in_parts(one) if self._wants_parts or MARK.search(one["content"]) else one for one in messages],
                tools=tools,
                chat_template=self._source(bool(tools)),
                add_generation_prompt=prompting,
                continue_final_message=continuing,
                tokenize=False,
                **self._arguments,
            )
        except Exception as error:  # a template can raise any exception
            raise BadRow(f"the chat template refuses this chat ({error}). Change the chat or the template.") from None
        if marks := [mark for message in messages for mark in MARK.findall(message["content"])]:
            text = with_marks(text, marks, self._image_token())
        if self.added_ends and not (prompting or continuing) and messages[-1]["role"] == "assistant":
            return text.rstrip() + self.added_ends.get(_next_role(messages[-1], []), "")
        return text


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Returns the length of the common prefix of two sequences."""
    return bisect_left(range(min(len(first), len(second))), True, key=lambda end: first[: end + 1] != second[: end + 1])


def _any_of(tokens: set[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(filter(None, tokens), key=len, reverse=True))) or "(?!)")


def _features(chat: Chat) -> list[str]:
    roles = {message["role"] for message in chat.messages}
    calling = [message for message in chat.messages if "tool_calls" in message]
    used = {
        "system messages": "system" in roles,
        "developer messages": "developer" in roles,
        "tools": bool(chat.tools),
        "tool calls": bool(calling),
        "tool results": "tool" in roles,
        "text beside a tool call": any(message["content"].strip() for message in calling),
    }
    return [feature for feature, is_used in used.items() if is_used]


def _next_role(turn: Message, later: Sequence[Message]) -> str:
    return str(later[0]["role"]) if later else "tool" if "tool_calls" in turn else "user"


def in_parts(message: Message) -> Message:
    """Returns the message with its content as a list of parts, which some vision-language templates require."""
    pieces = [piece for piece in MARK.split(message["content"]) if piece] or [""]
    parts = [{"type": "image"} if MARK.match(piece) else {"type": "text", "text": piece} for piece in pieces]
    return message | {"content": parts}


def with_marks(text: str, marks: Sequence[str], image_token: str) -> str:
    """Puts the images' marks back where the template wrote its token for them."""
    first, *others = text.split(image_token)
    if len(others) > len(marks):
        raise BadRow(f"the text has {image_token}, which this model takes for an image. Remove it, or add the image.")
    if len(others) < len(marks):
        raise BadRow("the chat template leaves out an image. Put it in a user message, or change the template.")
    return first + "".join(mark + after for mark, after in zip(marks, others, strict=True))


def _reworded(turn: Message) -> Message:
    if "tool_calls" not in turn:
        return turn | {"content": _OTHER}
    calls = [call | {"function": call["function"] | {"arguments": {_OTHER: _OTHER}}} for call in turn["tool_calls"]]
    return turn | {"content": turn["content"] and _OTHER, "tool_calls": calls}
