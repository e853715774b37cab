"""Hashes that identify a row, whatever its file, its position, its other columns, the template or the tokenizer.

Checkpoints hold these hashes, so the rules must never change.
"""

import hashlib
import json
from typing import Any

import numpy as np

from trainer_core.data.examples.framed import unframed
from trainer_core.data.examples.messages import Chat, Completion
from trainer_core.data.examples.tokens import Tokens

CONTENT, PROMPT, ORIGIN = range(3)
"""The columns of `Store.keys`. All are 0 for a row that was not read. ORIGIN hashes the row as its file has it, so that
the row is still recognised after `data.transform` or `data.fields` changes."""


def with_occurrence(keys: np.ndarray) -> np.ndarray:
    """Returns keys that differ between the first, second and later copies of each key."""
    order = np.argsort(keys, kind="stable")
    copies = np.empty(len(keys), np.uint64)
    copies[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return mixed(keys, copies)


def mixed(keys: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    return keys * np.uint64(0xD1342543DE82EF95) + numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)


def places_in(table: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Returns the first index of each key in the table, or -1 if it is absent."""
    if not len(table):
        return np.full(len(keys), -1)
    order = np.argsort(table, kind="stable")
    nearest = order[np.searchsorted(table[order], keys).clip(max=len(table) - 1)]
    return np.where(table[nearest] == keys, nearest, -1)


def turns_of(side: Chat | Completion | Tokens | str) -> list[Any]:
    if isinstance(side, str):
        return [side]
    if isinstance(side, Tokens):
        first = int(side.in_answer.argmax())
        return [part.tolist() for part in np.split(side.ids, [first] if first > 1 else [])]
    if isinstance(side, Chat):
        return [*([side.tools] if side.tools else []), *side.messages]
    prompt = unframed(side.prompt)
    asked = [{"role": "user", "content": prompt}] if prompt else []
    return [*asked, {"role": "assistant", "content": side.response}]


def as_json_value(value: Any) -> Any:
    """Converts a value that `json` cannot serialise."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def key_of(value: Any) -> int:
    # Read back first, since keys of mixed types cannot be sorted.
    text = json.dumps(json.loads(json.dumps(value, default=as_json_value, skipkeys=True)), sort_keys=True)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) or 1
