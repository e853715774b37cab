"""Tells what a row is by its fields: a chat, a prompt and response, a document, token ids or a pair."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from indexed_data.readers.fields import loosely, pick
from indexed_data.readers.records import BadRow
from trainer_core.rows.examples.columns import Watched, as_switch, is_empty, is_switched_on, unread, unread_beside_ids
from trainer_core.rows.examples.messages import Chat, Message, decoded, read_messages, read_tools, with_call_ids
from trainer_core.rows.examples.tokenised import TOKEN_FIELDS, Tokenised, read_tokenised

_CHATS = ("messages", "conversations", "interactions", "conversation")
_PROMPTS = ("prompt", "context", "question")
_RESPONSES = ("response", "completion", "answer", "output")
_PROMPT_ORDER = ("prompt", "instruction", "question", "context", "input")
_DOCUMENTS = ("text", "content")
_TEXT_FIELDS = ("prompt", "response", "instruction", "input", "output", "messages", "system", "tools", "text")
SFT_FIELDS = (*_TEXT_FIELDS, *TOKEN_FIELDS)
PAIR_FIELDS = ("prompt", "context", "chosen", "rejected", "p_chosen", "messages", "system", "tools")
RATED_FIELDS = (*(name for name in _TEXT_FIELDS if name != "text"), "label")
COLUMNS = tuple(dict.fromkeys((*_TEXT_FIELDS, *PAIR_FIELDS, *_CHATS, *_PROMPTS, *_RESPONSES, *_DOCUMENTS, "input_ids")))
PLACEHOLDER = re.compile(r"\{([A-Za-z_][\w.]*)\}")


@dataclass(frozen=True)
class Completion:
    prompt: str
    response: str


@dataclass(frozen=True)
class Pair:
    chosen: Chat | Completion
    rejected: Chat | Completion
    p_chosen: float


class _Row(Watched):
    notes: set[str] | None = None
    """What was left out of it. None in row version 1."""

    def messages(self, key: str) -> tuple[list[Message], list[bool]]:
        return read_messages(self[key], key, self.notes)


@dataclass(frozen=True)
class Layouts:
    fields: Mapping[str, str]
    prompt_template: str | None
    has_chat_template: bool
    among_others: bool = False
    """In a blend, `fields` is for the sources that have those columns."""

    version: int = 3

    def example(
        self, source: Mapping[str, Any], notes: set[str] | None = None
    ) -> Chat | Completion | Tokenised | str | None:
        """A string is a document, and None a row that says not to train on it. `notes` gains what is left out."""
        row, named = self._named(source, notes)
        if self.version > 2 and row.notes is not None and _is_tokenised(row, named):
            tokens, wanted = read_tokenised(row, row.notes), is_switched_on(row)
            row.notes |= unread_beside_ids(row)
            row.notes.update(["given as ids, and so without the prompt template"] * bool(self.prompt_template))
            return tokens if wanted else None
        made = self._example(source, row, named)
        return made if self._is_wanted(row, named, made) else None

    def pair(self, source: Mapping[str, Any], notes: set[str] | None = None) -> Pair | None:
        row, named = self._named(source, notes)
        made = self._pair(source, row, named)
        return made if self._is_wanted(row, named, made.chosen) else None

    def rated(self, source: Mapping[str, Any], notes: set[str]) -> tuple[Chat | Completion, bool] | None:
        """An answer, and whether it is desirable. In a chat, the rating is of the last one."""
        row, named = self._named(source, notes)
        if (key := _first(row, ("label", "kto_tag"))) is None:
            raise _unknown(source, "a `label`, true or false, beside its answer", "{label: COLUMN}")
        desirable = _rating(row, key)
        row.setdefault("only_last", True)
        row.read.add("only_last")
        if isinstance(made := self._example(source, row, named), str):
            raise _unknown(source, "`prompt` and `completion`, or `messages`", "{prompt: COLUMN, response: COLUMN}")
        return (made, desirable) if self._is_wanted(row, named, made) else None

    def _is_wanted(self, row: _Row, named: set[str], made: object) -> bool:
        if row.notes is None:
            return True
        wanted = is_switched_on(row)
        row.notes |= unread(row, isinstance(made, Chat), bool(named or self.prompt_template))
        return wanted

    def _example(self, source: Mapping[str, Any], row: _Row, named: set[str]) -> Chat | Completion | str:
        if "text" in named:
            return _text(row, "text")
        if (key := _first(row, _CHATS)) and (key in named or not named & {"prompt", "response", "output"}):
            turns, trained = row.messages(key)
            answer = _first(row, _RESPONSES) if self.version > 1 and turns[-1]["role"] != "assistant" else None
            if answer is not None:
                more, flags = _answer(row, answer)
                turns, trained = turns + more, trained + flags
            return _answered(_chat(row, turns, trained), _switch(row.get("only_last")))
        if (key := "output" if "output" in named else _first(row, _RESPONSES)) is not None:
            if not row[key] and row[key] != 0:
                raise BadRow(f"`{key}` is empty. Write the answer, or remove the row.")
            made = self._continued(source, row, self._prompt(source, row, named), key)
            return _answered(made, False) if isinstance(made, Chat) else made
        if (key := _first(row, _DOCUMENTS)) and not _first(row, (*_PROMPTS, "instruction")):
            return _text(row, key)
        raise _unknown(source, "`messages`, `prompt` and `response`, or `text`", "{prompt: COLUMN, response: COLUMN}")

    def _pair(self, source: Mapping[str, Any], row: _Row, named: set[str]) -> Pair:
        if "chosen" not in row or "rejected" not in row:
            raise _unknown(source, "`prompt`, `chosen` and `rejected`", "{chosen: COLUMN, rejected: COLUMN}")
        sides = self._whole_chats(row)
        if sides is None:
            key = _first(row, _CHATS) if "messages" in named or not _first(row, _PROMPTS) else None
            if self.version > 1 and not key and self._lacks_prompt(row):
                _part_prompt(row)
            prompt = row.messages(key)[0] if key else self._prompt(source, row, named)
            if isinstance(prompt, str) and any(_is_messages(row[side]) for side in ("chosen", "rejected")):
                prompt = self._as_turns(source, prompt)
            sides = [self._continued(source, row, prompt, side) for side in ("chosen", "rejected")]
        return Pair(sides[0], sides[1], _chance(row.get("p_chosen", "")))

    def _lacks_prompt(self, row: _Row) -> bool:
        needed = self.prompt_template in (None, "chat") or "{prompt}" in str(self.prompt_template)
        return needed and not _first(row, _PROMPT_ORDER)

    def _named(self, source: Mapping[str, Any], notes: set[str] | None) -> tuple[_Row, set[str]]:
        """The row's fields under our names, and which of them the recipe named."""
        row = {_plain_name(name): value for name, value in source.items() if value is not None}
        found, missing = {}, []
        for name, column in self.fields.items():
            try:
                found[name] = pick(source, column)
            except BadRow as fault:
                missing.append(fault)
        if missing and (found or not self.among_others):
            raise BadRow(str(missing[0]).replace("--field (in a recipe, data.fields)", "data.fields"))
        for name in found:
            row.pop(_plain_name(self.fields[name]), None)
        own = [*self.fields.values(), *PLACEHOLDER.findall(self.prompt_template or ""), *getattr(source, "read", ())]
        made = _Row(
            row | {name: "" if value is None else value for name, value in found.items()},
            (_plain_name(part) for column in own for part in (column, str(column).partition(".")[0])),
        )
        if self.version > 1:
            made.notes = set() if notes is None else notes
        return made, set(found)

    def _prompt(self, source: Mapping[str, Any], row: _Row, named: set[str]) -> str | list[Message]:
        order = sorted(_PROMPT_ORDER, key=lambda key: key not in named)
        key = _first(row, tuple(order))
        if key is None:
            if self._lacks_prompt(row):
                raise _unknown(source, "a `prompt` before its answer", "{prompt: COLUMN}")
            return ""
        if _is_messages(row[key]):
            return row.messages(key)[0]
        if key != "instruction":
            if key != "context" and dict.get(row, "context") and not named and self.prompt_template in (None, "chat"):
                fix = f'Join them in data.prompt_template, as in "{{context}} {{{key}}}", or choose one in data.fields.'
                raise BadRow(f"the row has both `{key}` and `context`. {fix}")
            return _text(row, key)
        instruction, extra = _text(row, key), _first(row, ("input", "context"))
        given = _text(row, extra) if extra else ""
        joined = f"{instruction}\n\n{given}" if given else instruction
        if self.prompt_template not in (None, "chat"):
            return joined
        if self.has_chat_template or self.prompt_template == "chat" or row.get("history"):
            return [*_history(row.get("history") or []), {"role": "user", "content": joined}]
        return f"### Instruction:\n{instruction}\n\n" + f"### Input:\n{given}\n\n" * bool(given) + "### Response:\n"

    def _continued(
        self, source: Mapping[str, Any], row: _Row, prompt: str | list[Message], key: str
    ) -> Chat | Completion:
        if isinstance(prompt, str):
            if self.prompt_template != "chat" and not _is_messages(row[key]):
                system = "" if self.prompt_template else _system(row)
                return Completion(f"{system}\n\n" * bool(system) + self._filled(source, prompt), _text(row, key))
            prompt = self._as_turns(source, prompt)
        turns, trained = _answer(row, key)
        return _chat(row, [*prompt, *turns], [False] * len(prompt) + trained)

    def _as_turns(self, source: Mapping[str, Any], prompt: str) -> list[Message]:
        return [{"role": "user", "content": self._filled(source, prompt)}]

    def _filled(self, source: Mapping[str, Any], prompt: str) -> str:
        if self.prompt_template is None or self.prompt_template == "chat":
            return prompt

        def value(found: re.Match[str]) -> str:
            try:
                picked = prompt if found[1] == "prompt" else pick(source, found[1])
            except BadRow:
                raise _unknown(source, f"`{found[1]}`, for data.prompt_template", None) from None
            return "" if picked is None else str(picked)

        return PLACEHOLDER.sub(value, self.prompt_template)

    def _whole_chats(self, row: _Row) -> list[Chat | Completion] | None:
        """Some sets repeat the prompt in both answers. It is then the turns that they share."""
        if not (_is_messages(row["chosen"]) and _is_messages(row["rejected"])):
            return None
        read = [row.messages(side) for side in ("chosen", "rejected")]
        if all(turns[0]["role"] == "assistant" for turns, _ in read):
            return None
        shared = 0
        while shared < min(len(turns) for turns, _ in read) - 1 and read[0][0][shared] == read[1][0][shared]:
            shared += 1
        if not shared or any(turns[shared]["role"] != "assistant" for turns, _ in read):
            raise BadRow("`chosen` and `rejected` do not answer the same turns. Fix or remove the row.")
        return [_chat(row, turns, [False] * shared + trained[shared:]) for turns, trained in read]


