"""Assigns each tensor an owner rank, gathers it there and scatters the result, however an engine has sharded it."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from trainer_core.errors import RunError
from trainer_core.launch import watchdog
from trainer_core.model.weights.shards import Shard
from trainer_core.model.weights.slices import Box, Region, Shape, placed_boxes, region_of
from trainer_core.parallel.world import World

ROUND_SIZE = 1 << 24
"""The most elements that an owner gathers at once, unless a single tensor has more."""
MOST_COPIES = 8
"""The most model replicas that share the work. An owner sends its result to each, so further replicas repeat it."""

Regions = tuple[Region, ...]


@dataclass(frozen=True)
class Unit:
    """What one owner gathers: a tensor, or one matrix of a stack."""

    name: str
    box: Box


@dataclass(frozen=True)
class Piece:
    """The `box` of a unit that this rank has. It lies in the box `held`, which starts at `position` in the shard."""

    shard: Shard
    position: int
    held: Box
    box: Box

    def of(self, tensor: Tensor) -> Tensor:
        """Returns this piece as a view of a tensor that is laid out like the shard's `owner`."""
        local = self.shard.slice_of(tensor).tensor
        if local.shape != self.held.sizes:
            local = local.view(-1).narrow(0, self.position, self.held.numel).view(self.held.sizes)
        return local[self.box.within(self.held)]


class _Part(NamedTuple):
    """A `Piece` of any rank, with all the ranks that hold it."""

    position: int
    held: Box
    box: Box
    ranks: list[int]


@dataclass(frozen=True)
class _Link:
    """A box that is sent between its unit's owner and a rank that holds it."""

    unit: Unit
    box: Box
    peer: int
    supplies: bool
    """Of the ranks that hold the same box, one sends it, and all get it back."""
    piece: Piece | None = None


@dataclass
class Round:
    """The units that move in one collective. Every rank must `gather` and `scatter` alike."""

    world: World | None
    owned: list[_Link] = field(default_factory=list)
    held: list[_Link] = field(default_factory=list)
    travels: dict[str, tuple[bool, bool]] = field(default_factory=dict)
    """For each name, whether any of it passes between ranks on the way to an owner, and on the way back."""

    def of(self, names: Collection[str]) -> "Round":
        owned, held = ([link for link in links if link.unit.name in names] for links in (self.owned, self.held))
        return Round(self.world, owned, held, {name: ways for name, ways in self.travels.items() if name in names})

    def pieces(self) -> list[Piece]:
        return [link.piece for link in self.held if link.piece]

    def gather(
        self, read: Callable[[Piece], Tensor], dtype: torch.dtype, device: torch.device, copy: bool = True
    ) -> dict[Unit, Tensor]:
        """Gathers the units that this rank owns, each into a new tensor. Without `copy`, one that is in one piece may
        be a view."""
        sent = [(link.peer, read(link.piece).to(dtype)) for link in self.held if link.piece and link.supplies]
        awaited, wholes = [link for link in self.owned if link.supplies], {}
        for link, part in zip(awaited, self._swap(sent, awaited, dtype, way=0), strict=True):
            if not copy and link.box == link.unit.box:
                wholes[link.unit] = part.to(device).contiguous()
                continue
            if link.unit not in wholes:
                wholes[link.unit] = torch.empty(link.unit.box.sizes, dtype=dtype, device=device)
            wholes[link.unit][link.box.within(link.unit.box)].copy_(part)
        return wholes

    def scatter(self, wholes: Mapping[Unit, Tensor], dtype: torch.dtype) -> Iterable[tuple[Piece, Tensor]]:
        """Sends the owners' results back. Returns each piece that this rank holds, with its part of the result."""
        sent = [(link.peer, wholes[link.unit][link.box.within(link.unit.box)]) for link in self.owned]
        arrived = self._swap(sent, self.held, dtype, way=1)
        watchdog.beat()
        return zip(self.pieces(), arrived, strict=True)

    def _swap(
        self, sent: Sequence[tuple[int, Tensor]], awaited: Sequence[_Link], dtype: torch.dtype, way: int
    ) -> list[Tensor]:
        """Exchanges tensors in one all-to-all. Both lists are sorted by rank. A rank's own tensors are not copied."""
        if self.world is None or not any(ways[way] for ways in self.travels.values()):
            return [tensor for _, tensor in sent]
        rank, device = self.world.rank, self.world.device
        leaving = [(peer, tensor) for peer, tensor in sent if peer != rank]
        coming = [link for link in awaited if link.peer != rank]
        to_each, from_each = [0] * self.world.size, [0] * self.world.size
        for peer, tensor in leaving:
            to_each[peer] += tensor.numel()
        for link in coming:
            from_each[link.peer] += link.box.numel
        packed, arrived = (torch.empty(sum(sizes), dtype=dtype, device=device) for sizes in (to_each, from_each))
        for (_, tensor), place in zip(leaving, packed.split([one.numel() for _, one in leaving]), strict=False):
            place.view(tensor.shape).copy_(tensor)
        dist.all_to_all_single(arrived, packed, from_each, to_each)
        own = (tensor for peer, tensor in sent if peer == rank)
        theirs = iter(arrived.split([link.box.numel for link in coming]))
        return [next(own) if link.peer == rank else next(theirs).view(link.box.sizes) for link in awaited]


