"""How many rows each member of a blend gave in each segment of a run.

A sampler's description here has `shares`, and `members`, each of which has the `keys` that it is known by.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from indexed_data.blend_order import BlendOrder
from trainer_core.plugins.datasets import Segment


class Part(NamedTuple):
    """One member's part in one segment."""

    segment: Segment
    place: int
    """Among the segment's members."""
    wanted: int
    """Of the segment's `count`."""
    taken: int

    @property
    def member(self) -> Any:
        return self.segment.description["members"][self.place]


class BlendCounts:
    def __init__(self, description: Any, count: int, seed: int, earlier: Sequence[Segment]) -> None:
        """Of the earlier segments whose data is known, and then of a whole new one."""
        self.by_segment: list[list[Part]] = []
        known = [segment for segment in earlier if segment.description is not None]
        blend, position = None, 0
        for segment in (*known, Segment(count, seed, count, description=description)):
            shares, keys = segment.description["shares"], [member["keys"] for member in segment.description["members"]]
            # The same blend goes on where it was, so that a longer run takes the rows of a new one.
            self._first = first = position if segment.continues and blend == (shares, keys) else 0
            blend, position = (shares, keys), first + segment.rows
            ends = first, first + segment.count, position
            self._order = order = BlendOrder(shares, ends[1]) if len(shares) > 1 else None
            self._before, wanted, taken = (order.taken(end) if order else [end] for end in ends)
            self.by_segment.append(
                [Part(segment, at, wanted[at] - had, taken[at] - had) for at, had in enumerate(self._before)]
            )

    def parts_of(self, key: str) -> list[Part]:
        """In each segment that had this member."""
        return [part for parts in self.by_segment for part in parts if key in part.member["keys"]]

    def locate(self, row: int) -> tuple[int, int]:
        """The member that gives a row of the last segment, and how many it has given in that segment before."""
        if self._order is None:
            return 0, row
        member, taken = self._order[self._first + row]
        return member, taken - self._before[member]


def unique_keys(fingerprints: Iterable[str]) -> list[str]:
    """A blend may name the same data twice."""
    met: Counter[str] = Counter()
    keys = []
    for fingerprint in fingerprints:
        keys.append(f"{fingerprint}#{met[fingerprint]}")
        met[fingerprint] += 1
    return keys
