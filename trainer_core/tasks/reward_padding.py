"""The pad token of a saved reward model.

transformers scores the last token that is not the config's `pad_token_id`, and its `pipeline` pads with the
tokenizer's. The two must be one token, which no scored text ends with.
"""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

_NAME = "<|padding|>"
# As byte-level vocabularies spell the bytes 0xFF, 0xFE and 0xC0, which UTF-8 never has.
_IMPOSSIBLE_BYTES = ("\xff", "\xfe", "\xc0")


def settle_padding(folder: Path, skipped: int | None, ends: Collection[int | None]) -> None:
    """Gives a saved model's config and tokenizer the same pad token.

    `skipped` is the token that training treated as padding, if any. `ends` are the tokens that scored rows end with.
    """
    config = _read(folder / "config.json")
    is_editable = (folder / "tokenizer.json").is_file()
    padding = _give_tokenizer_padding(folder, config, skipped, ends) if is_editable else skipped
    if "text_config" in config:
        config["text_config"]["pad_token_id"] = padding
    _write(folder / "config.json", config | {"pad_token_id": padding})


def _give_tokenizer_padding(folder: Path, config: Any, skipped: int | None, ends: Collection[int | None]) -> int | None:
    whole, settings = _read(folder / "tokenizer.json"), _read(folder / "tokenizer_config.json")
    size = int((config.get("text_config") or config)["vocab_size"])
    # An ordinary token will not do: naming it would make it special, and change how text is tokenised.
    special = {one["id"]: one["content"] for one in whole["added_tokens"] if one["special"] and one["id"] < size}
    if skipped in special:
        padding = skipped
    else:
        templates = "".join(file.read_text("utf-8") for file in folder.rglob("*.jinja"))
        templates += str(settings.get("chat_template"))
        own = settings.get("pad_token")
        spare = [number for number, text in special.items() if number not in ends and text not in templates]
        spare.sort(key=lambda number: (special[number] != own, "pad" not in special[number].lower(), number))
        padding = spare[0] if spare else _rename_impossible_byte(folder, whole)
    if padding is None:
        return skipped
    # On the right, where it moves no token's position.
    token = {"pad_token": special.get(padding, _NAME)}
    _write(folder / "tokenizer_config.json", settings | token | {"padding_side": "right"})
    if (older := folder / "special_tokens_map.json").is_file():
        _write(older, _read(older) | token)
    return padding


def _rename_impossible_byte(folder: Path, whole: dict[str, Any]) -> int | None:
    """Makes an unused byte token the pad token, for a tokenizer such as GPT-2's that has no spare special token."""
    model = whole["model"]
    if model.get("type", "BPE") != "BPE" or "ByteLevel" not in json.dumps(whole["pre_tokenizer"]):
        return None
    vocabulary = model["vocab"]
    for byte in _IMPOSSIBLE_BYTES:
        if [token for token in vocabulary if byte in token] == [byte]:  # no merge needs it
            number: int = vocabulary.pop(byte)
            vocabulary[_NAME] = number
            flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
            whole["added_tokens"].insert(0, {"id": number, "content": _NAME, "special": True, **flags})
            _write(folder / "tokenizer.json", whole)
            if (folder / "vocab.json").is_file():
                _write(folder / "vocab.json", vocabulary)
            return number
    return None


def _read(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes())) if file.is_file() else {}


def _write(file: Path, values: dict[str, Any]) -> None:
    file.write_text(json.dumps(values, indent=2, ensure_ascii=False) + "\n", "utf-8")
