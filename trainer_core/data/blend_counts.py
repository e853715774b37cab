"""Counts the rows that each member of a blend supplied in each segment of a run.

The sampler's description must have `shares` and `members`. Each member has `keys`, which identify it across segments.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from indexed_data.blend_order import BlendOrder
from trainer_core.plugins.datasets import Segment


class Part(NamedTuple):
    """The rows that one member of the blend supplies in one segment."""

    segment: Segment
    place: int
    """The member's index in the segment's list of members."""
    wanted: int
    """How many of the segment's planned rows, its `count`, come from this member."""
    taken: int
    """How many of the rows that the segment really read come from this member."""

    @property
    def member(self) -> Any:
        return self.segment.description["members"][self.place]


class BlendCounts:
    def __init__(self, description: Any, count: int, seed: int, earlier: Sequence[Segment]) -> None:
        """Counts the earlier segments whose data is known, followed by a new segment of `count` rows."""
        self.by_segment: list[list[Part]] = []
        known = [segment for segment in earlier if segment.description is not None]
        blend, position = None, 0
        for segment in (*known, Segment(count, seed, count, description=description)):
            shares, keys = segment.description["shares"], [member["keys"] for member in segment.description["members"]]
            # An unchanged blend continues from its position, so that an extended run reads the same rows as a new one.
            self._first = first = position if segment.continues and blend == (shares, keys) else 0
            blend, position = (shares, keys), first + segment.rows
            ends = first, first + segment.count, position
            self._order = order = BlendOrder(shares, ends[1]) if len(shares) > 1 else None
            self._before, wanted, taken = (order.taken(end) if order else [end] for end in ends)
            self.by_segment.append(
                [Part(segment, at, wanted[at] - had, taken[at] - had) for at, had in enumerate(self._before)]
            )

    def parts_of(self, key: str) -> list[Part]:
        """Returns the member's part in each segment that had it."""
        return [part for parts in self.by_segment for part in parts if key in part.member["keys"]]

    def locate(self, row: int) -> tuple[int, int]:
        """Returns the member that supplies a row of the last segment, and how many of its rows precede it there."""
        if self._order is None:
            return 0, row
        member, taken = self._order[self._first + row]
        return member, taken - self._before[member]


def unique_keys(fingerprints: Iterable[str]) -> list[str]:
    """Numbers repeated fingerprints, because a blend may name the same data twice."""
    met: Counter[str] = Counter()
    keys = []
    for fingerprint in fingerprints:
        keys.append(f"{fingerprint}#{met[fingerprint]}")
        met[fingerprint] += 1
    return keys
