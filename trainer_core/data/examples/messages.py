"""Converts chats from any supported layout to the one that chat templates take."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from indexed_data.readers.records import BadRow
from trainer_core.data.examples.columns import MEDIA, UNUSED, as_switch, is_empty
from trainer_core.data.examples.images import RowImages, is_image_part

Message = dict[str, Any]

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **{"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "function_call": "assistant"},
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
}
_PASSED_ON = ("name", "tool_call_id", "reasoning_content")
REASONING = ("reasoning_content", "thinking", "reasoning", "thought")
_CONTENT = ("content", "value", "text")
# Other trainers' switches for a message's loss, and the value that turns it on.
_SWITCHES = {**dict.fromkeys(("train", "training", "loss", "loss_mask", "step_loss_mask"), True), "masked": False}
_REFUSED = (*MEDIA, "train_detail", "training_detail", "loss_scale", "loss_weight", "refusal")
_KNOWN = {*_PASSED_ON, *REASONING, *_CONTENT, *_SWITCHES, "role", "from", "weight", "tool_calls", "function_call"}


@dataclass(frozen=True)
class Completion:
    prompt: str
    response: str


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    trains: list[bool]
    """For each message, whether its tokens carry loss."""
    tools: list[Any] | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """Extra arguments for the chat template."""
    prefill: str = ""
    """The start of the first turn that carries loss, if the prompt supplies it."""

    @property
    def first_trained(self) -> int:
        """The index of the first message that carries loss, or of the last message if none does."""
        return self.trains.index(True) if any(self.trains) else len(self.trains) - 1


def as_lines(messages: Sequence[Message]) -> str:
    """Writes a chat for an encoder, which has no chat template."""
    return "\n".join(f"{message['role']}: {message['content']}" for message in messages)


def decoded(value: Any, what: str) -> Any:
    """Parses a string as JSON, because tables and many published datasets store lists and objects that way."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except ValueError as error:
        raise BadRow(f"{what} is text that is not JSON ({error}). Fix or remove the row.") from None


def read_messages(value: Any, what: str, notes: set[str], images: RowImages) -> tuple[list[Message], list[bool]]:
    """Returns the messages and whether each carries loss. Anything that is left out is recorded in `notes`."""
    items = [value] if isinstance(value, Mapping) else decoded(value, f"`{what}`")
    if not isinstance(items, list) or not items:
        raise BadRow(f"`{what}` holds {str(value)[:40]!r}. Give a list of messages, each with a role and content.")
    read = [_message(item, f"message {number} of `{what}`", notes, images) for number, item in enumerate(items, 1)]
    return [message for message, _ in read], [trains for _, trains in read]


def read_tools(value: Any) -> list[Any] | None:
    tools = decoded(value or [], "`tools`")
    if not isinstance(tools, list) or not all(isinstance(tool, Mapping) for tool in tools):
        raise BadRow("`tools` is not a list of objects. Give one JSON schema for each tool.")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None


def with_call_ids(messages: list[Message]) -> list[Message]:
    """Adds the nine-character call ids that Mistral needs and ShareGPT lacks. Results match the calls in order."""
    linked, unanswered, count = [], [], 0
    for message in messages:
        if calls := message.get("tool_calls"):
            calls = [{"id": f"call{number:05d}", **call} for number, call in enumerate(calls, count + 1)]
            count += len(calls)
            unanswered = [call["id"] for call in calls]
            message = {**message, "tool_calls": calls}
        elif message["role"] == "tool" and unanswered:
            message = {"tool_call_id": unanswered.pop(0), **message}
        linked.append(message)
    return linked


def _message(item: Any, what: str, notes: set[str], images: RowImages) -> tuple[Message, bool]:
    if not isinstance(item, Mapping):
        raise BadRow(f"{what} is not an object. Give it a role and content.")
    item = {key: value for key, value in item.items() if value is not None}  # Arrow fills absent keys with nulls
    speaker = str(item.get("role", item.get("from", ""))).strip().lower()
    if speaker not in _ROLES:
        raise BadRow(f"{what} has the role {speaker!r}. Use system, user, assistant or tool.")
    role = _ROLES[speaker]
    content_key = next((key for key in _CONTENT if key in item), "content")
    if isinstance(parts := item.get(content_key), list):
        item[content_key] = [
            {"type": "text", "text": images.in_part(part, what)} if is_image_part(part) else part for part in parts
        ]
    item = _in_common_form(item, content_key, role, what, notes)
    content = item.get(content_key)
    calls = item.get("tool_calls") or item.get("function_call")
    if speaker == "function_call":
        calls, content = content, None
    if content is None and not calls:
        raise BadRow(f"{what} has no content. Fix or remove the row.")
    message: Message = {"role": role, "content": _text(content, role, what)}
    message |= {key: item[key] for key in _PASSED_ON if key in item}
    if calls:
        if role != "assistant":
            raise BadRow(f"{what} calls a tool, and its role is {role}. Only the assistant can.")
        calls = decoded(calls, f"the call in {what}")
        message["tool_calls"] = [_call(call, what) for call in (calls if isinstance(calls, list) else [calls])]
    weight = item.get("weight", 1)
    if not isinstance(weight, int | float):
        raise BadRow(f"{what} has the weight {weight!r}. Use the number 1 to train on it, or 0 not to.")
    return message, role == "assistant" and weight == 1


