"""Chooses the held-out rows once in a run, and later finds them again by their content.

The record of a split has `rows`, with an entry for each source: its `name`, the digest of its keys, and the name of an
array with the keys and the number of each held-out row. `is_cut` says that they came from `data.train`.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from indexed_data.digests import digest_of
from indexed_data.splits import SPLIT_NAMES, parse_split, split_ranges
from trainer_core.data.examples.keys import CONTENT, ORIGIN, PROMPT, places_in, with_occurrence
from trainer_core.data.examples.parts import Part
from trainer_core.errors import Problem, UserError
from trainer_core.plugins.datasets import Earlier
from trainer_core.recipe.data import Data

_LARGEST_GROUP = 64
"""A prompt shared by more rows than this, and than are held out, is a generic instruction, so its rows may be split."""


@dataclass(frozen=True)
class Division:
    splits: dict[str, list[Part]]
    record: dict[str, Any]
    found: float | None
    """The value for `Datasets.held_out_found`."""


def divide(data: Data, sources: Sequence[Part], earlier: Earlier) -> Division:
    train = [part for part in sources if part.key.startswith("data.train")]
    named = [part for part in sources if part not in train]
    record, arrays = {split: one for split, one in earlier.held_out.items() if "rows" in one}, earlier.arrays
    known = [_as_split(part, data) for part in train]
    if named:
        entries = _named(named, train, record.get("valid"), arrays)
        record["valid"] = {"known": known} | record.get("valid", {}) | {"rows": entries, "is_cut": False}
    shares = dict(zip(SPLIT_NAMES, parse_split(data.split), strict=True))
    if earlier.validates and (wanted := [name for name in ("valid", "test") if shares[name] and name not in record]):
        cuts = [_cut(part, data, wanted, _is_held(part, record, arrays), earlier.is_migrated) for part in train]
        for split in wanted:
            entries = [_entry(part, cut[split], arrays) for part, cut in zip(train, cuts, strict=True)]
            record[split] = {"known": known, "rows": entries, "is_cut": True}

    splits: dict[str, list[Part]] = {"train": [], "valid": named, "test": []}
    own = {part.key: np.zeros(part.store.source_rows, bool) for part in train}
    counts = []
    were_cut = [name for name in ("valid", "test") if name in record and record[name]["is_cut"]]
    for split, entry in ((name, one) for name in were_cut for one in record[name]["rows"]):
        part, rows, found = _find(entry, arrays[entry["array"]], train)
        counts.append((found, len(arrays[entry["array"]])))
        if earlier.validates or part.store.keys_digest == entry["keys"]:
            own[part.key][rows] = True
        if earlier.validates and len(examples := part.store.made_from(rows)):
            splits[split].append(replace(part, name=entry["name"], examples=examples))
        elif earlier.validates and part.store.keys_digest == entry["keys"]:
            raise _no_example(split, part)
    splits["train"] = [_for_training(part, data, record, earlier, own[part.key]) for part in train]
    found, total = np.sum(counts, axis=0) if counts else (0, 0)
    return Division(splits, record, float(found / total) if total else None)


def _cut(
    part: Part, data: Data, wanted: Sequence[str], is_held: np.ndarray, by_position: bool
) -> dict[str, np.ndarray]:
    """Chooses each split's rows. It splits rows and not examples, so that new length limits keep the same split."""
    keys = part.store.keys
    if by_position or _is_one_row_repeated(part):
        ranges = zip(SPLIT_NAMES, split_ranges(data.split, len(keys), data.split_rounding), strict=True)
        return {name: _table(part, np.arange(rows.start, rows.stop)) for name, rows in ranges}
    rows = np.flatnonzero((keys[:, CONTENT] != 0) & ~is_held)
    sizes = dict(zip(SPLIT_NAMES, map(len, split_ranges(data.split, len(rows), data.split_rounding)), strict=True))
    _, group, counts = np.unique(keys[rows, PROMPT], return_inverse=True, return_counts=True)
    largest = min(max(len(rows) - sizes["train"], _LARGEST_GROUP), len(rows) // 2)
    prompts = np.where(counts[group] > largest, keys[rows, CONTENT], keys[rows, PROMPT])
    order = np.lexsort((keys[rows, CONTENT], prompts))
    rows, prompts = rows[order], prompts[order]
    # The last group is always used for training.
    ends, start, cut = np.flatnonzero(prompts[1:] != prompts[:-1]) + 1, 0, {}
    for split in wanted:
        if not len(ends := ends[ends > start]) or not sizes[split]:
            raise _no_example(split, part)
        stop = ends[np.abs(ends - start - sizes[split]).argmin()]
        cut[split], start = _table(part, rows[start:stop], prompts[start:stop]), stop
    return cut


def _is_one_row_repeated(part: Part) -> bool:
    """Detects a file of identical rows, as in a smoke test. Training and validation may then use the same rows."""
    contents = part.store.keys[:, CONTENT]
    return len(contents) > 1 and bool((contents == contents[0]).all())


def _named(valid: Sequence[Part], train: Sequence[Part], before: Any, arrays: dict[str, np.ndarray]) -> list[Any]:
    """Returns a record entry for each validation source.

    If the validation data contains all rows of a training source, those rows are not held out from training.
    """
    if before and [entry["keys"] for entry in before["rows"]] == [part.store.keys_digest for part in valid]:
        return list(before["rows"])
    is_kept = [np.ones(part.store.source_rows, bool) for part in valid]
    for column in (CONTENT, ORIGIN):
        every = np.concatenate([np.zeros(1, np.uint64), *(part.store.keys[:, column] for part in valid)])
        own = (part.store.keys[:, column] for part in train)
        for_both = np.concatenate([every[:1], *(keys for keys in own if (places_in(every, keys) >= 0).all())])
        for part, kept in zip(valid, is_kept, strict=True):
            kept &= places_in(for_both, part.store.keys[:, column]) < 0
    return [_entry(part, _table(part, np.flatnonzero(kept)), arrays) for part, kept in zip(valid, is_kept, strict=True)]


def _table(part: Part, rows: np.ndarray, prompts: np.ndarray | None = None) -> np.ndarray:
    """Returns the keys and numbers of the rows. Without `prompts`, other rows with the same prompt may be trained
    on."""
    table = np.c_[part.store.keys[rows], rows.astype(np.uint64)]
    table[:, PROMPT] = table[:, CONTENT] if prompts is None else prompts
    return table[table[:, CONTENT] != 0]


def _entry(part: Part, table: np.ndarray, arrays: dict[str, np.ndarray]) -> dict[str, str]:
    name = f"held-out/{hashlib.sha256(table.tobytes()).hexdigest()[:32]}"
    arrays[name] = table
    return {"name": part.name, "keys": part.store.keys_digest, "array": name}


def _find(entry: Mapping[str, str], table: np.ndarray, train: Sequence[Part]) -> tuple[Part, np.ndarray, int]:
    """Returns the source that has most of an entry's rows, their numbers in it, and how many of them are unchanged."""
    train = sorted(train, key=lambda part: part.name != entry["name"])
    if same := next((part for part in train if part.store.keys_digest == entry["keys"]), None):
        return same, table[:, -1].astype(np.int64), len(table)

    def places(part: Part) -> np.ndarray:
        keys = part.store.keys
        by_content, by_origin = (
            places_in(with_occurrence(keys[:, one]), with_occurrence(table[:, one])) for one in (CONTENT, ORIGIN)
        )
        return np.where(by_content < 0, by_origin, by_content)

    part, found = max(((part, places(part)) for part in train), key=lambda pair: (pair[1] >= 0).sum())
    rows = kept = found[found >= 0]
    if len(kept) < len(table):  # a row whose answer was edited is found by its prompt, and stays held out
        mended = np.flatnonzero(np.isin(part.store.keys[:, PROMPT], table[found < 0, PROMPT]))
        rows = np.r_[kept, np.setdiff1d(mended, kept)]
    return part, rows, len(kept)


def _is_held(part: Part, record: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    keys, tables = part.store.keys, [arrays[entry["array"]] for one in record.values() for entry in one["rows"]]
    is_held = np.zeros(len(keys), bool)
    for column in (CONTENT, PROMPT, ORIGIN) if tables else ():
        is_held |= places_in(np.concatenate([table[:, column] for table in tables]), keys[:, column]) >= 0
    return is_held


def _for_training(part: Part, data: Data, record: Mapping[str, Any], earlier: Earlier, is_own: np.ndarray) -> Part:
    trains = ~(is_held := _is_held(part, record, earlier.arrays))
    is_as_cut = [_as_split(part, data) in one["known"] for one in record.values()]
    keeps_its_rows = earlier.is_migrated and (all(is_as_cut) or not is_held.any())
    if keeps_its_rows or (any(is_as_cut) and _is_one_row_repeated(part)):
        first = split_ranges(data.split, len(trains), data.split_rounding)[0]
        trains, is_held = np.arange(len(trains)) < first.stop, is_own
    if len(examples := np.flatnonzero(trains[part.store.rows])):
        return replace(part, examples=examples, left_out=int((is_held & ~is_own).sum()))
    if is_own.any() or not is_held.any():
        raise _no_example("train", part)
    message = f"every row of {part.name} is held out for validation, so none is left to train on"
    raise UserError(Problem(f"{message}; name other training rows, or other rows in data.valid", part.key))


def _as_split(part: Part, data: Data) -> str:
    return digest_of(part.store.keys_digest, parse_split(data.split))[:32]


def _no_example(split: str, part: Part) -> UserError:
    message = f"the {split} split gets no example from the {part.store.source_rows:,} rows of {part.name}"
    return UserError(Problem(f"{message}; give it a larger share, or add rows that differ", "data.split"))
