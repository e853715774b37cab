"""Stores a tokenizer, which is byte-level BPE or SentencePiece BPE, in a GGUF file's metadata."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import transformers

from trainer_core.export.gguf.mistral import as_transformers
from trainer_core.export.gguf.pieces import BYTES, Pieces, is_sentencepiece
from trainer_core.export.gguf.weights import unsupported
from trainer_core.model.mistral_tokenizer import native_file
from trainer_core.model.prompt_format import PromptFormat

_BOS = "{{ bos_token }}"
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


def _splitter_of(whole: dict[str, Any]) -> str:
    """Returns llama.cpp's name for the pre-tokenizer in a `tokenizer.json`."""
    model, normalizer = whole["model"], whole["normalizer"]
    splitter = _SPLITTERS.get((_steps(whole["pre_tokenizer"]), bool(model.get("ignore_merges"))))
    if model["type"] != "BPE" or splitter is None or not model["merges"] or normalizer not in (None, {"type": "NFC"}):
        raise unsupported(
            "this tokenizer, only the byte-level BPE of GPT-2, SmolLM, Llama 3 and Qwen, and SentencePiece BPE with "
            "byte fallback"
        )
    return splitter


def _open_tokenizer(folder: Path) -> Any:
    if (file := native_file(folder)) is not None:
        return as_transformers(file)
    if not (folder / "tokenizer_config.json").is_file():
        raise unsupported("a model without a tokenizer")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise unsupported("a tokenizer without tokenizer.json")
    return tokenizer


class Vocabulary:
    """The tokenizer in a folder, and the chat template to serve it with. One that GGUF cannot hold is refused."""

    def __init__(self, folder: Path, trained: PromptFormat) -> None:
        self.tokenizer = _open_tokenizer(folder)
        self._whole = whole = json.loads(self.tokenizer.backend_tokenizer.to_str())
        self._pieces = Pieces(self.tokenizer, whole, trained) if is_sentencepiece(whole["model"]) else None
        self._splitter = "default" if self._pieces else _splitter_of(whole)
        self._added = self._pieces.added if self._pieces else whole["added_tokens"]
        for token in self._added:
            if token["lstrip"] or token["rstrip"] or token["single_word"]:
                raise unsupported(f"the token {token['content']!r}, which depends on the text beside it")
        self.opening = self._pieces.opening if self._pieces else ""
        """Text before a prompt, which this tokenizer adds by itself and llama.cpp does not."""
        self.template = template = trained.as_jinja(self.tokenizer)
        if template and self.opening:
            start = _BOS if template.startswith(_BOS) else ""
            self.template = start + "{{ " + json.dumps(self.opening) + " }}" + template.removeprefix(start)

    def write(self, writer: gguf.GGUFWriter, rows: int, stops: list[int], notice: Callable[[str], None]) -> None:
        """`rows` is the size of the model's embedding table."""
        texts, kinds = zip(*self._tokens(rows, stops), strict=True)
        writer.add_tokenizer_model("llama" if self._pieces else "gpt2")
        writer.add_tokenizer_pre(self._splitter)
        writer.add_token_list(texts)
        writer.add_token_types(kinds)
        if self._pieces:
            last = -float(len(self._whole["model"]["merges"]))
            writer.add_token_scores([self._pieces.scores.get(text, last) for text in texts])
            writer.add_add_space_prefix(self._pieces.adds_space)
            if self.tokenizer.unk_token_id is not None:
                writer.add_unk_token_id(self.tokenizer.unk_token_id)
            for text in self._pieces.notices():
                notice(text)
        else:
            writer.add_token_merges([" ".join(pair) for pair in self._whole["model"]["merges"]])
            if self._whole["normalizer"]:
                notice("llama.cpp does not normalise text to NFC as this tokenizer does, so give it text in that form")
        if self.tokenizer.bos_token_id is not None:
            writer.add_bos_token_id(self.tokenizer.bos_token_id)
        _add_stops(writer, stops)
        writer.add_add_bos_token(starts_with_bos(self.tokenizer, self.template))
        writer.add_add_eos_token(False)
        if self.template:
            writer.add_chat_template(self.template)

    def _tokens(self, rows: int, stops: list[int]) -> list[tuple[str, gguf.TokenType]]:
        tokenizer, kinds = self.tokenizer, gguf.TokenType
        single_bytes = set(BYTES if self._pieces else ())
        tokens = {
            number: (text, kinds.BYTE if text in single_bytes else kinds.NORMAL)
            for text, number in self._whole["model"]["vocab"].items()
        }
        for token in self._added:
            # llama.cpp leaves control tokens out of an answer, and a token that the user added is there to be read.
            frames = token["id"] in (*stops, tokenizer.bos_token_id) or token["content"] in str(tokenizer.chat_template)
            tokens[token["id"]] = token["content"], kinds.CONTROL if token["special"] and frames else kinds.USER_DEFINED
        # A tokenizer may have more tokens than the model, as a text-only Gemma 3's has its image token.
        return [tokens.get(number, (f"[PAD{number}]", kinds.UNUSED)) for number in range(rows)]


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
