"""The order of pretraining rows after a run was changed. Stored runs depend on these rules, so never change them."""

import hashlib
import sys
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from indexed_data.blends import Blend, member_samples
from indexed_data.dataset import IndexedDataset
from indexed_data.least_seen import LeastSeenSamples, Reading, spans_read
from indexed_data.mappings import epochs_for
from indexed_data.samples import SampleDataset
from indexed_data.selection import Selection
from trainer_core.data.blend_counts import BlendCounts, Part
from trainer_core.data.shards.corpus import ShardedCorpus
from trainer_core.data.shards.rows import ShardRows, continued
from trainer_core.data.shards.shard import Shard


class ContinuedCorpus:
    """One corpus in a run's last segment. It finishes its earlier order, and then serves the least seen documents."""

    def __init__(self, dataset: IndexedDataset, parts: Sequence[Part]) -> None:
        self._dataset = dataset
        self.readings: list[Reading] = []
        for part in parts:
            self._go_on(part)

    def locate(self, item: int) -> tuple[LeastSeenSamples | SampleDataset, int]:
        if item >= self._from_mapping:
            return self.least_seen, item - self._from_mapping if self._from_mapping else self._first + item
        return self._mapped, (self._first + item) % len(self._mapped)

    @cached_property
    def least_seen(self) -> LeastSeenSamples:
        return LeastSeenSamples(self._dataset, self.readings)

    @cached_property
    def _mapped(self) -> SampleDataset:
        reading = self.readings[0]
        return SampleDataset(
            self._dataset, range(reading.documents), reading.mapped_for or 0, reading.seq_len, reading.seed
        )

    def _go_on(self, part: Part) -> None:
        """Adds a segment, and notes where it starts in its order and how many samples Megatron's mapping supplies."""
        segment, description = part.segment, part.segment.description
        own = Reading(part.member["documents"], description["seq_len"], segment.seed, None, part.taken)
        readings = self.readings = [reading for reading in self.readings if reading.taken]
        self._first = self._from_mapping = 0
        if not readings or not segment.continues:
            share, alone = part.member["share"], len(description["members"]) == 1
            samples = segment.count if alone else member_samples(segment.count, share, description["rounding"])
            readings.append(replace(own, mapped_for=samples))
            self._from_mapping = sys.maxsize
            return
        last = readings[-1]
        if replace(last, mapped_for=None, taken=own.taken) == own:
            if last.mapped_for is None:
                self._first, readings[-1] = last.taken, replace(last, taken=last.taken + own.taken)
                return
            if len(readings) == 1 and (left := self._left_in(last, part.wanted)):
                self._first, self._from_mapping = last.taken, left
                readings[-1] = replace(last, taken=last.taken + min(left, own.taken))
        if own.taken > self._from_mapping:
            readings.append(replace(own, taken=own.taken - self._from_mapping))

    def _left_in(self, reading: Reading, wanted: int) -> int:
        """Returns how many samples remain in Megatron's mapping, or 0 if they are less even than a new run's would
        be."""
        tokens = self._dataset.tokens_in(range(reading.documents))
        built = epochs_for(tokens, reading.mapped_for or 0, reading.seq_len)
        needed = epochs_for(tokens, reading.taken + wanted, reading.seq_len)
        mixed = built.epochs - built.separate  # epochs that are shuffled together
        if mixed > 1 and needed.epochs - needed.separate < mixed:
            return 0
        return max(built.samples - reading.taken, 0)


class _Lengths(Selection):
    """A shard as a single dataset with no tokens to read, which is enough to work out the orders that it had as one."""

    def __init__(self, shard: Shard) -> None:
        self.prefix, self._lengths = shard.prefix.path, shard.lengths()
        self.lengths_digest = hashlib.sha256(self._lengths.data).hexdigest()


class ContinuedBlend(Blend):
    """The blended rows of a run's last segment."""

    def __init__(
        self, datasets: Sequence[IndexedDataset | ShardedCorpus], counts: BlendCounts, as_shards: Mapping[str, str]
    ) -> None:
        """`as_shards` has the shard's key for each single dataset of an earlier segment that is now read as a shard."""
        last = counts.by_segment[-1]
        self._counts, self._size = counts, last[0].segment.rows
        shards = {place: one.by_key for place, one in enumerate(datasets) if isinstance(one, ShardedCorpus)}
        by_key = ChainMap(*shards.values())

        def read_alone(segments: int) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
            for name, key in as_shards.items():
                parts = [part for some in counts.by_segment[:segments] for part in some if name in part.member["keys"]]
                readings = ContinuedCorpus(lengths := _Lengths(by_key[key]), parts).readings
                yield key, *spans_read(lengths, [reading for reading in readings if reading.taken])

        rows = continued(shards, counts, read_alone) if shards else {}
        self.corpora = [
            ContinuedCorpus(one, counts.parts_of(last[place].member["keys"][0]))
            if isinstance(one, IndexedDataset)
            else rows[place]
            for place, one in enumerate(datasets)
        ]

    def __len__(self) -> int:
        return self._size

    def _locate(self, item: int) -> tuple[LeastSeenSamples | SampleDataset | ShardRows, int]:
        corpus, own_item = self._counts.locate(range(self._size)[item])
        return self.corpora[corpus].locate(own_item)
