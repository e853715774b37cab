"""The built-in `bytes` tokenizer, which needs no download."""

import json
from collections.abc import Iterable, Sequence
from itertools import count, groupby
from pathlib import Path

import numpy as np
import tokenizers

from indexed_data.tokenizer.base import PROBE, fingerprint_of

_END_ID = 256
_END_TOKEN = "<|endoftext|>"


class ByteTokenizer:
    """Ids 0 to 255 are the bytes of UTF-8. Id 256 starts and ends documents, and no text encodes to it."""

    name = "bytes"
    vocab_size = _END_ID + 1
    bos_id: int | None = _END_ID
    eos_id: int | None = _END_ID
    adds_bos = False

    def __init__(self) -> None:
        self.fingerprint = self.cache_key = fingerprint_of(_vocabulary(), PROBE.encode())

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        # A model's vocabulary may be padded beyond ours; like `tokenizers`, leave such ids out.
        known = (token for token in map(int, ids) if token <= _END_ID)
        return "".join(
            _END_TOKEN * len(list(run)) if is_end else bytes(run).decode(errors="replace")
            for is_end, run in groupby(known, lambda token: token == _END_ID)
        )

    def save(self, folder: str | Path) -> None:
        pipeline = tokenizers.Tokenizer(tokenizers.models.BPE(_vocabulary(), merges=[]))
        pipeline.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        pipeline.decoder = tokenizers.decoders.ByteLevel()
        pipeline.add_special_tokens([_END_TOKEN])
        config = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": _END_TOKEN,
            "eos_token": _END_TOKEN,
            "split_special_tokens": True,  # text that spells the end token stays bytes, as in `encode_batch`
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        }
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "tokenizer.json").write_text(pipeline.to_str(pretty=True), encoding="utf-8")
        (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")


def _vocabulary() -> dict[str, int]:
    """Spell bytes as `tokenizers` does: a visible one as itself, the others as characters from U+0100 on."""
    alphabet = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    stand_ins = map(chr, count(0x100))
    spellings = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
    return {spelling: token for token, spelling in enumerate([*spellings, _END_TOKEN])}
