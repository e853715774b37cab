"""SentencePiece BPE, as llama.cpp runs it: with a score for each piece, and one switch for the leading space."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import Any

from jinja2 import TemplateError

from indexed_data.tokenizer.base import PROBE
from trainer_core.export.gguf.weights import unsupported
from trainer_core.model.prompt_format import PromptFormat

SPACE = "▁"
BYTES = [f"<0x{number:02X}>" for number in range(256)]


def is_sentencepiece(model: dict[str, Any]) -> bool:
    """`model` is that section of a `tokenizer.json`."""
    if model["type"] != "BPE" or not model["byte_fallback"] or not model["merges"] or SPACE not in model["vocab"]:
        return False
    return all(name in model["vocab"] or chr(number) in model["vocab"] for number, name in enumerate(BYTES))


class Pieces:
    """llama.cpp puts a space either before every stretch of text between special tokens, or before none. Most
    tokenizers do something in between, so this finds the setting under which the trained prompts keep their ids."""

    def __init__(self, tokenizer: Any, whole: dict[str, Any], trained: PromptFormat) -> None:
        self._tokenizer, self._model = tokenizer, whole["model"]
        # From the merges, since transformers' order of them is not always that of tokenizer.model's scores.
        ranked = reversed(list(enumerate(self._model["merges"])))
        self.scores = {left + right: -float(rank) for rank, (left, right) in ranked}
        # llama.cpp would print Gemma's added runs of spaces as they are spelt. Merges give them too.
        self.added = [
            token
            for token in whole["added_tokens"]
            if SPACE not in token["content"] or token["content"] not in self.scores
        ]
        self._ids = {token["content"]: token["id"] for token in self.added}
        self._between = re.compile(f"({'|'.join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or '(?!)'})")
        if not any(self._keeps_ids(PROBE, adds_space) for adds_space in (True, False)):
            raise unsupported("a SentencePiece tokenizer that normalises or splits text")
        prompt = self._prompt(trained)
        settings = [(True, ""), (False, ""), (False, " ")]
        self.adds_space, self.opening = max(settings, key=lambda one: list(self._agreement(prompt, *one).values()))
        """`opening` is text that the chat template must put before the prompt."""
        self._agrees = self._agreement(prompt, self.adds_space, self.opening)

    def notices(self) -> Iterator[str]:
        if differing := [kind for kind, agrees in self._agrees.items() if not agrees]:
            only_raw = differing == ["a raw prompt"] and not self.adds_space
            fix = ". Chats are not affected; begin a raw prompt with a space" if only_raw else ""
            yield f"llama.cpp places a space differently from this tokenizer in {', and in '.join(differing)}{fix}"
        if (piece := self._joined_only_there()) is not None:
            yield f"llama.cpp joins any two pieces that spell a token, such as {piece!r}, so some text gets other ids"

    def _prompt(self, trained: PromptFormat) -> str:
        """Returns a sample of the trained format, with the tokens that were added to the vocabulary."""
        said = "Hello" + "".join(f" {text}so" for text in self._ids if text not in self._model["vocab"])
        if trained.fault_with(self._tokenizer):
            return said
        for roles in (["user", "assistant", "user"], ["user"]) if trained.is_chat else (["user"],):
            with suppress(TemplateError):
                return trained.render(self._tokenizer, [{"role": role, "content": said} for role in roles])
        return said

    def _agreement(self, prompt: str, adds_space: bool, opening: str) -> dict[str, bool]:
        """Says which kinds of text keep their ids, the most important first."""
        beside = "".join(map("".join, product(list(self._ids)[-1:], ("so", " so"))))
        return {
            "the trained prompt format": self._keeps_ids(prompt, adds_space, opening),
            "a raw prompt": self._keeps_ids(PROBE, adds_space),
            "a raw prompt that begins with a space": self._keeps_ids(" " + PROBE, adds_space),
            "text after a special token": self._keeps_ids(beside, adds_space),
        }

    def _keeps_ids(self, text: str, adds_space: bool, opening: str = "") -> bool:
        ids = []
        for part in filter(None, self._between.split(opening + text)):
            if part in self._ids:
                ids.append(self._ids[part])
            else:
                spelt = (" " * adds_space + part).replace(" ", SPACE)
                ids += [piece.id for piece in self._tokenizer.backend_tokenizer.model.tokenize(spelt)]
        return bool(ids == self._tokenizer.encode(text, add_special_tokens=False))

    def _joined_only_there(self) -> str | None:
        """SentencePiece has a merge for every way to split a piece, and BPE from the tokenizers library has one."""
        merges, known = set(map(tuple, self._model["merges"])), self._model["vocab"].keys() - self._ids.keys()
        splits = ((piece[:at], piece[at:]) for piece in self.scores for at in range(1, len(piece)))
        return next((a + b for a, b in splits if a in known and b in known and (a, b) not in merges), None)
