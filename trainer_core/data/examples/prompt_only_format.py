"""Rows with a prompt that has no answer yet. The task is given all their columns."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pkgutil import resolve_name
from typing import Any

from indexed_data.readers.records import BadRow
from trainer_core.data.examples.columns import MEDIA, as_switch, is_empty
from trainer_core.data.examples.fields import CHATS, PROMPT_ORDER, Fields
from trainer_core.data.examples.fitting import Fitted, Fitter
from trainer_core.data.examples.framed import Framed
from trainer_core.data.examples.keys import as_json_value, turns_of
from trainer_core.data.examples.messages import Chat, Completion, Message, decoded
from trainer_core.data.examples.row_format import Example, Parsed, RowFormat
from trainer_core.data.examples.tokens import Tokens
from trainer_core.model.prompt_format import CHAT

_ENDS_BY_OPENING = re.compile(r"<(think|answer|reasoning)>\s*\Z")


@dataclass(frozen=True)
class PromptOnlyFormat(RowFormat):
    """An example's extra is JSON: the prompt as text or messages, and the row's columns; then, of text in a template,
    the text without that."""

    fields = ("prompt", "instruction", "input", "messages", "system", "tools")
    unit = "prompts"
    uses_workers = True
    keeps_columns = True

    row_check: str | None = None
    """`module:function`, which is given a row's columns and returns why the task cannot use it, or None."""
    row_check_version: str = ""
    """Changes whenever that function's verdicts may."""

    def read(self, row: Fields) -> Parsed:
        prompt = _prompt_of(row)
        if self.row_check and (fault := resolve_name(self.row_check)(row.source)):
            raise BadRow(fault)
        extra: list[Any] = [prompt, dict(row.source)]
        if isinstance(prompt, Chat):
            prefilled = [prompt.messages[-1] | {"content": prompt.prefill}] if prompt.prefill else []
            extra[0] = prompt.messages[:-1] + prefilled
        elif isinstance(prompt, Framed):
            extra.append("\n\n".join(filter(None, prompt.parts[1::2])))
        try:
            text = json.dumps(extra, default=as_json_value)
        except (TypeError, ValueError) as error:
            raise BadRow(f"the row cannot be kept as JSON ({error}). Change it, as data.transform can.") from None
        return Parsed([Completion(prompt, "") if isinstance(prompt, str) else prompt], extra=text)

    def identity(self, parsed: Parsed, row: Fields) -> tuple[Any, Any]:
        """Without an expected answer, any column may set the problem."""
        prompt = turns_of(parsed.texts[0])[:-1]
        expected = {name: row.source[name] for name in ("answer", "solution") if name in row.source}
        return [prompt, expected or dict(row.source)], prompt

    def encode(self, parsed: Parsed, fitter: Fitter, notes: set[str]) -> list[Fitted]:
        return [fitter.prompt(parsed.texts[0])]

    def why_dropped(self, sequences: Sequence[Tokens]) -> None:
        """A prompt has no labels, and needs none."""

    def show(self, examples: Sequence[Example]) -> dict[str, Any]:
        return {"columns": json.loads(examples[0].extra)[1]}


def _prompt_of(row: Fields) -> Chat | str:
    """A chat ends with a stand-in for the answer."""
    if media := [name for name in MEDIA if not is_empty(dict.get(row, name))]:
        raise BadRow(f"the row has `{media[0]}`, and only text can be trained on. Remove it, as data.transform can.")
    key = row.first_of(*CHATS) if "messages" in row.named or not row.first_of(*PROMPT_ORDER) else None
    if not key and row.lacks_prompt:
        raise row.lacks("`prompt` or `messages`", "{prompt: COLUMN}")
    prompt = row.messages(key)[0] if key else row.prompt()
    row.notes.clear()  # no key of a message goes unused, since the task is given them all
    if isinstance(prompt, str):
        if not row.in_template(prompt).strip():
            raise BadRow("the prompt is empty. Write it, or remove the row.")
        if row.template != CHAT:
            return row.as_text(prompt)
        prompt = row.as_turns(prompt)
    if len(prompt) > 1 and _is_prefill(row, key, prompt[-1]):
        row.notes.add("whose last turn the model continues")
        prefill = prompt[-1]["content"]
        turns = [*prompt[:-1], prompt[-1] | {"content": f"{prefill}?"}]
        return replace(row.chat(turns, [False] * (len(prompt) - 1) + [True]), prefill=prefill)
    while prompt and prompt[-1]["role"] == "assistant":
        prompt = prompt[:-1]
        row.notes.add("without the last answer, which the model writes anew")
    if not prompt:
        raise BadRow("the chat has nothing to answer. Put a user message first, or remove the row.")
    return row.chat([*prompt, {"role": "assistant", "content": "?"}], [False] * len(prompt) + [True])


def _is_prefill(row: Fields, chat_key: str | None, last: Message) -> bool:
    """Or else it is a finished answer, which would give the solution away. `chat_key` names a whole chat."""
    if last["role"] != "assistant" or "tool_calls" in last or not last["content"].strip():
        return False
    given = decoded(row[chat_key or next(key for key in PROMPT_ORDER if isinstance(row.get(key), list))], "it")
    if (stated := given[-1].get("prefix")) is not None:
        return bool(as_switch(stated))
    if _ENDS_BY_OPENING.search(last["content"]):
        return True
    solutions = (str(row[name]).strip() for name in ("solution", "answer") if name in row)
    return row.takes_prefill and not chat_key and last["content"].strip() not in solutions
