"""Reads the tool calls in a generated turn, with transformers' parser of responses."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from importlib.util import find_spec
from typing import Any

from indexed_data.errors import DataError
from trainer_core.data.examples.chat_template import ChatTemplate
from trainer_core.data.examples.messages import REASONING, Chat, Message
from trainer_core.errors import how_to_install

_PLAIN_HEADER = "### Assistant\n"
_PROPERTIES = {
    "text": {"type": "string", "description": "A text."},
    "size": {"type": "integer", "description": "A size."},
}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": [*_PROPERTIES]}
_TOOL = {"type": "function", "function": {"name": "look_up", "description": "Looks up.", "parameters": _SCHEMA}}
_CALL = {"type": "function", "function": {"name": "look_up", "arguments": {"size": 3, "text": "a b"}}}


class Malformed(Exception):
    """Raised for a turn that has a tool call which cannot be read. The message is meant for the model."""


class CallParser:
    def __init__(self, tokenizer: Any, template: ChatTemplate, given: Mapping[str, Any] | None) -> None:
        """Takes the `given` response template or finds one, and checks that it reads what the chat template writes."""
        self._tokenizer = tokenizer
        asked = [{"role": "user", "content": "Look it up."}]
        calling = {"role": "assistant", "content": "", "tool_calls": [_CALL | {"id": "call00001"}]}
        text, [(start, stop)] = template.marked(Chat([*asked, calling], [False, True], [_TOOL]), from_reasoning=True)
        self._schema = given or _response_template(tokenizer, text[:start])
        try:
            prompt, turn = (
                tokenizer.encode(part, add_special_tokens=False) for part in (text[:start], text[start:stop])
            )
            found = self.message(prompt, turn, [_TOOL]).get("tool_calls")
        except Malformed as fault:
            found = str(fault)
        if found != [_CALL]:
            raise DataError(
                f"the response template reads the chat template's call {text[start:stop]!r:.200} as {found!r:.200}; "
                "give one that matches"
            )

    def message(self, prompt: Sequence[int], ids: Sequence[int], tools: list[Any]) -> Message:
        """Returns the assistant's message for the generated `ids`. Arguments are only ever read as data."""
        try:
            parsed = self._tokenizer.parse_response(list(ids), self._schema, prefix=list(prompt), tools=tools)
            parsed = json.loads(json.dumps(parsed))
        except Exception as error:  # the parser raises whatever the text leads it to
            raise Malformed(f"The tool call cannot be read: {str(error).partition(chr(10))[0]:.200}") from None
        message = {"role": "assistant", "content": str(parsed.get("content") or "")}
        if reasoning := next(filter(None, map(parsed.get, REASONING)), None):
            message["reasoning_content"] = str(reasoning)
        calls = parsed.get("tool_calls") or []
        return message | ({"tool_calls": list(map(_checked, calls))} if calls else {})


def _checked(call: Any) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Malformed("The tool call has no name.")
    if not isinstance(arguments := function.get("arguments") or {}, dict):
        raise Malformed("The arguments of the tool call are not given by name.")
    return {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _response_template(tokenizer: Any, prompt: str) -> Any:
    if prompt.endswith(_PLAIN_HEADER):
        call = {"open": "<call>", "close": "</call>", "repeats": True, "content": "json"}
        fields = {
            "tool_calls": call | {"transform": {"type": "function", "function": "{content}"}},
            "content": {"close": tokenizer.eos_token, "content": "text", "content_args": {"strip": False}},
        }
        return {"start_anchor": _PLAIN_HEADER, "fields": fields}
    if own := getattr(tokenizer, "response_template", None):
        return own
    cause = "the tokenizer has no response template, which says how to read the model's tool calls"
    if find_spec("trl") is None:
        raise DataError(f"{cause}. Give one, or use those that TRL has for many models; {how_to_install('trl')}")
    from trl.chat_template_utils import add_response_schema

    with suppress(ValueError):
        return add_response_schema(copy(tokenizer)).response_template
    raise DataError(f"{cause}, and TRL has none for its chat template; give one, or set model.chat_template=plain")