def _is_tokenised(row: _Row, named: set[str]) -> bool:
    """Ids come before the text beside them, as in TRL, unless the recipe names the text or has its own use for them."""
    if "input_ids" in named:
        return True
    if "input_ids" not in row or not named.isdisjoint(_TEXT_FIELDS):
        return False
    is_for_training = "input_ids" not in row.read and not is_empty(dict.get(row, "input_ids"))
    return is_for_training or not _first(row, (*_CHATS, *_RESPONSES, *_DOCUMENTS))


def _answer(row: _Row, key: str) -> tuple[list[Message], list[bool]]:
    return (
        row.messages(key) if _is_messages(row[key]) else ([{"role": "assistant", "content": _text(row, key)}], [True])
    )


def _part_prompt(row: _Row) -> None:
    """Where two texts share their start, as HH-RLHF's do, that is the prompt, up to its last whole word."""
    if not all(isinstance(row[side], str) for side in ("chosen", "rejected")):
        return
    shared = os.path.commonprefix([row["chosen"][:-1], row["rejected"][:-1]])  # noqa: RUF071
    words = re.match(r".*\S(?=\s)", shared, re.S)
    if prompt := words[0] if words else shared:
        row.update(prompt=prompt, chosen=row["chosen"][len(prompt) :], rejected=row["rejected"][len(prompt) :])


