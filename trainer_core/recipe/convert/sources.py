"""Another trainer's datasets and chat template as a recipe's `data` keys."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from trainer_core.recipe.convert.keys import Keys

PROMPTS = "${SHIPPED_RECIPES}/prompts.py"
_UNDERSTOOD = {
    "role": ("role", "from"),
    "content": ("content", "value", "text"),
    "reasoning": ("reasoning_content", "thinking", "reasoning", "thought"),
    "switch": ("train", "training", "loss", "loss_mask"),
    "system": ("system",),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "bot"),
    "tool": ("tool", "observation", "function", "function_response", "ipython"),
    "call": ("function_call",),
}


@dataclass
class DatasetEntry:
    path: str | list[str] | None = None
    wanted: str = ""
    """What the user must give, where there is no path."""
    fields: dict[str, str] = field(default_factory=dict)
    prompt_template: str | None = None
    is_chat: bool = False
    weight: float | None = None


def hub_path(name: str, subset: str | None, split: str) -> str:
    return ":".join(filter(None, ("hf", name, subset, split)))


def check_name(keys: Keys, key: str, meaning: str, name: str | None) -> None:
    """The keys and roles inside messages are recognised, and cannot be mapped."""
    if name is not None and name not in (known := _UNDERSTOOD.get(meaning, ())):
        fix = f"rename it to {' or '.join(known)} in the data" if known else "remove it"
        keys.lacks(key, f"way to read `{name}` as a message's {meaning}", fix)


def write_sources(keys: Keys, splits: Mapping[str, tuple[str, Sequence[DatasetEntry]]]) -> None:
    """Set `data.train` and `data.valid`. `splits` gives for each the other trainer's key and its sources."""
    draft, every = keys.draft, [source for _, sources in splits.values() for source in sources]
    own = [name for name in ("fields", "prompt_template") if len({str(getattr(one, name)) for one in every}) > 1]
    for key, (origin, sources) in splits.items():
        if len(sources) > 1 or (sources and own):
            draft.set(key, with_unique_names([_entry(source, own) for source in sources]), origin)
        elif sources:
            draft.set(key, sources[0].path, origin)
        if wanted := [source.wanted for source in sources if source.path is None]:
            # Null would be accepted, and would mean no validation data.
            draft.ask(key, "; ".join(wanted), draft.get(key) or ("" if key == "data.valid" else None))
        elif key == "data.train" and not sources:
            draft.ask(key, f"the config has no {origin}")
    for name in ("fields", "prompt_template"):
        if every and name not in own and (value := getattr(every[0], name)):
            draft.set(f"data.{name}", value, "from the dataset's type or columns")


def with_unique_names(blend: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Numbers the sources whose paths end in the same name, since a recipe tells them apart by it."""
    names = [PurePath(str(entry["path"])).name for entry in blend]
    for number, (entry, name) in enumerate(zip(blend, names, strict=True), 1):
        if names.count(name) > 1 and entry["path"]:
            entry["name"] = f"{name}-{number}"
    return blend


def _entry(source: DatasetEntry, own: Sequence[str]) -> dict[str, Any]:
    entry = {"path": source.path} | {name: value for name in own if (value := getattr(source, name))}
    return entry | ({} if source.weight is None else {"weight": source.weight})


def named_template(keys: Keys, key: str, name: str, model: str, to_match: str) -> None:
    """Convert a template's name. The model's own template replaces it only if both are of the same family."""
    family, version = re.findall(r"^([a-z]*)_?(\d?)", name.lower())[0]
    found = re.search(rf"{family}[-_]?(\d(?!\d*b))?", model.lower()) if family else None
    if found and (not version or found[1] in (None, version)):
        differences = "which may differ in its default system message, tools and reasoning"
        comment = f"check: the tokenizer's own, in place of {key} {name}, {differences}; {to_match}"
        keys.draft.set("model.chat_template", None, comment)
    else:
        keys.draft.ask("model.chat_template", f"for {key} {name}, {to_match}; or null for the tokenizer's own", "")
