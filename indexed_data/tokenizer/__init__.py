"""Tokenizers by folder, hub name or `bytes`, giving transformers' ids without importing torch."""

from indexed_data.tokenizer.base import Tokenizer
from indexed_data.tokenizer.byte_level import ByteTokenizer
from indexed_data.tokenizer.pretrained import PretrainedTokenizer

__all__ = ["Tokenizer", "load_tokenizer", "wants_bos"]


def load_tokenizer(name: str, revision: str | None = None) -> Tokenizer:
    return ByteTokenizer() if name == ByteTokenizer.name else PretrainedTokenizer(name, revision)


def wants_bos(tokenizer: Tokenizer, follows_eos: bool) -> bool:
    """Whether documents get a start token by default. They do not if the same token ends the previous document."""
    return tokenizer.adds_bos and not (follows_eos and tokenizer.bos_id == tokenizer.eos_id)
