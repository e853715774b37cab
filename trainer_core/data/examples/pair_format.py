"""Rows with a prompt, a chosen answer and a rejected one."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from indexed_data.readers.records import BadRow
from trainer_core.data.examples.fields import CHATS, PROMPTS, Fields, is_messages
from trainer_core.data.examples.fitting import Fitted, Fitter
from trainer_core.data.examples.messages import Chat
from trainer_core.data.examples.row_format import Example, Parsed, RowFormat
from trainer_core.data.examples.tokens import Tokens

_SIDES = ("chosen", "rejected")


@dataclass(frozen=True)
class PairFormat(RowFormat):
    """An example's target is `p_chosen`."""

    fields = ("prompt", "context", "chosen", "rejected", "p_chosen", "messages", "system", "tools")
    unit = "pairs"
    uses_workers = True

    is_encoder_decoder: bool = False
    scores_last_token: bool = False
    unscored_end: int | None = None
    """A token that the sides must not end with, since whoever loads the model takes it for padding."""

    @property
    def needs_chat_template(self) -> bool:  # type: ignore[override]
        return not self.is_encoder_decoder

    def read(self, row: Fields) -> Parsed:
        if "chosen" not in row or "rejected" not in row:
            raise row.lacks("`prompt`, `chosen` and `rejected`", "{chosen: COLUMN, rejected: COLUMN}")
        return Parsed(_whole_chats(row) or _answers(row), _chance_of(row.get("p_chosen", "")))

    def encode(self, parsed: Parsed, fitter: Fitter, notes: set[str]) -> list[Fitted]:
        if self.is_encoder_decoder:
            return [fitter.for_encoder_decoder(parsed.texts)]
        sides, is_cut = fitter.together(parsed.texts, notes)
        return [Fitted(tuple(map(self._scored, sides)), is_cut)]

    def show(self, examples: Sequence[Example]) -> dict[str, Any]:
        p_chosen = examples[0].target
        return {"p_chosen": p_chosen, "caption": f"chosen, then rejected, with p_chosen {p_chosen:g}"}

    def _scored(self, side: Tokens) -> Tokens:
        kept = np.flatnonzero(side.ids != self.unscored_end)
        return side.part(slice(kept[-1] + 1)) if len(kept) else side


def _answers(row: Fields) -> list[Any]:
    key = row.first_of(*CHATS) if "messages" in row.named or not row.first_of(*PROMPTS) else None
    if not key and row.lacks_prompt:
        _take_prompt_from_sides(row)
    prompt = row.messages(key)[0] if key else row.prompt()
    if isinstance(prompt, str) and any(is_messages(row[side]) for side in _SIDES):
        prompt = row.as_turns(prompt)
    return [row.answer(prompt, side, may_prefill=not key) for side in _SIDES]


def _whole_chats(row: Fields) -> list[Chat] | None:
    """Some sets repeat the prompt in both answers. It is then the turns that they share."""
    if not (is_messages(row["chosen"]) and is_messages(row["rejected"])):
        return None
    read = [row.messages(side) for side in _SIDES]
    if all(turns[0]["role"] == "assistant" for turns, _ in read):
        return None
    shared = 0
    while shared < min(len(turns) for turns, _ in read) - 1 and read[0][0][shared] == read[1][0][shared]:
        shared += 1
    if not shared or any(turns[shared]["role"] != "assistant" for turns, _ in read):
        raise BadRow("`chosen` and `rejected` do not answer the same turns. Fix or remove the row.")
    return [row.chat(turns, [False] * shared + trained[shared:]) for turns, trained in read]


def _take_prompt_from_sides(row: Fields) -> None:
    """Where two texts share their start, as HH-RLHF's do, that is the prompt, up to its last whole word."""
    if not all(isinstance(row[side], str) for side in _SIDES):
        return
    shared = os.path.commonprefix([row["chosen"][:-1], row["rejected"][:-1]])  # noqa: RUF071
    words = re.match(r".*\S(?=\s)", shared, re.S)
    if prompt := words[0] if words else shared:
        row.update(prompt=prompt, chosen=row["chosen"][len(prompt) :], rejected=row["rejected"][len(prompt) :])


def _chance_of(value: Any) -> float:
    try:
        if 0 <= (chance := float(1 if value == "" else value)) <= 1:
            return chance
    except (TypeError, ValueError):
        pass
    raise BadRow(f"`p_chosen` is {value!r}. Give a number from 0 to 1, as in 0.8.")