def _in_common_form(item: Message, content_key: str, role: str, what: str, notes: set[str]) -> Message:
    """Returns the message with its loss switch as `weight`, its reasoning as `reasoning_content` and parts as text."""
    given = {key: value for key, value in item.items() if not is_empty(value)}
    if refused := [key for key in _REFUSED if key in given]:
        raise BadRow(f"{what} has `{refused[0]}`, which cannot be trained on. Remove it, as data.transform can.")
    notes.update(f"{UNUSED}{key[:40]} in messages" for key in given.keys() - _KNOWN)
    made = {key: value for key, value in item.items() if key not in REASONING}
    if role == "assistant" and item.get("weight", 1) not in (0, 1):
        notes.add("with a turn that is masked by a weight other than 0 or 1")
    for key in sorted(given.keys() & _SWITCHES.keys()):
        if (switch := bool(given[key]) if given[key] in (0, 1) else as_switch(given[key])) is None:
            raise BadRow(f"{what} has `{key}` of {str(given[key])[:40]}. Write true or false.")
        if switch != _SWITCHES[key]:
            made["weight"] = 0
        elif role != "assistant":
            raise BadRow(f"{what} is the {role}'s, and `{key}` asks to train on it. Only the assistant's turns train.")
    thoughts = [given[key] for key in REASONING if key in given]
    parts = item.get(content_key)
    if isinstance(parts, list) and parts and (role != "tool" or all(map(_is_text_part, parts))):
        made[content_key] = "".join(_part(part, what) for part in parts if not _is_thought(part))
        thoughts += filter(None, ["".join(_part(part, what) for part in parts if _is_thought(part))])
    if thoughts and (role != "assistant" or any(not isinstance(one, str) or one != thoughts[0] for one in thoughts)):
        raise BadRow(
            f"{what} has reasoning in an unsupported form. "
            "Give it as one string, in `reasoning_content` of an assistant message."
        )
    return made | ({"reasoning_content": thoughts[0]} if thoughts else {})


def _is_thought(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("thinking", "reasoning")


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and any(key in part for key in _CONTENT)


def _part(part: Any, what: str) -> str:
    if not isinstance(part, Mapping):
        raise BadRow(f"{what} holds {str(part)[:40]}, not text. Only text and images can be trained on.")
    kind = str(part.get("type") or "text")
    texts = [part[key] for key in (*_CONTENT, *REASONING) if isinstance(part.get(key), str)]
    if len(texts) != 1 or not (kind.endswith("text") or _is_thought(part)):
        raise BadRow(f"{what} holds a part of the type {kind[:40]}, not text. Only text and images can be trained on.")
    if own := [key for key in (*_SWITCHES, *_REFUSED, "weight") if not is_empty(part.get(key))]:
        raise BadRow(f"a part of {what} has `{own[0]}`. It cannot apply to part of a message; remove it.")
    return str(texts[0])


def _text(content: Any, role: str, what: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    parts: list[Any] = content if isinstance(content, list) else [None]
    if parts and all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts):
        return "".join(part["text"] for part in parts)
    if role == "tool":
        return json.dumps(content, ensure_ascii=False, default=str)
    raise BadRow(f"{what} holds {str(content)[:40]}, not text. Only text and images can be trained on.")


def _call(call: Any, what: str) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise BadRow(f"a tool call in {what} has no name. Write it as {{function: {{name, arguments}}}}.")
    arguments = decoded(function.get("arguments") or {}, f"`arguments` in {what}")
    if not isinstance(arguments, Mapping):
        raise BadRow(f"`arguments` in {what} is not an object. Give each argument by name.")
    made = {"type": "function", "function": {"name": function["name"], "arguments": dict(arguments)}}
    return {"id": call["id"], **made} if call.get("id") else made
