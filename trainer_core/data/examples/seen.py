"""Tracks which examples a source had at each time in a run, and how often each has been seen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from trainer_core.data.examples.keys import CONTENT, mixed, places_in, with_occurrence
from trainer_core.data.examples.order import Packing
from trainer_core.data.examples.parts import Part
from trainer_core.data.examples.settings import Settings
from trainer_core.data.examples.store import Store

_ARRAYS = ("keys", "lengths", "starts")


class Seen(NamedTuple):
    """How often each id has been seen. If an id is listed twice, its first entry counts."""

    ids: np.ndarray = np.empty(0, np.uint64)
    times: np.ndarray = np.empty(0, np.int64)

    def over(self, older: "Seen") -> "Seen":
        is_gone = places_in(self.ids, older.ids) < 0
        return Seen(np.r_[self.ids, older.ids[is_gone]], np.r_[self.times, older.times[is_gone]])

    def of(self, ids: np.ndarray) -> np.ndarray:
        """Returns how often each id has been seen, or -1 for one that is not listed."""
        return np.r_[self.times, -1][places_in(self.ids, ids)]


@dataclass(frozen=True, eq=False)
class Catalogue:
    """A source's training examples, without their tokens."""

    name: str
    settings: Settings
    capacity: int | None
    keys: np.ndarray
    """For each example, the hash of its row's content."""
    lengths: np.ndarray
    starts: np.ndarray
    """Whether each example is the first that was made from its row."""

    @cached_property
    def packing(self) -> Packing:
        return Packing(self.lengths, self.capacity)

    @cached_property
    def row_ids(self) -> np.ndarray:
        """The id of each example's row. Each copy of a repeated row has a different id."""
        return with_occurrence(self.keys[self.starts])[np.cumsum(self.starts) - 1]

    @cached_property
    def example_ids(self) -> np.ndarray:
        piece = np.arange(len(self.starts)) - np.flatnonzero(self.starts)[np.cumsum(self.starts) - 1]
        return mixed(self.row_ids, piece)

    def by_row(self, times: np.ndarray) -> Seen:
        """A row has been seen as often as its least seen example."""
        return Seen(self.row_ids[self.starts], np.minimum.reduceat(times, np.flatnonzero(self.starts)))

    def is_cut_like(self, other: "Catalogue") -> bool:
        """Returns whether both catalogues have the same settings, so that a row gives the same examples in both."""
        return replace(self.settings, among_others=other.settings.among_others) == other.settings


class Catalogues:
    """The catalogues of the current data, and of any data that the run read earlier."""

    def __init__(self, parts: Sequence[Part], members: Sequence[Any], arrays: dict[str, np.ndarray]) -> None:
        self._parts, self._arrays = parts, arrays
        self._made: dict[tuple[str, int | None, str], Catalogue] = {}
        for part, member in zip(parts, members, strict=True):
            self._keep(member, part.store, part.examples, part.store)
        self.current = [found for member in members if (found := self.of(member))]

    def of(self, member: Mapping[str, Any]) -> Catalogue | None:
        """Returns a member's catalogue, or None if it is from a version 1 or 2 checkpoint and its file has changed."""
        name, settings = _name_of(member), Settings(**member["settings"])
        if f"{name}/keys" not in self._arrays and not self._make_again(member, settings):
            return None
        if (key := (name, member["room"], repr(settings))) not in self._made:
            arrays = (self._arrays[f"{name}/{kind}"] for kind in _ARRAYS)
            self._made[key] = Catalogue(name, settings, member["room"], *arrays)
        return self._made[key]

    def _make_again(self, member: Mapping[str, Any], settings: Settings) -> bool:
        fingerprint = member["keys"][0].partition("#")[0]
        for now in (
            one.store for one in self._parts if one.store.fingerprint == fingerprint or one.name in member["keys"]
        ):
            store = now if now.fingerprint == fingerprint else now.under(settings)
            # If the rows now give different tokens, assume that the examples at the same indices were read.
            if store.fingerprint == fingerprint or (member.get("older_encoding") and len(store.lengths)):
                self._keep(member, store, np.arange(min(member["examples"], len(store.lengths))), now)
                return True
        return False

    def _keep(self, member: Mapping[str, Any], store: Store, examples: np.ndarray, now: Store) -> None:
        """Stores a catalogue's arrays. The hashes come from `now`, which has the same rows under the current
        settings."""
        rows = store.rows[examples]
        arrays = now.keys[rows, CONTENT], store.lengths[examples].astype(np.int32), np.diff(rows, prepend=-1) != 0
        self._arrays.update({f"{_name_of(member)}/{kind}": array for kind, array in zip(_ARRAYS, arrays, strict=True)})


def _name_of(member: Mapping[str, Any]) -> str:
    return f"examples/{member['keys'][0].partition('#')[0][:32]}-{member['examples']}"
