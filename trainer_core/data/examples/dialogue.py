"""A chat that the model continues turn by turn, as token ids.

The ids that the model has generated are kept, and only what follows them is tokenised. To find that text, the chat is
rendered with marks in place of the model's own words, which could otherwise imitate the template.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from indexed_data.errors import DataError
from trainer_core.data.examples.markers import Marker, TransformersMarker
from trainer_core.data.examples.messages import Chat, Message, with_call_ids
from trainer_core.data.examples.served import for_template, reasoning_apart
from trainer_core.data.examples.tool_calls import CallParser, Malformed

_EDGE = "\ufdd0"  # a noncharacter, which is removed from all other text
_MARK = re.compile(rf"{_EDGE}\w+{_EDGE}")
_UNREAD = {"type": "function", "function": {"name": "unknown", "arguments": {}}}


class Dialogues:
    """Starts the dialogues of one tokenizer and one set of tools. `PromptTask.dialogues` creates it."""

    def __init__(
        self, marker: Marker, arguments: Mapping[str, Any], tools: list[Any], schema: Mapping[str, Any] | None
    ) -> None:
        if not isinstance(marker, TransformersMarker):
            raise DataError("a chat of several turns needs a Jinja chat template; set model.chat_template")
        self._marker, self._arguments, self._tools = marker, dict(arguments), tools
        template = marker.template(arguments)
        self._parser = CallParser(marker.tokenizer, template, schema) if tools else None

    def start(self, prompt: Any, addition: str = "") -> "Dialogue":
        """Returns a dialogue that starts with a `Prompt`, and with `addition` at the end of its last message."""
        return Dialogue(self, prompt, addition)

    @cached_property
    def _added_tokens(self) -> re.Pattern[str]:
        tokens = (one for one in self._marker.tokenizer.added_tokens_encoder if one.strip())
        return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))))

    def _as_text(self, value: Any) -> Any:
        """Marks the special tokens that a text or a message spells, so that they are tokenised as plain text."""
        from transformers.utils.chat_template_utils import mark_control_tokens

        return mark_control_tokens(value, self._added_tokens)

    def _encode(self, text: str) -> list[int]:
        from transformers.utils.chat_template_utils import encode_marked_chat

        return list(encode_marked_chat(self._marker.tokenizer, text.encode(errors="replace").decode()))


class Dialogue:
    """A chat that the model continues turn by turn. Call `read` and `reply` in alternation."""

    ids: list[int]
    """The token ids that the model reads for its next turn. After `read`, they end with the turn that was read."""

    def __init__(self, source: Dialogues, prompt: Any, addition: str) -> None:
        self._source = source
        self._template = source._marker.template(source._arguments | prompt.template_args)
        *earlier, last = prompt.given
        last = last | {"content": last["content"] + source._as_text(addition.replace(_EDGE, ""))}
        self._messages = [self._for_template(one) for one in (*earlier, last)]
        self._marked = list(self._messages)
        self._marked_prompt = self._prompt(self._marked)
        self.ids = source._encode(self._marked_prompt) if addition else list(prompt.ids)

    def read(self, ids: Sequence[int]) -> tuple[Message, str | None]:
        """Adds a turn that the model has generated, with its stop token if it has one.

        Returns the assistant's message, with any `tool_calls`, and an explanation for the model if a call is malformed.
        """
        source, fault = self._source, None
        tokenizer = source._marker.tokenizer
        spoken = [token for token in ids if token != tokenizer.eos_token_id and token not in source._marker.stops]
        message: Message = {"role": "assistant", "content": tokenizer.decode(spoken)}
        try:
            message = source._parser.message(self.ids, ids, source._tools) if source._parser else message
        except Malformed as error:
            fault = str(error)
        message = reasoning_apart(message) if self._template.knows_think_tags else message
        turn = (
            message | {"tool_calls": [_UNREAD]} if fault else message
        )  # some templates refuse a result without a call
        self._messages.append(self._for_template(source._as_text(turn)))
        self._marked.append(self._for_template(self._with_marks(turn)))
        self.ids = [*self.ids, *ids]
        return message, fault

    def reply(self, messages: Sequence[Message]) -> bool:
        """Adds tool results or a user's message. Special tokens that these spell stay plain text.

        Returns whether `ids` still start as they did. They do not if the template rewrites earlier turns, as by
        dropping their reasoning. Raises `BadRow` if the template refuses the chat.
        """
        source, marks = self._source, _MARK.findall(str(self._marked[-1]).replace("\\ufdd0", _EDGE))
        given = [source._as_text({key: text.replace(_EDGE, "") for key, text in one.items()}) for one in messages]
        self._messages, self._marked = [*self._messages, *given], [*self._marked, *given]
        before, text = self._marked_prompt.removesuffix(self._template.prompt_only), self._prompt(self._marked)
        self._marked_prompt, end = text, None
        if text.startswith(before) and all(mark in text for mark in marks):
            end = self._template.end_of_turn(text, max(text.index(mark) for mark in marks))
        if end is None:
            self.ids = source._encode(self._prompt(self._messages))
            return False
        # The end token is tokenised along, since it decides how the text after it begins.
        self.ids = [*self.ids, *source._encode(text[end.start() :])[1:]]
        return True

    def _prompt(self, messages: list[Message]) -> str:
        chat = Chat(with_call_ids(messages), [], self._source._tools or None)
        return self._template.prompt_for(chat, len(messages))

    def _for_template(self, message: Message) -> Message:
        return for_template(self._template, message)

    def _with_marks(self, turn: Message) -> Message:
        def mark(part: str) -> str:
            return f"{_EDGE}{part}{len(self._marked)}{_EDGE}"

        known, calls = {tool["function"]["name"] for tool in self._source._tools}, turn.get("tool_calls", ())
        marked: Message = {"role": "assistant", "content": mark("said") if turn["content"].strip() or not calls else ""}
        if turn.get("reasoning_content", "").strip():
            marked["reasoning_content"] = mark("thought")
        for call in calls:
            name = call["function"]["name"] if call["function"]["name"] in known else "unknown"
            function = {"name": name, "arguments": {"key": mark(f"call{len(marked.get('tool_calls', ()))}of")}}
            marked.setdefault("tool_calls", []).append({"type": "function", "function": function})
        return marked