def _plain_name(name: object) -> str:
    """A spreadsheet's `P chosen` is `p_chosen`."""
    return re.sub(r"[ -]", "_", loosely(str(name)))


def _first(row: Mapping[str, Any], keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if key in row), None)


def _is_messages(value: Any) -> bool:
    return isinstance(value, list | Mapping)


def _text(row: Mapping[str, Any], key: str) -> str:
    value = row[key]
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise BadRow(f"`{key}` holds {str(value)[:40]}, not text. Fix or remove the row.")
    return str(value)


def _switch(value: Any) -> bool:
    return value.strip().lower() in ("true", "1") if isinstance(value, str) else bool(value)


def _system(row: Mapping[str, Any]) -> str:
    key = _first(row, ("system", "system_prompt"))
    return _text(row, key) if key else ""


def _history(turns: Any) -> list[Message]:
    if not isinstance(turns, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        raise BadRow("`history` is not a list of [question, answer]. Fix or remove the row.")
    roles = ("user", "assistant")
    return [{"role": role, "content": str(text)} for turn in turns for role, text in zip(roles, turn, strict=True)]


def _chat(row: _Row, messages: list[Message], trains: list[bool]) -> Chat:
    if (system := _system(row)) and messages[0] != (turn := {"role": "system", "content": system}):
        messages, trains = [turn, *messages], [False, *trains]
    answers = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
    if not answers:
        raise BadRow("the chat has no assistant message, so nothing to learn. Add one, or remove the row.")
    if answers[0] == 0 and trains[0]:
        raise BadRow("the chat starts with the assistant. Put a user message first, or give this one weight 0.")
    stop = answers[-1] + 1  # what nobody answers teaches nothing
    tools, arguments = row.get("tools") or row.get("available_tools"), {}
    if row.notes is not None:
        row.notes.update(["with messages after the last answer, which are left out"] * (stop < len(messages)))
        tools = tools or row.get("functions")
        if not isinstance(arguments := decoded(row.get("chat_template_kwargs") or {}, "`chat_template_kwargs`"), dict):
            raise BadRow("`chat_template_kwargs` is not an object. Give each argument by name.")
    return Chat(with_call_ids(messages[:stop]), trains[:stop], read_tools(tools), arguments)


def _answered(chat: Chat, only_last: bool) -> Chat:
    trains = [False] * (len(chat.trains) - 1) + chat.trains[-1:] if only_last else chat.trains
    for message, trained in zip(chat.messages, trains, strict=True):
        if trained and not message["content"].strip() and "tool_calls" not in message:
            raise BadRow("an assistant message is empty. Write it, give it weight 0, or remove the row.")
    return replace(chat, trains=trains)


def _chance(value: Any) -> float:
    try:
        if 0 <= (chance := float(1 if value == "" else value)) <= 1:
            return chance
    except (TypeError, ValueError):
        pass
    raise BadRow(f"`p_chosen` is {value!r}. Give a number from 0 to 1, as in 0.8.")


def _rating(row: _Row, key: str) -> bool:
    rating = as_switch(value := row[key])
    if rating is None and (rating := {"1": True, "0": False}.get(str(value).strip().removesuffix(".0"))) is None:
        raise BadRow(f"`{key}` is {str(value)[:40]!r}. Give true or false, or 1 or 0.")
    return rating


def _unknown(source: Mapping[str, Any], needed: str, mapping: str | None) -> BadRow:
    names = ", ".join(repr(str(name)[:40]) for name, value in list(source.items())[:30] if value is not None)
    fix = f"Name the columns in data.fields, as in {mapping}." if mapping else "Use one of those."
    return BadRow(f"a row needs {needed}, and this one has: {names or 'nothing'}. {fix}")
