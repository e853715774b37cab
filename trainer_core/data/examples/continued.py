"""The order of a source's rows after a run was changed. Stored runs depend on these rules, so never change them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trainer_core.data.blend_counts import BlendCounts, Part
from trainer_core.data.examples.order import Packing
from trainer_core.data.examples.seen import Catalogue, Seen
from trainer_core.seeds import derive_seed


class _Order:
    """An order that starts with catch-up passes over the least seen examples, and continues with full epochs."""

    def __init__(self, whole: Packing, seed: int, seen: np.ndarray) -> None:
        self._whole, self._seed, self._seen = whole, seed, seen
        behind = (np.flatnonzero(seen <= times) for times in range(seen.min(), seen.max()))
        self._passes = [(examples, Packing(whole.lengths[examples], whole.capacity)) for examples in behind]
        self.rows_before = max(int(seen.max()) * len(whole) - sum(len(packing) for _, packing in self._passes), 0)
        """How many rows a run would have read by now if it had always had exactly these examples."""

    def row(self, number: int) -> np.ndarray:
        for index, (examples, packing) in enumerate(self._passes):
            if number < len(packing):
                return examples[packing.row(number, derive_seed(self._seed, "pass", index))]
            number -= len(packing)
        return self._whole.row(number, self._seed)

    def times_seen(self, taken: int) -> np.ndarray:
        seen = self._seen.copy()
        for index, (examples, packing) in enumerate(self._passes):
            seen[examples] += packing.times_seen(min(taken, len(packing)), derive_seed(self._seed, "pass", index))
            taken = max(taken - len(packing), 0)
        return seen + self._whole.times_seen(taken, self._seed)


@dataclass(frozen=True, eq=False)
class Reading:
    """How one source is read in one segment."""

    catalogue: Catalogue
    order: _Order
    shape: Any
    """The data, row capacity and seed that the order was made for. A later segment with the same ones continues it."""
    passed_over: np.ndarray
    """For each example, how many earlier reads the order ignores."""
    gone: Seen
    """How often each row that the source had in earlier segments was seen."""
    first: int
    taken: int
    rows_before: int | None = None
    """How many rows had been read before this segment, as they were packed then. None if all examples are new."""
    is_edited: bool = False

    def row(self, number: int) -> np.ndarray:
        """Returns the catalogue indices of the examples in a row."""
        return self.order.row(self.first + number)

    def rows_read(self, taken: int) -> int:
        return self.order.rows_before + self.first + taken

    def times_seen(self) -> np.ndarray:
        return self.order.times_seen(self.first + self.taken) + self.passed_over

    def by_row(self) -> Seen:
        return self.catalogue.by_row(self.times_seen()).over(self.gone)


@dataclass(frozen=True, eq=False)
class _Member:
    keys: Sequence[str]
    segments: int
    reading: Reading | None


def readings(counts: BlendCounts, catalogue_of: Callable[[Any], Catalogue | None]) -> list[Reading]:
    """Returns a `Reading` for each member of the last segment."""
    known: list[_Member] = []
    now: list[_Member] = []
    for parts in counts.by_segment:
        before = [
            next((one for key in part.member["keys"] for one in reversed(known) if key in one.keys), None)
            for part in parts
        ]
        known = [one for one in known if one not in before]
        retired, now = [one.reading for one in known if one.reading], []
        for part, source in zip(parts, before, strict=True):
            number, reading = (source.segments, source.reading) if source else (0, None)
            if catalogue := catalogue_of(part.member):
                reading = _next_reading(part, catalogue, number, reading, retired)
            now.append(_Member(part.member["keys"], number + 1, reading))
        known += now
    return [one.reading for one in now if one.reading]


def _next_reading(
    part: Part, catalogue: Catalogue, number: int, last: Reading | None, retired: Sequence[Reading]
) -> Reading:
    segment = part.segment
    shape = part.member["keys"][0], part.member["examples"], catalogue.capacity, segment.seed
    if last is not None and last.shape == shape and segment.continues:
        first, before = last.first + last.taken, last.rows_read(last.taken)
        return replace(last, first=first, taken=part.taken, rows_before=before, is_edited=False)
    by_content = segment.description.get("by_content", False)
    # A file that was edited and saved under another name has its record in one that the run no longer reads.
    related = [*filter(None, [last]), *(reversed(retired) if by_content else ())]
    seen, nearest = _times_seen_before(catalogue, related)
    if nearest is None and by_content and last and last.catalogue.is_cut_like(catalogue):
        nearest = last  # every row of the file was edited
    # New rows join the current epoch. If they had to catch up, a few rows would be trained on many times in a row.
    seen[seen < 0] = nearest.times_seen().min() if by_content and nearest else 0
    seed = derive_seed(segment.seed, "source", part.place) if len(segment.description["members"]) > 1 else segment.seed
    if segment.continues and (last or nearest):
        order, passed_over = _Order(catalogue.packing, derive_seed(seed, "stretch", number), seen), seen * 0
    else:
        order, passed_over = _Order(catalogue.packing, seed, seen * 0), seen
    return Reading(
        catalogue,
        order,
        None if passed_over.any() else shape,  # an order that ignores earlier reads is not continued
        passed_over,
        last.by_row() if last else Seen(),
        first=0,
        taken=part.taken,
        rows_before=nearest.rows_read(nearest.taken) if nearest else None,
        is_edited=bool(
            nearest and nearest.catalogue.name != catalogue.name and nearest.catalogue.is_cut_like(catalogue)
        ),
    )


def _times_seen_before(new: Catalogue, related: Sequence[Reading]) -> tuple[np.ndarray, Reading | None]:
    """Returns how often each example was seen (-1 for a new one), and the first reading that had any of them."""
    seen, nearest = np.full(len(new.keys), -1), None
    for reading in related:
        old = reading.catalogue
        found = reading.times_seen() if old.name == new.name else reading.by_row().of(new.row_ids)
        if old.name != new.name and old.is_cut_like(new):
            found = np.maximum(found, Seen(old.example_ids, reading.times_seen()).of(new.example_ids))
        seen = np.where(seen < 0, found, seen)
        nearest = nearest or (reading if (found >= 0).any() else None)
    return seen, nearest
