"""Reads rows that are already tokenised, with the labels and masks of transformers and TRL."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from indexed_data.readers.records import BadRow, ClassNumber
from trainer_core.data.examples.messages import decoded
from trainer_core.data.examples.tokens import Tokens
from trainer_core.model.labels import NO_LABEL

_LOSS_MASKS = ("completion_mask", "assistant_masks")
TOKEN_FIELDS = ("input_ids", "labels", "attention_mask", *_LOSS_MASKS)
_PACKED = "Give each example its own row; data.pack packs them."


def read_tokenised(row: Mapping[str, Any], notes: set[str]) -> Tokens:
    """Returns a row's tokens without padding. A token carries loss if its label and every mask say so."""
    if (ids := _numbers(row, "input_ids")) is None or not len(ids):
        raise BadRow("`input_ids` is empty. Fix or remove the row.")
    kept = _unpadded(_mask(row, "attention_mask", len(ids)))
    if (places := _numbers(row, "position_ids", len(ids))) is not None and (np.diff(places[kept]) != 1).any():
        raise BadRow(f"`position_ids` do not go up by one, as in a row of several examples. {_PACKED}")
    if (lengths := _numbers(row, "seq_lengths")) is not None and len(lengths) > 1:
        raise BadRow(f"`seq_lengths` lists several examples in the row. {_PACKED}")
    trains = np.logical_and.reduce([_mask(row, name, len(ids)) for name in _LOSS_MASKS])
    if (labels := _numbers(row, "labels", len(ids))) is not None:
        labelled = labels != NO_LABEL
        if len(wrong := np.flatnonzero(labelled & (labels != ids))):
            raise BadRow(
                f"`labels` has {labels[wrong[0]]} at index {wrong[0]}, where `input_ids` has {ids[wrong[0]]}. "
                f"Make each label its own token's id, not shifted, or {NO_LABEL}."
            )
        trains &= labelled
        if labelled.sum() > labelled[kept].sum():
            notes.add("with labels on padding, which is left out")
    trains[kept.start] = False  # nothing predicts it
    return Tokens(ids[kept], trains[kept])


def _unpadded(attended: np.ndarray) -> slice:
    places = np.flatnonzero(attended)
    if not len(places) or places[-1] - places[0] >= len(places):
        raise BadRow("`attention_mask` is not one run of ones. Put its zeros only on padding, at the row's ends.")
    return slice(places[0], places[-1] + 1)


def _mask(row: Mapping[str, Any], name: str, length: int) -> np.ndarray:
    if (values := _numbers(row, name, length, kinds=(int, bool))) is None:
        return np.ones(length, bool)
    if len(other := values[(values != 0) & (values != 1)]):
        raise BadRow(f"`{name}` holds {other[0]}. Write 0 or 1 for each token.")
    return values.astype(bool)


def _numbers(
    row: Mapping[str, Any], name: str, length: int | None = None, kinds: tuple[type, ...] = (int,)
) -> np.ndarray | None:
    value = row.get(name, "")
    if hasattr(value, "tolist"):  # from a transform, or a dataset with a format
        value = value.tolist()
    if value == "":
        return None
    if not isinstance(value := decoded(value, f"`{name}`"), list | tuple):
        raise BadRow(f"`{name}` holds {str(value)[:40]}. Give a list of whole numbers.")
    if not set(map(type, value)).issubset(kinds := (*kinds, ClassNumber)):
        odd = next(item for item in value if type(item) not in kinds)
        raise BadRow(f"`{name}` holds {repr(odd)[:40]}. Give one flat list of whole numbers.")
    if length not in (None, len(value)):
        raise BadRow(f"`{name}` has {len(value):,} values, and `input_ids` has {length:,}. Give one for each token.")
    try:
        return np.array(value, np.int64)
    except OverflowError:
        raise BadRow(f"`{name}` holds a number too large for any token. Fix or remove the row.") from None
