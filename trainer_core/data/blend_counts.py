"""How many rows each member of a blend gave in each stretch of a run.

A makeup here has `shares`, and `members`, each of which has the `keys` that it is known by.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from indexed_data.blend_order import BlendOrder
from trainer_core.plugins.datasets import Stretch


class Part(NamedTuple):
    """One member's part in one stretch."""

    stretch: Stretch
    place: int
    """Among the stretch's members."""
    wanted: int
    """Of the stretch's `count`."""
    taken: int

    @property
    def member(self) -> Any:
        return self.stretch.makeup["members"][self.place]


class Dealing:
    def __init__(self, stretches: Sequence[Stretch]) -> None:
        self.by_stretch: list[list[Part]] = []
        blend, position = None, 0
        for stretch in stretches:
            shares, keys = stretch.makeup["shares"], [member["keys"] for member in stretch.makeup["members"]]
            # The same blend goes on where it was, so that a longer run takes the rows of a new one.
            self._first = first = position if stretch.had_cursor and blend == (shares, keys) else 0
            blend, position = (shares, keys), first + stretch.rows
            ends = first, first + stretch.count, position
            self._order = order = BlendOrder(shares, ends[1]) if len(shares) > 1 else None
            self._before, wanted, taken = (order.taken(end) if order else [end] for end in ends)
            self.by_stretch.append(
                [Part(stretch, at, wanted[at] - had, taken[at] - had) for at, had in enumerate(self._before)]
            )

    def parts_of(self, key: str) -> list[Part]:
        """In each stretch that had this member."""
        return [part for parts in self.by_stretch for part in parts if key in part.member["keys"]]

    def locate(self, row: int) -> tuple[int, int]:
        """The member that gives a row of the last stretch, and how many it has given in that stretch before."""
        if self._order is None:
            return 0, row
        member, taken = self._order[self._first + row]
        return member, taken - self._before[member]


def told_apart(fingerprints: Iterable[str]) -> list[str]:
    """A blend may name the same data twice."""
    met: Counter[str] = Counter()
    keys = []
    for fingerprint in fingerprints:
        keys.append(f"{fingerprint}#{met[fingerprint]}")
        met[fingerprint] += 1
    return keys


def corpus_of(names: Sequence[str]) -> Callable[[Sequence[Stretch], int], str]:
    dealings: dict[int, Dealing] = {}

    def name(stretches: Sequence[Stretch], row: int) -> str:
        if len(stretches) not in dealings:
            dealings[len(stretches)] = Dealing(stretches)
        return names[dealings[len(stretches)].locate(row)[0]]

    return name
