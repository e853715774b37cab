"""Chats in any known layout, brought to the one that chat templates take."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from indexed_data.readers.records import BadRow

Message = dict[str, Any]

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **{"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "function_call": "assistant"},
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
}
_PASSED_ON = ("name", "tool_call_id", "reasoning_content", "thinking")


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    trains: list[bool]
    """For each message, whether its tokens carry loss."""
    tools: list[Any] | None = None


def decoded(value: Any, what: str) -> Any:
    """Tables, and many published sets, hold lists and objects as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except ValueError as error:
        raise BadRow(f"{what} is text that is not JSON ({error}). Fix or remove the row.") from None


def read_messages(value: Any, what: str) -> tuple[list[Message], list[bool]]:
    items = [value] if isinstance(value, Mapping) else decoded(value, f"`{what}`")
    if not isinstance(items, list) or not items:
        raise BadRow(f"`{what}` holds {str(value)[:40]!r}. Give a list of messages, each with a role and content.")
    read = [_message(item, f"message {number} of `{what}`") for number, item in enumerate(items, 1)]
    return [message for message, _ in read], [trains for _, trains in read]


def read_tools(value: Any) -> list[Any] | None:
    tools = decoded(value or [], "`tools`")
    if not isinstance(tools, list) or not all(isinstance(tool, Mapping) for tool in tools):
        raise BadRow("`tools` is not a list of objects. Give one JSON schema for each tool.")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None


def with_call_ids(messages: list[Message]) -> list[Message]:
    """ShareGPT has no call ids, and Mistral's formats need them: nine letters and digits. Results come in order."""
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


def _message(item: Any, what: str) -> tuple[Message, bool]:
    if not isinstance(item, Mapping):
        raise BadRow(f"{what} is not an object. Give it a role and content.")
    item = {key: value for key, value in item.items() if value is not None}  # Arrow fills absent keys with nulls
    speaker = str(item.get("role", item.get("from", ""))).strip().lower()
    if speaker not in _ROLES:
        raise BadRow(f"{what} has the role {speaker!r}. Use system, user, assistant or tool.")
    role = _ROLES[speaker]
    content = next((item[key] for key in ("content", "value", "text") if key in item), None)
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


def _text(content: Any, role: str, what: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    parts: list[Any] = content if isinstance(content, list) else [None]
    if parts and all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts):
        return "".join(part["text"] for part in parts)
    if role == "tool":
        return json.dumps(content, ensure_ascii=False, default=str)
    raise BadRow(f"{what} holds {str(content)[:40]}, not text. Only text can be trained on.")


def _call(call: Any, what: str) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise BadRow(f"a tool call in {what} has no name. Write it as {{function: {{name, arguments}}}}.")
    arguments = decoded(function.get("arguments") or {}, f"`arguments` in {what}")
    if not isinstance(arguments, Mapping):
        raise BadRow(f"`arguments` in {what} is not an object. Give each argument by name.")
    made = {"type": "function", "function": {"name": function["name"], "arguments": dict(arguments)}}
    return {"id": call["id"], **made} if call.get("id") else made
