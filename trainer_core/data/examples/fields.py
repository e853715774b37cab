"""Reads a row's fields as texts, turns, chats and numbers, or says what is wrong with them."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from indexed_data.readers.fields import loosely
from indexed_data.readers.records import BadRow
from trainer_core.data.examples.columns import Watched, as_switch
from trainer_core.data.examples.framed import Framed
from trainer_core.data.examples.messages import Chat, Message, decoded, read_messages, read_tools, with_call_ids


class Fields(Watched):
    notes: set[str]
    """What was left out of it."""

    def messages(self, key: str) -> tuple[list[Message], list[bool]]:
        return read_messages(self[key], key, self.notes)


def answer_turns(row: Fields, key: str) -> tuple[list[Message], list[bool]]:
    return (
        row.messages(key) if is_messages(row[key]) else ([{"role": "assistant", "content": text_in(row, key)}], [True])
    )


def part_prompt(row: Fields) -> None:
    """Where two texts share their start, as HH-RLHF's do, that is the prompt, up to its last whole word."""
    if not all(isinstance(row[side], str) for side in ("chosen", "rejected")):
        return
    shared = os.path.commonprefix([row["chosen"][:-1], row["rejected"][:-1]])  # noqa: RUF071
    words = re.match(r".*\S(?=\s)", shared, re.S)
    if prompt := words[0] if words else shared:
        row.update(prompt=prompt, chosen=row["chosen"][len(prompt) :], rejected=row["rejected"][len(prompt) :])


def plain_name(name: object) -> str:
    """A spreadsheet's `P chosen` is `p_chosen`."""
    return re.sub(r"[ -]", "_", loosely(str(name)))


def first_of(row: Mapping[str, Any], keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if key in row), None)


def is_messages(value: Any) -> bool:
    return isinstance(value, list | Mapping)


def text_in(row: Mapping[str, Any], key: str) -> str:
    value = row[key]
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise BadRow(f"`{key}` holds {str(value)[:40]}, not text. Fix or remove the row.")
    return value if isinstance(value, Framed) else str(value)


def is_true(value: Any) -> bool:
    return value.strip().lower() in ("true", "1") if isinstance(value, str) else bool(value)


def system_text(row: Mapping[str, Any]) -> str:
    key = first_of(row, ("system", "system_prompt"))
    return text_in(row, key) if key else ""


def history_turns(turns: Any) -> list[Message]:
    if not isinstance(turns, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        raise BadRow("`history` is not a list of [question, answer]. Fix or remove the row.")
    roles = ("user", "assistant")
    return [{"role": role, "content": str(text)} for turn in turns for role, text in zip(roles, turn, strict=True)]


def chat_of(row: Fields, messages: list[Message], trains: list[bool]) -> Chat:
    if (system := system_text(row)) and messages[0] != (turn := {"role": "system", "content": system}):
        messages, trains = [turn, *messages], [False, *trains]
    answers = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
    if not answers:
        raise BadRow("the chat has no assistant message, so nothing to learn. Add one, or remove the row.")
    if answers[0] == 0 and trains[0]:
        raise BadRow("the chat starts with the assistant. Put a user message first, or give this one weight 0.")
    stop = answers[-1] + 1  # what nobody answers teaches nothing
    if stop < len(messages):
        row.notes.add("with messages after the last answer, which are left out")
    tools = row.get("tools") or row.get("available_tools") or row.get("functions")
    arguments = decoded(row.get("chat_template_kwargs") or {}, "`chat_template_kwargs`")
    if not isinstance(arguments, dict):
        raise BadRow("`chat_template_kwargs` is not an object. Give each argument by name.")
    return Chat(with_call_ids(messages[:stop]), trains[:stop], read_tools(tools), arguments)


def answered(chat: Chat, only_last: bool) -> Chat:
    trains = [False] * (len(chat.trains) - 1) + chat.trains[-1:] if only_last else chat.trains
    for message, trained in zip(chat.messages, trains, strict=True):
        if trained and not message["content"].strip() and "tool_calls" not in message:
            raise BadRow("an assistant message is empty. Write it, give it weight 0, or remove the row.")
    return replace(chat, trains=trains)


def chance_of(value: Any) -> float:
    try:
        if 0 <= (chance := float(1 if value == "" else value)) <= 1:
            return chance
    except (TypeError, ValueError):
        pass
    raise BadRow(f"`p_chosen` is {value!r}. Give a number from 0 to 1, as in 0.8.")


def rating_in(row: Fields, key: str) -> bool:
    rating = as_switch(value := row[key])
    if rating is None and (rating := {"1": True, "0": False}.get(str(value).strip().removesuffix(".0"))) is None:
        raise BadRow(f"`{key}` is {str(value)[:40]!r}. Give true or false, or 1 or 0.")
    return rating


def unknown_layout(source: Mapping[str, Any], needed: str, mapping: str | None) -> BadRow:
    names = ", ".join(repr(str(name)[:40]) for name, value in list(source.items())[:30] if value is not None)
    fix = f"Name the columns in data.fields, as in {mapping}." if mapping else "Use one of those."
    return BadRow(f"a row needs {needed}, and this one has: {names or 'nothing'}. {fix}")
