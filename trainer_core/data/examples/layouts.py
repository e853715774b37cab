"""Tells what a row is by its fields: a chat, a prompt and response, a document, token ids or a pair."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from indexed_data.readers.fields import pick
from indexed_data.readers.records import BadRow
from trainer_core.data.examples.columns import is_empty, is_switched_on, unread, unread_beside_ids
from trainer_core.data.examples.fields import (
    Fields,
    answer_turns,
    answered,
    chance_of,
    chat_of,
    first_of,
    history_turns,
    is_messages,
    is_true,
    part_prompt,
    plain_name,
    rating_in,
    system_text,
    text_in,
    unknown_layout,
)
from trainer_core.data.examples.framed import ALPACA, Framed, after, filled, followed_by, with_headings
from trainer_core.data.examples.messages import Chat, Message
from trainer_core.data.examples.tokenised import TOKEN_FIELDS, Tokenised, read_tokenised
from trainer_core.model.prompt_format import PLACEHOLDER as PLACEHOLDER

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


@dataclass(frozen=True)
class Completion:
    prompt: str
    response: str


@dataclass(frozen=True)
class Pair:
    chosen: Chat | Completion
    rejected: Chat | Completion
    p_chosen: float


@dataclass(frozen=True)
class Layouts:
    fields: Mapping[str, str]
    prompt_template: str | None
    has_chat_template: bool
    among_others: bool = False
    """In a blend, `fields` is for the sources that have those columns."""

    def example(
        self, source: Mapping[str, Any], notes: set[str] | None = None
    ) -> Chat | Completion | Tokenised | str | None:
        """A string is a document, and None a row that says not to train on it. `notes` gains what is left out."""
        row, named = self._named(source, notes)
        if _is_tokenised(row, named):
            tokens, wanted = read_tokenised(row, row.notes), is_switched_on(row)
            row.notes |= unread_beside_ids(row)
            if self.prompt_template:
                row.notes.add("given as ids, and so without the prompt template")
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
        if (key := first_of(row, ("label", "kto_tag"))) is None:
            raise unknown_layout(source, "a `label`, true or false, beside its answer", "{label: COLUMN}")
        desirable = rating_in(row, key)
        row.setdefault("only_last", True)
        row.read.add("only_last")
        if isinstance(made := self._example(source, row, named), str):
            raise unknown_layout(
                source, "`prompt` and `completion`, or `messages`", "{prompt: COLUMN, response: COLUMN}"
            )
        return (made, desirable) if self._is_wanted(row, named, made) else None

    def as_text(self, source: Mapping[str, Any], pair: Pair) -> Pair:
        """A pair of chats, for a model that has only read prompts as text."""
        sides: list[Chat | Completion] = []
        for chat in (pair.chosen, pair.rejected):
            assert isinstance(chat, Chat)
            if chat.tools or any("tool_calls" in message for message in chat.messages):
                raise BadRow("it has tools, and the model was trained on no chats.")
            prompt, first = "", chat.first_trained
            for message in chat.messages[:first]:
                text = message["content"]
                if message["role"] == "assistant":
                    prompt = followed_by(prompt, text)
                else:
                    prompt = after(prompt, self._filled(source, text) if message["role"] == "user" else text)
            sides.append(Completion(prompt, "\n\n".join(message["content"] for message in chat.messages[first:])))
        return Pair(sides[0], sides[1], pair.p_chosen)

    def _is_wanted(self, row: Fields, named: set[str], made: object) -> bool:
        wanted = is_switched_on(row)
        row.notes |= unread(row, isinstance(made, Chat), bool(named or self.prompt_template))
        return wanted

    def _example(self, source: Mapping[str, Any], row: Fields, named: set[str]) -> Chat | Completion | str:
        if "text" in named:
            return text_in(row, "text")
        if (key := first_of(row, _CHATS)) and (key in named or not named & {"prompt", "response", "output"}):
            turns, trained = row.messages(key)
            answer = first_of(row, _RESPONSES) if turns[-1]["role"] != "assistant" else None
            if answer is not None:
                more, flags = answer_turns(row, answer)
                turns, trained = turns + more, trained + flags
            return answered(chat_of(row, turns, trained), is_true(row.get("only_last")))
        if (key := "output" if "output" in named else first_of(row, _RESPONSES)) is not None:
            if not row[key] and row[key] != 0:
                raise BadRow(f"`{key}` is empty. Write the answer, or remove the row.")
            made = self._continued(source, row, self._prompt(source, row, named), key, self._takes_prefill)
            return answered(made, False) if isinstance(made, Chat) else made
        if (key := first_of(row, _DOCUMENTS)) and not first_of(row, (*_PROMPTS, "instruction")):
            return text_in(row, key)
        raise unknown_layout(
            source, "`messages`, `prompt` and `response`, or `text`", "{prompt: COLUMN, response: COLUMN}"
        )

    def _pair(self, source: Mapping[str, Any], row: Fields, named: set[str]) -> Pair:
        if "chosen" not in row or "rejected" not in row:
            raise unknown_layout(source, "`prompt`, `chosen` and `rejected`", "{chosen: COLUMN, rejected: COLUMN}")
        sides = self._whole_chats(row)
        if sides is None:
            key = first_of(row, _CHATS) if "messages" in named or not first_of(row, _PROMPTS) else None
            if not key and self._lacks_prompt(row):
                part_prompt(row)
            prompt = row.messages(key)[0] if key else self._prompt(source, row, named)
            if isinstance(prompt, str) and any(is_messages(row[side]) for side in ("chosen", "rejected")):
                prompt = self._as_turns(source, prompt)
            takes_prefill = self._takes_prefill and not key
            sides = [self._continued(source, row, prompt, side, takes_prefill) for side in ("chosen", "rejected")]
        return Pair(sides[0], sides[1], chance_of(row.get("p_chosen", "")))

    @property
    def _takes_prefill(self) -> bool:
        """Whether an assistant turn that ends `prompt` starts the answer. That of a column of whole chats does not."""
        return plain_name(self.fields.get("prompt")) not in _CHATS

    @property
    def _has_headings(self) -> bool:
        """As in a run that starts from a model which was trained on Alpaca's."""
        return self.prompt_template == ALPACA

    def _lacks_prompt(self, row: Fields) -> bool:
        needed = self.prompt_template in (None, "chat") or "{prompt}" in str(self.prompt_template)
        return needed and not first_of(row, _PROMPT_ORDER)

    def _named(self, source: Mapping[str, Any], notes: set[str] | None) -> tuple[Fields, set[str]]:
        """The row's fields under our names, and which of them the recipe named."""
        row = {plain_name(name): value for name, value in source.items() if value is not None}
        found, missing = {}, []
        for name, column in self.fields.items():
            try:
                found[name] = pick(source, column)
            except BadRow as fault:
                missing.append(fault)
        if missing and (found or not self.among_others):
            raise BadRow(str(missing[0]).replace("--field (in a recipe, data.fields)", "data.fields"))
        for name in found:
            row.pop(plain_name(self.fields[name]), None)
        own = [*self.fields.values(), *PLACEHOLDER.findall(self.prompt_template or ""), *getattr(source, "read", ())]
        made = Fields(
            row | {name: "" if value is None else value for name, value in found.items()},
            (plain_name(part) for column in own for part in (column, str(column).partition(".")[0])),
        )
        made.notes = set() if notes is None else notes
        return made, set(found)

    def _prompt(self, source: Mapping[str, Any], row: Fields, named: set[str]) -> str | list[Message]:
        order = sorted(_PROMPT_ORDER, key=lambda key: key not in named)
        key = first_of(row, tuple(order))
        if key is None:
            if self._lacks_prompt(row):
                raise unknown_layout(source, "a `prompt` before its answer", "{prompt: COLUMN}")
            return ""
        if is_messages(row[key]):
            return row.messages(key)[0]
        if key != "instruction":
            if key != "context" and dict.get(row, "context") and not named and self.prompt_template in (None, "chat"):
                fix = f'Join them in data.prompt_template, as in "{{context}} {{{key}}}", or choose one in data.fields.'
                raise BadRow(f"the row has both `{key}` and `context`. {fix}")
            return text_in(row, key)
        instruction, extra = text_in(row, key), first_of(row, ("input", "context"))
        given = text_in(row, extra) if extra else ""
        joined = f"{instruction}\n\n{given}" if given else instruction
        if self._has_headings:
            return with_headings(instruction, given)
        if self.prompt_template not in (None, "chat"):
            return joined
        if self.has_chat_template or self.prompt_template == "chat" or row.get("history"):
            return [*history_turns(row.get("history") or []), {"role": "user", "content": joined}]
        return with_headings(instruction, given)

    def _continued(
        self, source: Mapping[str, Any], row: Fields, prompt: str | list[Message], key: str, takes_prefill: bool
    ) -> Chat | Completion:
        if isinstance(prompt, str):
            if self.prompt_template != "chat" and not is_messages(row[key]):
                return Completion(self._as_text(source, row, prompt), text_in(row, key))
            prompt = self._as_turns(source, prompt)
        turns, trained = answer_turns(row, key)
        if takes_prefill and trained[0] and prompt[-1]["role"] == "assistant" and "tool_calls" not in prompt[-1]:
            prefill = prompt[-1]["content"]
            turns = [prompt[-1] | turns[0] | {"content": prefill + turns[0]["content"]}, *turns[1:]]
            return replace(chat_of(row, [*prompt[:-1], *turns], [False] * (len(prompt) - 1) + trained), prefill=prefill)
        return chat_of(row, [*prompt, *turns], [False] * len(prompt) + trained)

    def _as_text(self, source: Mapping[str, Any], row: Fields, prompt: str) -> str:
        system = system_text(row) if self.prompt_template is None or self._has_headings else ""
        return after(system, self._filled(source, prompt))

    def _as_turns(self, source: Mapping[str, Any], prompt: str) -> list[Message]:
        return [{"role": "user", "content": self._filled(source, prompt)}]

    def _filled(self, source: Mapping[str, Any], prompt: str) -> str:
        if self.prompt_template is None or self.prompt_template == "chat" or isinstance(prompt, Framed):
            return prompt

        def value(name: str) -> str:
            try:
                picked = prompt if name == "prompt" else pick(source, name)
            except BadRow:
                # A model's template may call the prompt as its own data did.
                is_alone = set(PLACEHOLDER.findall(str(self.prompt_template))) == {name}
                if prompt and is_alone and name in ("question", "instruction"):
                    return prompt
                wanted = f"`{name}`, for data.prompt_template (by default the starting model's)"
                raise unknown_layout(source, wanted, None) from None
            return "" if picked is None else str(picked)

        return filled(self.prompt_template, value)

    def _whole_chats(self, row: Fields) -> list[Chat | Completion] | None:
        """Some sets repeat the prompt in both answers. It is then the turns that they share."""
        if not (is_messages(row["chosen"]) and is_messages(row["rejected"])):
            return None
        read = [row.messages(side) for side in ("chosen", "rejected")]
        if all(turns[0]["role"] == "assistant" for turns, _ in read):
            return None
        shared = 0
        while shared < min(len(turns) for turns, _ in read) - 1 and read[0][0][shared] == read[1][0][shared]:
            shared += 1
        if not shared or any(turns[shared]["role"] != "assistant" for turns, _ in read):
            raise BadRow("`chosen` and `rejected` do not answer the same turns. Fix or remove the row.")
        return [chat_of(row, turns, [False] * shared + trained[shared:]) for turns, trained in read]


def _is_tokenised(row: Fields, named: set[str]) -> bool:
    """Ids come before the text beside them, as in TRL, unless the recipe names the text or has its own use for them."""
    if "input_ids" in named:
        return True
    if "input_ids" not in row or not named.isdisjoint(_TEXT_FIELDS):
        return False
    is_for_training = "input_ids" not in row.read and not is_empty(dict.get(row, "input_ids"))
    return is_for_training or not first_of(row, (*_CHATS, *_RESPONSES, *_DOCUMENTS))
