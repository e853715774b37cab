"""Reports or refuses the columns of a row that its format does not read."""

from collections.abc import Iterable, Mapping
from typing import Any

from indexed_data.readers.records import BadRow

UNUSED = "unused "
"""The prefix of a note about a column or key that nothing reads."""
MEDIA = ("image", "images", "image_url", "video", "videos", "audio", "audios")
ONLY_IMAGES = "only text, and the images of one column called `images` or `image`, can be trained on"

# Columns that other trainers act on, each with the reason why we refuse it.
_REFUSED = {
    **dict.fromkeys(MEDIA, ONLY_IMAGES),
    "input_ids": "only `sft` reads token ids, and only if data.fields names no text column",
    **dict.fromkeys(
        ("completion_mask", "assistant_masks"), "that mask is read only together with `input_ids`, in `sft`"
    ),
    "loss_mask": "the row's text, or `labels` with `input_ids`, decides which tokens carry loss",
    **dict.fromkeys(("weight", "sample_weight", "loss_weight", "loss_scale"), "row weights are not supported"),
    **dict.fromkeys(("ref_chosen_logps", "ref_rejected_logps"), "the run computes those values itself"),
    "margin": "the loss has no margin; `p_chosen` says how sure a preference is",
    "documents": "they are not given to the chat template",
    "enable_thinking": "a template's arguments go in `chat_template_kwargs`",
}
_ONLY_FOR_CHATS = ("tools", "available_tools", "functions", "chat_template_kwargs")
_PART_OF_A_PROMPT = ("input", "history")
SWITCHES = ("label", "kto_tag", "train", "weight")


class OnlyForChats(BadRow):
    """A bad row that would be valid if its prompt were converted to a chat."""


class Watched(dict[str, Any]):
    """A row that records which of its columns have been read."""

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
    """Parses true or false from JSON or a table cell, and returns None for any other value."""
    if isinstance(value, str):
        return {"true": True, "false": False}.get(value.strip().lower())
    return value if isinstance(value, bool) else None


def _as_weight(value: Any) -> bool | None:
    try:
        return {0.0: False, 1.0: True}.get(float(value))
    except (TypeError, ValueError):
        return None


def is_switched_on(row: Watched) -> bool:
    """Returns False if a column such as `train` or `weight`, which nothing else has read, turns the row's loss off."""
    result = True
    for name in (row.keys() - row.read) & set(SWITCHES):
        value = dict.get(row, name)
        switch = _as_weight(value) if name == "weight" else as_switch(value)
        if switch is not None:
            row.read.add(name)
            result &= switch
    return result


def unread(row: Watched, is_ids: bool, is_chat: bool, prompt_is_chosen: bool, no_images: str | None) -> set[str]:
    """Returns a note for each unread column, and raises `BadRow` for one that should have affected training."""
    reasons = _REFUSED | dict.fromkeys(MEDIA[:2], no_images or "images need a chat, or a prompt with its answer")
    if is_ids:  # the token ids already include whatever the chat template was given
        del reasons["documents"], reasons["enable_thinking"]
    elif not is_chat:
        reasons |= dict.fromkeys(_ONLY_FOR_CHATS, "only chats use that; data.prompt_template=chat makes the row a chat")
        if not prompt_is_chosen:
            reasons |= dict.fromkeys(_PART_OF_A_PROMPT, "only rows with an `instruction` include it in their prompt")
    names = [name for name, value in row.items() if name not in row.read and not is_empty(value)]
    if refused := [name for name in names if name in reasons]:
        fix = "Use the column in data.prompt_template, or remove it, as data.transform can."
        fault = OnlyForChats if refused[0] in _ONLY_FOR_CHATS else BadRow
        raise fault(f"the row has `{refused[0]}`, and {reasons[refused[0]]}. {fix}")
    return {UNUSED + (name[:40] or "(one with no name)") for name in names}
