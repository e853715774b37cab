"""One source's rows after a change to the run. Stored runs rest on these rules, so they must never change."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trainer_core.rows.dealing import Part
from trainer_core.rows.examples.encoder import Example
from trainer_core.rows.examples.order import Packing
from trainer_core.rows.examples.store import Store
from trainer_core.seeds import derive_seed


class _Order:
    """Passes over the examples that are behind the others, and then whole epochs."""

    def __init__(self, whole: Packing, seed: int, seen: np.ndarray) -> None:
        self.whole, self._seed, self._seen = whole, seed, seen
        own = seen[whole.examples]
        behind = (whole.examples[own <= times] for times in range(own.min(), own.max()))
        self._passes = [Packing(whole.store, examples, whole.room) for examples in behind]

    def row(self, number: int) -> list[Example]:
        for index, packing in enumerate(self._passes):
            if number < len(packing):
                return packing.row(number, derive_seed(self._seed, "pass", index))
            number -= len(packing)
        return self.whole.row(number, self._seed)

    def times_seen(self, taken: int) -> np.ndarray:
        seen = self._seen
        for index, packing in enumerate(self._passes):
            seen = seen + packing.times_seen(min(taken, len(packing)), derive_seed(self._seed, "pass", index))
            taken = max(taken - len(packing), 0)
        return seen + self.whole.times_seen(taken, self._seed)


class ContinuedSource:
    """The rows that a source gives in a run's last stretch."""

    def __init__(self, parts: Sequence[Part], packing_of: Callable[[Any], Packing | None]) -> None:
        """`packing_of` gives None for a member whose examples can no longer be made."""
        order, shape, taken, earlier = None, None, 0, None
        self.epochs, self.has_changed = 0.0, False
        for number, part in enumerate(parts):
            stretch = part.stretch
            if (whole := packing_of(part.member)) is None:
                self.has_changed = True
                continue
            own_shape = part.member["keys"][0], part.member["examples"], whole.room, stretch.seed
            if order is None or own_shape != shape or not stretch.had_cursor:
                seed = stretch.seed
                if len(stretch.makeup["members"]) > 1:
                    seed = derive_seed(seed, "source", part.place)
                seen = np.zeros(len(whole.store.lengths), np.int64)
                if order is not None:
                    seen += _carried(order.times_seen(taken) + earlier, order.whole.store, whole.store)
                if stretch.had_cursor and order is not None:
                    order, earlier = _Order(whole, derive_seed(seed, "stretch", number), seen), seen * 0
                else:
                    order, earlier = _Order(whole, seed, seen * 0), seen
                # An order that passed over what was seen before it is not worth going on with.
                shape, taken = None if earlier.any() else own_shape, 0
            self._first, taken = taken, taken + part.taken
            self.epochs += part.taken / len(whole)
        assert order is not None
        self._order = order

    def row(self, number: int) -> list[Example]:
        return self._order.row(self._first + number)


def _carried(seen: np.ndarray, old: Store, new: Store) -> np.ndarray:
    """Other limits cut a source's rows into other examples. A row has been seen as often as its least seen one."""
    if np.array_equal(old.rows, new.rows) and old.fingerprint == new.fingerprint:
        return seen
    by_row = np.zeros(max(old.source_rows, new.source_rows), np.int64)
    rows, firsts = np.unique(old.rows, return_index=True)
    by_row[rows] = np.minimum.reduceat(seen, firsts)
    return by_row[new.rows]
