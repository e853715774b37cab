"""Reads a row's fields as texts, prompts, answers and chats, and reports what is wrong with a bad row."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from indexed_data.readers.fields import loosely, pick
from indexed_data.readers.records import BadRow
from trainer_core.data.examples.columns import ONLY_IMAGES, Watched, is_empty
from trainer_core.data.examples.framed import ALPACA, Framed, after, filled, with_headings
from trainer_core.data.examples.images import COLUMNS as IMAGE_COLUMNS
from trainer_core.data.examples.images import RowImages
from trainer_core.data.examples.messages import (
    Chat,
    Completion,
    Message,
    decoded,
    read_messages,
    read_tools,
    with_call_ids,
)
from trainer_core.data.examples.settings import Settings
from trainer_core.model.images import MARK
from trainer_core.model.prompt_format import CHAT, PLACEHOLDER

CHATS = ("messages", "conversations", "interactions", "conversation")
PROMPTS = ("prompt", "context", "question")
RESPONSES = ("response", "completion", "answer", "output")
PROMPT_ORDER = ("prompt", "instruction", "question", "context", "input")
DOCUMENTS = ("text", "content")
TEXT_FIELDS = ("prompt", "response", "instruction", "input", "output", "messages", "system", "tools", "text")
COLUMNS = tuple(dict.fromkeys((*CHATS, *PROMPT_ORDER, *RESPONSES, *DOCUMENTS, "system", "tools", "input_ids")))
"""The column names by which a table's header is recognised, in addition to the row format's own fields."""
_BRACES = re.compile(r"\{[^{}]+\}")


class Fields(Watched):
    """One row of a data file, as `RowFormat.read` receives it.

    It is a dict of the row's columns, in which those that `data.fields` maps appear under the format's field names.
    Indexing a missing field raises `BadRow`, with a message that tells the user how to map it.
    """

    def __init__(
        self,
        source: Mapping[str, Any],
        settings: Settings,
        has_chat_template: bool,
        notes: set[str],
        images: RowImages | None = None,
    ) -> None:
        row = {_plain_name(name): value for name, value in source.items() if value is not None}
        found, missing = {}, []
        for name, column in settings.fields.items():
            try:
                found[name] = pick(source, column)
            except BadRow as fault:
                missing.append(fault)
        if missing and (found or not settings.among_others):
            raise BadRow(str(missing[0]).replace("--field (in a recipe, data.fields)", "data.fields"))
        for name in found:
            row.pop(_plain_name(settings.fields[name]), None)
        template = settings.prompt_template
        own = [*settings.fields.values(), *PLACEHOLDER.findall(template or ""), *getattr(source, "read", ())]
        super().__init__(
            row | {name: "" if value is None else value for name, value in found.items()},
            (_plain_name(part) for column in own for part in (column, str(column).partition(".")[0])),
        )
        self.source, self.template, self._has_chat_template = source, template, has_chat_template
        self.named = set(found)
        """The names of the fields that `data.fields` maps to a column of this row."""
        self.notes = notes
        """Notes on what was changed or left out. The run's summary counts the rows that have each note."""
        self.takes_prefill = _plain_name(settings.fields.get("prompt")) not in CHATS
        """Whether a final assistant turn in `prompt` is the start of the answer. It is not if `prompt` is mapped to a
        column of complete chats."""
        self._images = images or RowImages()
        given = (
            name for name in IMAGE_COLUMNS if not is_empty(dict.get(self, name)) and f"{{{name}}}" not in str(template)
        )
        self._image_column = None if self._images.refusal else next(given, None)
        self.has_images = False
        """Whether a chat that was made of the row has images."""
        self.must_chat = template == CHAT or self._image_column is not None
        """Whether a text prompt becomes a user's message, because of `data.prompt_template` or the row's images."""

    def __missing__(self, key: str) -> Any:
        raise self.lacks(f"`{key}`", f"{{{key}: COLUMN}}")

    def lacks(self, needed: str, mapping: str | None) -> BadRow:
        """Returns a `BadRow` to raise, which says that the row needs `needed` and lists the columns that it has.

        `mapping` is an example value of `data.fields` to suggest, such as `{label: COLUMN}`.
        """
        names = ", ".join(repr(str(name)[:40]) for name, value in list(self.source.items())[:30] if value is not None)
        fix = f"Name the columns in data.fields, as in {mapping}." if mapping else "Use one of those."
        return BadRow(f"a row needs {needed}, and this one has: {names or 'nothing'}. {fix}")

    def uses_images_of(self, column: str) -> bool:
        """Returns whether a chat that is made of the row gets the images in this column."""
        return column == self._image_column

    @property
    def why_no_media(self) -> str:
        """The reason why a column of images, video or audio that the chats do not use makes the row a bad one."""
        return self._images.refusal or ONLY_IMAGES

    def first_of(self, *keys: str) -> str | None:
        """Returns the first of these fields that the row has, or None."""
        return next((key for key in keys if key in self), None)

    def text(self, key: str) -> str:
        """Returns a field as text. A number is converted, and any other type raises `BadRow`."""
        value = self[key]
        if isinstance(value, bool) or not isinstance(value, str | int | float):
            raise BadRow(f"`{key}` holds {str(value)[:40]}, not text. Fix or remove the row.")
        return value if isinstance(value, Framed) else str(value)

    def messages(self, key: str) -> tuple[list[Message], list[bool]]:
        """Returns a field as a list of chat messages, and a list that says whether each message carries loss."""
        return read_messages(self[key], key, self.notes, self._images)

    def example(self) -> Chat | Completion | str:
        """Reads the row as `sft` does: as a chat, a prompt with its response, or the text of a document."""
        if "text" in self.named:
            return self.text("text")
        key, answer = self.first_of(*CHATS), self.first_of(*RESPONSES)
        if key and (key in self.named or not self.named & {"prompt", "response", "output"}):
            turns, trained = self.messages(key)
            if answer and turns[-1]["role"] != "assistant":
                more, flags = self._answer_turns(answer)
                turns, trained = turns + more, trained + flags
            return _answered(self.chat(turns, trained), _is_true(self.get("only_last")))
        if key := "output" if "output" in self.named else answer:
            if not self[key] and self[key] != 0:
                raise BadRow(f"`{key}` is empty. Write the answer, or remove the row.")
            made = self.answer(self.prompt(), key)
            return _answered(made, False) if isinstance(made, Chat) else made
        if (key := self.first_of(*DOCUMENTS)) and not self.first_of(*PROMPTS, "instruction"):
            return self.text(key)
        raise self.lacks("`messages`, `prompt` and `response`, or `text`", "{prompt: COLUMN, response: COLUMN}")

    @property
    def lacks_prompt(self) -> bool:
        """Whether the row has no prompt field although the prompt template needs one."""
        is_needed = self.template in (None, CHAT) or "{prompt}" in str(self.template)
        return is_needed and not self.first_of(*PROMPT_ORDER)

    def prompt(self) -> str | list[Message]:
        """Returns the prompt as text or messages, from `prompt`, `instruction`, `question`, `context` or `input`."""
        if self.lacks_prompt:
            raise self.lacks("a `prompt` before its answer", "{prompt: COLUMN}")
        key = self.first_of(*sorted(PROMPT_ORDER, key=lambda key: key not in self.named))
        if key is None:
            return ""
        if is_messages(self[key]):
            return self.messages(key)[0]
        if key != "instruction":
            if key != "context" and dict.get(self, "context") and not self.named and self.template in (None, CHAT):
                fix = f'Join them in data.prompt_template, as in "{{context}} {{{key}}}", or choose one in data.fields.'
                raise BadRow(f"the row has both `{key}` and `context`. {fix}")
            return self.text(key)
        instruction, extra = self.text(key), self.first_of("input", "context")
        given = self.text(extra) if extra else ""
        joined = f"{instruction}\n\n{given}" if given else instruction
        if self.template not in (None, CHAT):
            # Alpaca's is the template of a run that starts from a model which was trained on those headings.
            return with_headings(instruction, given) if self.template == ALPACA else joined
        if self._has_chat_template or self.must_chat or self.get("history"):
            return [*_history_turns(self.get("history") or []), {"role": "user", "content": joined}]
        return with_headings(instruction, given)

    def answer(self, prompt: str | list[Message], key: str, may_prefill: bool = True) -> Chat | Completion:
        """Joins a prompt, in the recipe's template, to the answer in the field `key`, which carries the loss.

        Use the result in `Parsed.texts`. With `may_prefill`, the answer continues a final assistant turn of the prompt.
        """
        if isinstance(prompt, str):
            if not self.must_chat and not is_messages(self[key]):
                return Completion(self.as_text(prompt), self.text(key))
            prompt = self.as_turns(prompt)
        turns, trained = self._answer_turns(key)
        last = prompt[-1]
        if (
            may_prefill
            and self.takes_prefill
            and trained[0]
            and last["role"] == "assistant"
            and "tool_calls" not in last
        ):
            turns = [last | turns[0] | {"content": last["content"] + turns[0]["content"]}, *turns[1:]]
            chat = self.chat([*prompt[:-1], *turns], [False] * (len(prompt) - 1) + trained)
            return replace(chat, prefill=last["content"])
        return self.chat([*prompt, *turns], [False] * len(prompt) + trained)

    def chat(self, messages: list[Message], trains: list[bool]) -> Chat:
        """Builds a chat from the messages and the row's system message, tools and template arguments.

        `trains` says whether each message carries loss. Messages after the last answer are left out.
        """
        system = {"role": "system", "content": self._system_text()}
        if system["content"] and messages[0] != system:
            messages, trains = [system, *messages], [False, *trains]
        if not self._images.refusal:
            messages = self._images.placed(messages, self._listed_images())
            self.has_images |= any(MARK.search(message["content"]) for message in messages)
        answers = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        if not answers:
            raise BadRow("the chat has no assistant message, so nothing to learn. Add one, or remove the row.")
        if answers[0] == 0 and trains[0]:
            raise BadRow("the chat starts with the assistant. Put a user message first, or give this one weight 0.")
        stop = answers[-1] + 1  # messages after the last answer carry no loss
        if stop < len(messages):
            self.notes.add("with messages after the last answer, which are left out")
        tools = self.get("tools") or self.get("available_tools") or self.get("functions")
        arguments = decoded(self.get("chat_template_kwargs") or {}, "`chat_template_kwargs`")
        if not isinstance(arguments, dict):
            raise BadRow("`chat_template_kwargs` is not an object. Give each argument by name.")
        return Chat(with_call_ids(messages[:stop]), trains[:stop], read_tools(tools), arguments)

    def as_text(self, prompt: str) -> str:
        """Returns the prompt in the recipe's template. If there is none, the row's system message comes first."""
        system = self._system_text() if self.template in (None, ALPACA) else ""
        return after(system, self.in_template(prompt))

    def as_turns(self, prompt: str) -> list[Message]:
        """Returns the prompt, in the recipe's template, as a list with one user message."""
        if self._image_column and self.template not in (None, CHAT):
            cause = (
                "a row with images is a chat, and the finished model could not record data.prompt_template inside it"
            )
            raise BadRow(
                f"{cause}. Set that key to `chat`, and write any other text into the prompt with data.transform."
            )
        return [{"role": "user", "content": self.in_template(prompt)}]

    def in_template(self, prompt: str) -> str:
        """Fills `data.prompt_template` with the prompt and the row's columns, if it is a text template."""
        if self.template is None or self.template == CHAT or isinstance(prompt, Framed):
            return prompt

        columns = {_plain_name(column): column for column in self.source}
        self._refuse_unfilled(columns)

        def value(name: str) -> str:
            try:
                is_respelled = name not in self.source and name in columns
                picked = prompt if name == "prompt" else pick(self.source, columns[name] if is_respelled else name)
            except BadRow:
                # The starting model's template may use its own data's column name for the prompt.
                is_alone = set(PLACEHOLDER.findall(str(self.template))) == {name}
                if prompt and is_alone and name in ("question", "instruction"):
                    return prompt
                raise self.lacks(
                    f"`{name}`, for data.prompt_template (the recipe's, or else the starting model's)", None
                ) from None
            return "" if picked is None else str(picked)

        return filled(self.template, value)

    def _refuse_unfilled(self, columns: Mapping[str, str]) -> None:
        """Braces around a name such as `Ticket #` are not a placeholder, so the model would train on the braces."""
        for braces in _BRACES.findall(str(self.template)):
            name = _plain_name(braces[1:-1])
            if name in columns and not PLACEHOLDER.fullmatch(braces):
                is_usable = PLACEHOLDER.fullmatch(f"{{{name}}}")
                fix = f"Write it as {{{name}}}." if is_usable else "Rename the column, as data.transform can."
                rule = "a name there must start with a letter from a to z, and have only letters, digits and _"
                raise BadRow(f"data.prompt_template has {braces}, but {rule}. {fix}")

    def _listed_images(self) -> list[Any]:
        given = self[self._image_column] if self._image_column else []
        if isinstance(given, str) and given.startswith(('["', "[{")):  # a table's cell
            given = decoded(given, f"`{self._image_column}`")
        return list(given) if isinstance(given, list | tuple) else [given]

    def _answer_turns(self, key: str) -> tuple[list[Message], list[bool]]:
        if is_messages(self[key]):
            return self.messages(key)
        return [{"role": "assistant", "content": self.text(key)}], [True]

    def _system_text(self) -> str:
        key = self.first_of("system", "system_prompt")
        return self.text(key) if key else ""


def is_messages(value: Any) -> bool:
    return isinstance(value, list | Mapping)


def _plain_name(name: object) -> str:
    """Normalises a column name, so that a spreadsheet's `P chosen` becomes `p_chosen`."""
    return re.sub(r"[ -]", "_", loosely(str(name)))


def _is_true(value: Any) -> bool:
    return value.strip().lower() in ("true", "1") if isinstance(value, str) else bool(value)


def _history_turns(turns: Any) -> list[Message]:
    if not isinstance(turns, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        raise BadRow("`history` is not a list of [question, answer]. Fix or remove the row.")
    roles = ("user", "assistant")
    return [{"role": role, "content": str(text)} for turn in turns for role, text in zip(roles, turn, strict=True)]


def _answered(chat: Chat, only_last: bool) -> Chat:
    trains = [False] * (len(chat.trains) - 1) + chat.trains[-1:] if only_last else chat.trains
    for message, trained in zip(chat.messages, trains, strict=True):
        if trained and not message["content"].strip() and "tool_calls" not in message:
            raise BadRow("an assistant message is empty. Write it, give it weight 0, or remove the row.")
    return replace(chat, trains=trains)
