"""Reads a row as a prompt that has no answer yet, and keeps all its columns."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from indexed_data.readers.records import BadRow
from trainer_core.rows.examples.columns import MEDIA, UNUSED, is_empty
from trainer_core.rows.examples.layouts import _CHATS, _PROMPT_ORDER, Layouts, _chat, _first, _system, _unknown
from trainer_core.rows.examples.messages import Chat

PROMPT_FIELDS = ("prompt", "instruction", "input", "messages", "system", "tools")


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
        key = _first(row, _CHATS) if "messages" in named or not _first(row, _PROMPT_ORDER) else None
        if not key and self._lacks_prompt(row):
            raise _unknown(source, "`prompt` or `messages`", "{prompt: COLUMN}")
        prompt = row.messages(key)[0] if key else self._prompt(source, row, named)
        if isinstance(prompt, str):
            if not (filled := self._filled(source, prompt)).strip():
                raise BadRow("the prompt is empty. Write it, or remove the row.")
            if self.prompt_template != "chat":
                system = "" if self.prompt_template else _system(row)
                return f"{system}\n\n" * bool(system) + filled
            prompt = self._as_turns(source, prompt)
        while prompt and prompt[-1]["role"] == "assistant":
            prompt = prompt[:-1]
            notes.add("without the last answer, which the model writes anew")
        if not prompt:
            raise BadRow("the chat has nothing to answer. Put a user message first, or remove the row.")
        return _chat(row, [*prompt, {"role": "assistant", "content": "?"}], [False] * len(prompt) + [True])


def as_json(prompt: Chat | str, source: Mapping[str, Any]) -> str:
    """The prompt as text or messages, and the row's columns."""

    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    try:
        return json.dumps([prompt if isinstance(prompt, str) else prompt.messages[:-1], dict(source)], default=plain)
    except (TypeError, ValueError) as error:
        raise BadRow(f"the row cannot be kept as JSON ({error}). Change it, as data.transform can.") from None
