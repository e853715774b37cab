"""Stores a byte-level BPE tokenizer in a GGUF file's metadata."""

import json
from collections.abc import Callable
from typing import Any

import gguf

from trainer_core.export.gguf.weights import unsupported

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# GGUF stores only a pre-tokenizer's name. The keys here are its steps and the BPE model's `ignore_merges`.
_SPLITTERS = {
    (("words and bytes",), False): "gpt-2",
    (("digits", "words and bytes"), False): "smollm",
    ((_WORDS % r"\p{N}{1,3}", "bytes"), True): "llama-bpe",
    ((_WORDS % r"\p{N}", "bytes"), False): "qwen2",
}


def _steps(step: dict[str, Any] | None) -> tuple[str, ...]:
    match step:
        case {"type": "Sequence", "pretokenizers": steps}:
            return tuple(name for one in steps for name in _steps(one))
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": splits}:
            return ("words and bytes" if splits else "bytes",)
        case {"type": "Digits", "individual_digits": True}:
            return ("digits",)
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return (pattern,)
    return ("unknown",)


def read_tokenizer(tokenizer: Any) -> tuple[dict[str, Any], str]:
    """Returns its `tokenizer.json` and llama.cpp's name for its pre-tokenizer, or refuses one that GGUF cannot hold."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise unsupported("a tokenizer without tokenizer.json")
    whole = json.loads(tokenizer.backend_tokenizer.to_str())
    model, normalizer = whole["model"], whole["normalizer"]
    splitter = _SPLITTERS.get((_steps(whole["pre_tokenizer"]), bool(model.get("ignore_merges"))))
    if model["type"] != "BPE" or splitter is None or not model["merges"] or normalizer not in (None, {"type": "NFC"}):
        raise unsupported("this tokenizer, only the byte-level BPE of GPT-2, SmolLM, Llama 3 and Qwen")
    return whole, splitter


def add_vocabulary(
    writer: gguf.GGUFWriter,
    tokenizer: Any,
    template: str | None,
    rows: int,
    stops: list[int],
    notice: Callable[[str], None],
) -> None:
    """`template` is the chat template to serve with."""
    whole, splitter = read_tokenizer(tokenizer)
    model = whole["model"]
    if whole["normalizer"]:
        notice("llama.cpp does not normalise text to NFC as this tokenizer does, so give it text in that form")
    tokens = [(f"[PAD{number}]", gguf.TokenType.UNUSED) for number in range(rows)]
    for text, number in model["vocab"].items():
        tokens[number] = text, gguf.TokenType.NORMAL
    for token in whole["added_tokens"]:
        if token["lstrip"] or token["rstrip"] or token["single_word"]:
            raise unsupported(f"the token {token['content']!r}, which depends on the text beside it")
        # llama.cpp leaves control tokens out of an answer, and a token that the user added is there to be read.
        frames = token["id"] in (*stops, tokenizer.bos_token_id) or token["content"] in str(tokenizer.chat_template)
        kind = gguf.TokenType.CONTROL if token["special"] and frames else gguf.TokenType.USER_DEFINED
        tokens[token["id"]] = token["content"], kind
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter)
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    if tokenizer.bos_token_id is not None:
        writer.add_bos_token_id(tokenizer.bos_token_id)
    _add_stops(writer, stops)
    writer.add_add_bos_token(starts_with_bos(tokenizer, template))
    writer.add_add_eos_token(False)
    if template:
        writer.add_chat_template(template)


def starts_with_bos(tokenizer: Any, template: str | None) -> bool:
    """Whether llama.cpp should add BOS. It adds it to chats too, where transformers leaves that to the template."""
    if template:
        ids = tokenizer.apply_chat_template(
            [{"role": "user", "content": "a"}], chat_template=template, return_dict=False
        )
    else:
        ids = tokenizer.encode("a")
    return bool(ids[0] == tokenizer.bos_token_id and tokenizer.encode("a")[0] == tokenizer.bos_token_id)


def _add_stops(writer: gguf.GGUFWriter, stops: list[int]) -> None:
    places = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    if len(stops) > len(places):
        raise unsupported(f"{len(stops)} stop tokens, only {len(places)}")
    for add, token in zip(places, stops, strict=False):
        add(token)
    writer.add_array("tokenizer.ggml.eos_token_ids", stops)  # Ollama's own engine reads these
