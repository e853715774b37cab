"""What becomes of the columns that a row's layout has no place for."""

from collections.abc import Iterable, Mapping
from typing import Any

from indexed_data.readers.records import BadRow

UNUSED = "unused "
"""Starts the note on a column or key that nothing reads."""
MEDIA = ("image", "images", "image_url", "video", "videos", "audio", "audios")

# What other trainers act on, and why we cannot.
_REFUSED = {
    **dict.fromkeys(MEDIA, "only text can be trained on"),
    "input_ids": "only `sft` reads ids, and only where data.fields names no text",
    **dict.fromkeys(("completion_mask", "assistant_masks"), "that goes with `input_ids`, in `sft`"),
    "loss_mask": "the loss is placed by the text, or by `labels` beside `input_ids`",
    **dict.fromkeys(("weight", "sample_weight", "loss_weight", "loss_scale"), "every row weighs the same"),
    **dict.fromkeys(("ref_chosen_logps", "ref_rejected_logps"), "the reference model is run here"),
    "margin": "the loss has no margin; `p_chosen` says how sure a preference is",
    "documents": "they are not given to the chat template",
    "enable_thinking": "a template's arguments go in `chat_template_kwargs`",
}
_ONLY_FOR_CHATS = ("tools", "available_tools", "functions", "chat_template_kwargs")
_PART_OF_A_PROMPT = ("input", "history")
SWITCHES = ("label", "kto_tag", "train", "weight")


class OnlyForChats(BadRow):
    """The row would be a good one, if its prompt were made a chat."""


class Watched(dict[str, Any]):
    """A row that knows which of its columns have been read."""

    def __init__(self, columns: Mapping[str, Any], read: Iterable[str] = ()) -> None:
        super().__init__(columns)
        self.read = set(read)

    def __reduce__(self) -> tuple[Any, ...]:
        return Watched, (dict(self), self.read)

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return super().get(name, default)


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and value in ("", "[]", "{}", [], {}))


def as_switch(value: Any) -> bool | None:
    """True or false, as JSON or a table writes it."""
    if isinstance(value, str):
        return {"true": True, "false": False}.get(value.strip().lower())
    return value if isinstance(value, bool) else None


def _as_weight(value: Any) -> bool | None:
    try:
        return {0.0: False, 1.0: True}.get(float(value))
    except (TypeError, ValueError):
        return None


def is_switched_on(row: Watched) -> bool:
    """False if a column that is not the user's own turns the row's loss off."""
    result = True
    for name in (row.keys() - row.read) & set(SWITCHES):
        value = dict.get(row, name)
        switch = _as_weight(value) if name == "weight" else as_switch(value)
        if switch is not None:
            row.read.add(name)
            result &= switch
    return result


def unread(row: Watched, is_ids: bool, is_chat: bool, prompt_is_chosen: bool) -> set[str]:
    """Notes on the columns that nothing has read. Those that would have changed what is learned are refused."""
    reasons = dict(_REFUSED)
    if is_ids:  # what a chat template would have been given is in them already
        del reasons["documents"], reasons["enable_thinking"]
    elif not is_chat:
        reasons |= dict.fromkeys(_ONLY_FOR_CHATS, "only chats have those; data.prompt_template=chat makes it one")
        if not prompt_is_chosen:
            reasons |= dict.fromkeys(_PART_OF_A_PROMPT, "only rows with an `instruction` take it into their prompt")
    names = [name for name, value in row.items() if name not in row.read and not is_empty(value)]
    if refused := [name for name in names if name in reasons]:
        fix = "Use the column in data.prompt_template, or remove it, as data.transform can."
        fault = OnlyForChats if refused[0] in _ONLY_FOR_CHATS else BadRow
        raise fault(f"the row has `{refused[0]}`, and {reasons[refused[0]]}. {fix}")
    return {UNUSED + name[:40] for name in names}
