"""What the indexer and the trainer need from a tokenizer."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from indexed_data.digests import digest_of

# Part of every stored fingerprint: never edit it. It shows differences in case, accents, digits and white space.
PROBE = (
    "The Quick brown fox's 1234567 jumps,  twice...\n\n"
    "\tdef f(x):\r\n    return \ufb01 e\u0301 \xe9 \u4e2d\u6587 \U0001f642 "
)


class Tokenizer(Protocol):
    name: str
    vocab_size: int  # one more than the largest id, added tokens included
    bos_id: int | None
    eos_id: int | None
    adds_bos: bool  # many tokenizers define a start token but never add it
    fingerprint: str  # what the ids mean: the same by any name, after saving, and across library versions
    cache_key: str  # stricter: changes with anything that could change an id

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The ids of each text, with no special tokens added, no truncation and no padding."""

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, special tokens included."""

    def save(self, folder: str | Path) -> None:
        """Write the files from which `AutoTokenizer.from_pretrained(folder)` loads this tokenizer."""


def fingerprint_of(vocabulary: Mapping[str, int], probe_ids: Iterable[int]) -> str:
    """Hash behaviour, not files: libraries write the same tokenizer in different ways."""
    return digest_of(dict(vocabulary), [int(token) for token in probe_ids])
