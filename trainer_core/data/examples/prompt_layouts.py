"""Reads a row as a prompt that has no answer yet, and keeps all its columns."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from indexed_data.readers.records import BadRow
from trainer_core.data.examples.columns import MEDIA, UNUSED, as_switch, is_empty
from trainer_core.data.examples.fields import chat_of, first_of, unknown_layout
from trainer_core.data.examples.framed import Framed
from trainer_core.data.examples.layouts import _CHATS, _PROMPT_ORDER, Layouts
from trainer_core.data.examples.messages import Chat, Message, decoded

PROMPT_FIELDS = ("prompt", "instruction", "input", "messages", "system", "tools")
_ENDS_BY_OPENING = re.compile(r"<(think|answer|reasoning)>\s*\Z")


@dataclass(frozen=True)
class PromptLayouts(Layouts):
    def prompt(self, source: Mapping[str, Any], notes: set[str]) -> Chat | str:
        """A chat ends with a stand-in for the answer."""
        row, named = self._named(source, set())  # no column or key goes unused, since the task is given them all
        if media := [name for name in MEDIA if not is_empty(dict.get(row, name))]:
            raise BadRow(
                f"the row has `{media[0]}`, and only text can be trained on. Remove it, as data.transform can."
            )
        notes.update(UNUSED + str(name) for name in source)
        key = first_of(row, _CHATS) if "messages" in named or not first_of(row, _PROMPT_ORDER) else None
        if not key and self._lacks_prompt(row):
            raise unknown_layout(source, "`prompt` or `messages`", "{prompt: COLUMN}")
        prompt = row.messages(key)[0] if key else self._prompt(source, row, named)
        if isinstance(prompt, str):
            if not self._filled(source, prompt).strip():
                raise BadRow("the prompt is empty. Write it, or remove the row.")
            if self.prompt_template != "chat":
                return self._as_text(source, row, prompt)
            prompt = self._as_turns(source, prompt)
        if len(prompt) > 1 and self._is_prefill(row, key, prompt[-1]):
            notes.add("whose last turn the model continues")
            prefill = prompt[-1]["content"]
            turns = [*prompt[:-1], prompt[-1] | {"content": f"{prefill}?"}]
            return replace(chat_of(row, turns, [False] * (len(prompt) - 1) + [True]), prefill=prefill)
        while prompt and prompt[-1]["role"] == "assistant":
            prompt = prompt[:-1]
            notes.add("without the last answer, which the model writes anew")
        if not prompt:
            raise BadRow("the chat has nothing to answer. Put a user message first, or remove the row.")
        return chat_of(row, [*prompt, {"role": "assistant", "content": "?"}], [False] * len(prompt) + [True])

    def _is_prefill(self, row: Mapping[str, Any], chat_key: str | None, last: Message) -> bool:
        """Or else it is a finished answer, which would give the solution away. `chat_key` names a whole chat."""
        if last["role"] != "assistant" or "tool_calls" in last or not last["content"].strip():
            return False
        given = decoded(row[chat_key or next(key for key in _PROMPT_ORDER if isinstance(row.get(key), list))], "it")
        if (stated := given[-1].get("prefix")) is not None:
            return bool(as_switch(stated))
        if _ENDS_BY_OPENING.search(last["content"]):
            return True
        solutions = (str(row[name]).strip() for name in ("solution", "answer") if name in row)
        return self._takes_prefill and not chat_key and last["content"].strip() not in solutions


def as_json(prompt: Chat | str, source: Mapping[str, Any]) -> str:
    """The prompt as text or messages, and the row's columns; then, of text in a template, the text without that."""
    record: list[Any] = [prompt, dict(source)]
    if isinstance(prompt, Chat):
        prefilled = [prompt.messages[-1] | {"content": prompt.prefill}] if prompt.prefill else []
        record[0] = prompt.messages[:-1] + prefilled
    elif isinstance(prompt, Framed):
        record.append("\n\n".join(filter(None, prompt.parts[1::2])))

    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    try:
        return json.dumps(record, default=plain)
    except (TypeError, ValueError) as error:
        raise BadRow(f"the row cannot be kept as JSON ({error}). Change it, as data.transform can.") from None
