"""Hashes by which a row is known, whatever its file, its place, its other columns, the template or the tokenizer.

Checkpoints hold these hashes, so the rules must never change.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from trainer_core.data.examples.framed import parts_of
from trainer_core.data.examples.layouts import Completion, Pair
from trainer_core.data.examples.messages import Chat
from trainer_core.data.examples.tokenised import Tokenised

CONTENT, PROMPT, ORIGIN = range(3)
"""The columns of `Store.keys`. All are 0 for a row that was not read."""


def keys_of(read: Chat | Completion | Tokenised | Pair | str) -> tuple[int, int]:
    """Of its content, and of all that comes before its last answer. Plain text is its own prompt."""
    sides = [_turns(side) for side in ((read.chosen, read.rejected) if isinstance(read, Pair) else (read,))]
    content, prompt = _hash(sides), sides[0][:-1]
    return content, _hash(prompt) if prompt else content


def keys_of_prompt(read: Chat | str, columns: Mapping[str, Any]) -> tuple[int, int]:
    """Where the model writes the answer. Without an expected one, any column may set the problem."""
    prompt = _turns(Completion(read, "") if isinstance(read, str) else read)[:-1]
    expected = {name: columns[name] for name in ("answer", "solution") if name in columns}
    return _hash([prompt, expected or dict(columns)]), _hash(prompt)


def key_of_origin(columns: Mapping[str, Any]) -> int:
    """Of a row as its file has it, so that it is still known under another `data.transform` or `data.fields`."""
    return _hash(dict(columns))


def with_occurrence(keys: np.ndarray) -> np.ndarray:
    """Tells the first, second and later copies of each key apart."""
    order = np.argsort(keys, kind="stable")
    copies = np.empty(len(keys), np.uint64)
    copies[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return mixed(keys, copies)


def mixed(keys: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    return keys * np.uint64(0xD1342543DE82EF95) + numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)


def places_in(table: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """The first place of each key, or -1."""
    if not len(table):
        return np.full(len(keys), -1)
    order = np.argsort(table, kind="stable")
    nearest = order[np.searchsorted(table[order], keys).clip(max=len(table) - 1)]
    return np.where(table[nearest] == keys, nearest, -1)


def _turns(side: Chat | Completion | Tokenised | str) -> list[Any]:
    if isinstance(side, str):
        return [side]
    if isinstance(side, Tokenised):
        first = int(side.trains.argmax())
        return [part.tolist() for part in np.split(side.ids, [first] if first > 1 else [])]
    if isinstance(side, Chat):
        return [*([side.tools] if side.tools else []), *side.messages]
    prompt = "\n\n".join(filter(None, parts_of(side.prompt)[1::2]))
    asked = [{"role": "user", "content": prompt}] if prompt else []
    return [*asked, {"role": "assistant", "content": side.response}]


def _hash(value: Any) -> int:
    def plain(other: Any) -> Any:
        return other.tolist() if hasattr(other, "tolist") else str(other)

    # Read back first, since keys of mixed types cannot be sorted.
    text = json.dumps(json.loads(json.dumps(value, default=plain, skipkeys=True)), sort_keys=True)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) or 1
