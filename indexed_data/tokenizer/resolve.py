"""A child process that loads a tokenizer with transformers, and saves the result to a folder."""

import json
import sys
from pathlib import Path
from typing import Any

from indexed_data.digests import digest_of
from indexed_data.tokenizer.base import PROBE, fingerprint_of

FACTS = "facts.json"
PIPELINE = "pipeline.json"
SAVED = "saved"
FAILURE = "failure.txt"


def write_resolved(source: str, revision: str | None, folder: Path) -> None:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=False)
    vocabulary = tokenizer.get_vocab()
    # Given only a model's config.json, transformers makes up a tokenizer with next to nothing but special tokens.
    if len(vocabulary.keys() - set(tokenizer.all_special_tokens)) < 2:
        raise ValueError("its vocabulary is missing (there is no tokenizer.json or the like)")
    tokenizer.save_pretrained(folder / SAVED)

    probe_ids = tokenizer(PROBE, add_special_tokens=False)["input_ids"]
    split_special_tokens = bool(tokenizer.split_special_tokens)
    pipeline = _pipeline_of(tokenizer)
    if pipeline:
        (folder / PIPELINE).write_text(pipeline, encoding="utf-8")
    facts = {
        "vocab_size": max(len(tokenizer), max(vocabulary.values()) + 1),
        "bos_id": tokenizer.bos_token_id,
        "eos_id": tokenizer.eos_token_id,
        "adds_bos": _adds_bos(tokenizer),
        "fingerprint": fingerprint_of(vocabulary, probe_ids),
        "split_special_tokens": split_special_tokens,
        "pipeline_digest": digest_of(json.loads(pipeline), split_special_tokens) if pipeline else None,
    }
    (folder / FACTS).write_text(json.dumps(facts))


def _adds_bos(tokenizer: Any) -> bool:
    # An unknown word may have the start token's id by itself.
    bare, marked = (tokenizer("a", add_special_tokens=adds)["input_ids"] for adds in (False, True))
    return bool(marked[: len(bare) + 1] == [tokenizer.bos_token_id, *bare])


def _pipeline_of(tokenizer: Any) -> str | None:
    """The `tokenizers` pipeline that alone gives this tokenizer's ids, or None if Python code has a part in them."""
    from transformers import TokenizersBackend

    if not isinstance(tokenizer, TokenizersBackend) or any(
        getattr(type(tokenizer), method) is not getattr(TokenizersBackend, method)
        for method in ("__call__", "_encode_plus")
    ):
        return None
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    try:
        return backend.to_str()
    except Exception:  # `tokenizers` raises nothing narrower for a step that is written in Python
        return None


def main() -> None:
    source, revision, folder = sys.argv[1:]
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers then starts seconds sooner, without it
    try:
        write_resolved(source, revision or None, Path(folder))
    except Exception as error:  # damaged files fail in too many ways to list
        Path(folder, FAILURE).write_text(f"{type(error).__name__}: {error}"[:500], encoding="utf-8")
        raise