class Owners:
    def __init__(
        self,
        shards: Sequence[Shard],
        world: World | None,
        *,
        cost: Callable[[Shape], int] = math.prod,
        by_matrix: bool = False,
        totals: dict[int, int] | None = None,
    ) -> None:
        """Every rank gives a shard of the same tensors, in the same order. `totals` is the work that ranks have
        already, and is added to; without it, rank 0 owns at least one unit."""
        self._shards = {shard.name: shard for shard in shards}
        self._rank = world.rank if world else 0
        self._team = _team(_everyones_regions(shards, world), self._rank)
        parts = self._parts(by_matrix)
        self._rounds: list[Round] = []
        self.names: set[str] = set()
        """The names of the tensors of which this rank owns a unit."""
        totals = {} if totals is None else totals
        work: dict[int, int] = {}
        taken: dict[int, int] = {}
        for unit in sorted(parts, key=lambda unit: -cost(unit.box.sizes)):
            at_home = parts[unit][0].ranks if by_matrix and len(parts[unit]) == 1 else ()
            owner = self._least_busy(work, at_home, totals)
            if not self._rounds or (owner in taken and taken[owner] + unit.box.numel > ROUND_SIZE):
                self._rounds.append(Round(world))
                work, taken = {}, {}
                owner = self._least_busy(work, at_home, totals)
            place = list(self._team).index(owner)
            work[owner] = work.get(owner, 0) + cost(unit.box.sizes)
            totals[place] = totals.get(place, 0) + cost(unit.box.sizes)
            taken[owner] = taken.get(owner, 0) + unit.box.numel
            self._link(unit, owner, parts[unit])
        for one in self._rounds:
            for links in (one.owned, one.held):
                links.sort(key=lambda link: link.peer)

    def rounds(self, tensors: Collection[Tensor]) -> Iterator[Round]:
        """Yields the rounds for the shards in these optimizer tensors, as an engine may update a few at a time."""
        given = set(tensors)
        names = {name for name, shard in self._shards.items() if shard.owner in given}
        return (found for one in self._rounds if (found := one.of(names)).travels)

    def _least_busy(self, work: Mapping[int, int], at_home: Collection[int], totals: Mapping[int, int]) -> int:
        """Picks an owner. `totals` and ties use positions in the team, not ranks, so that all teams choose alike."""
        loads = (
            (work.get(rank, 0), rank not in at_home, totals.get(place, 0), place, rank)
            for place, rank in enumerate(self._team)
        )
        return min(loads)[-1]

    def _parts(self, by_matrix: bool) -> dict[Unit, list[_Part]]:
        parts: dict[Unit, list[_Part]] = defaultdict(list)
        for number, (name, shard) in enumerate(self._shards.items()):
            holders = defaultdict(list)
            for rank, regions in self._team.items():
                holders[regions[number]].append(rank)
            if (count := sum(region.numel for region in holders)) != math.prod(shard.shape):
                raise RunError(f"the engine's shards have {count} of the {math.prod(shard.shape)} elements of {name}")
            for region, ranks in holders.items():
                for position, held in placed_boxes(region, shard.shape):
                    for whole in _units_under(held, shard.shape, by_matrix):
                        if (box := held.overlap(whole)) is not None:
                            parts[Unit(name, whole)].append(_Part(position, held, box, ranks))
        return parts

    def _link(self, unit: Unit, owner: int, parts: Sequence[_Part]) -> None:
        current = self._rounds[-1]
        inward, outward = current.travels.get(unit.name, (False, False))
        if owner == self._rank:
            self.names.add(unit.name)
        for position, held, box, ranks in parts:
            supplier = owner if owner in ranks else ranks[0]
            inward, outward = inward or supplier != owner, outward or ranks != [owner]
            if owner == self._rank:
                current.owned += [_Link(unit, box, rank, rank == supplier) for rank in ranks]
            if self._rank in ranks:
                piece = Piece(self._shards[unit.name], position, held, box)
                current.held.append(_Link(unit, box, owner, self._rank == supplier, piece))
        current.travels[unit.name] = inward, outward


def _units_under(held: Box, shape: Shape, by_matrix: bool) -> list[Box]:
    if not by_matrix or len(shape) != 3:
        return [Box.whole(shape)]
    return [Box((number, 0, 0), (1, *shape[1:])) for number in range(held.offsets[0], held.offsets[0] + held.sizes[0])]


def _everyones_regions(shards: Sequence[Shard], world: World | None) -> list[Regions]:
    if world is None:
        return [tuple(shard.region for shard in shards)]
    return [tuple(map(region_of, theirs)) for theirs in world.gather([astuple(shard.region) for shard in shards])]


def _team(everyones: Sequence[Regions], rank: int) -> dict[int, Regions]:
    """The ranks that share the work with this one, which between them hold up to `MOST_COPIES` whole copies."""
    alike = defaultdict(list)
    for other, regions in enumerate(everyones):
        alike[regions].append(other)
    copies, *others = {len(ranks) for ranks in alike.values()}
    if others:
        return dict(enumerate(everyones))
    size = sharing_copies(copies)
    first = alike[everyones[rank]].index(rank) // size * size
    return {ranks[copy]: regions for copy in range(first, first + size) for regions, ranks in alike.items()}


def sharing_copies(copies: int) -> int:
    return max(size for size in range(1, MOST_COPIES + 1) if copies % size == 0)
