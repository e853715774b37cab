"""Decides which rank writes each slice, so that every element is written once and the ranks share the work.

No rank sees every rank's slices. Each tensor has a coordinator, which hears from its holders and chooses the writers.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainer_core.errors import RunError
from trainer_core.model.weights.slices import WEIGHT, Region, Shape, Slice, places_by_size
from trainer_core.parallel.world import World, exchange, first_given
from trainer_core.run.checkpoints.pieces import as_runs, region_from_json, region_to_json, with_files

Tensors = dict[str, dict[str, Any]]
Holders = dict[tuple[str, str, Region], dict[int, int]]
"""Maps a slice's name, kind and region to the ranks that hold it, and each rank to its index for that slice."""


@dataclass(frozen=True)
class Division:
    basis: object
    """What this rank's slices were. The division holds for as long as every rank's stay the same."""
    own: dict[str, int]
    """The indices of the slices that this rank writes, by their keys in its file."""
    copied: dict[int, int]
    """The coordinator of each of this rank's slices that another rank holds too, by the slice's index."""
    shared: Holders
    """The slices that this rank coordinates and that several ranks hold."""
    tensors: Tensors
    """On rank 0, the manifest's `tensors`, with ranks in place of files."""

    def in_files(self, mark: str) -> Tensors:
        return {
            name: {
                kind: entry | {"pieces": [with_files(piece, mark) for piece in entry["pieces"]]}
                for kind, entry in kinds.items()
            }
            for name, kinds in self.tensors.items()
        }


def divide(
    slices: Sequence[Slice], shapes: Mapping[str, Shape], world: World, apart: bool, earlier: Division | None = None
) -> Division:
    """Call it on every rank. With `apart`, every rank writes its own copy of a slice, and readers get the lowest's."""
    basis = shapes, [(part.name, part.kind, part.shape, part.region, part.tensor.dtype) for part in slices]
    if earlier and not world.max([basis != earlier.basis])[0]:
        return earlier
    places, offers, keys, faults = places_by_size(shapes), defaultdict(list), list[str](), []
    met = Counter[tuple[str, str]]()
    for index, part in enumerate(slices):
        keys.append(f"{part.name}:{part.kind}:{met[part.name, part.kind]}")
        met[part.name, part.kind] += 1
        if part.name in places:
            offers[places[part.name] % world.size].append(offer_of(part, index, keys[-1]))
        else:
            faults.append(f"the engine's state has {part.name}, which is not among the model's names")
    coordinated = {name: shapes[name] for name, place in places.items() if place % world.size == world.rank}
    tensors, holders, replies = coordinate(exchange(world, offers), coordinated, places, apart, faults)
    if fault := first_given(world, faults[0] if faults else None):
        raise RunError(fault)
    own, copied = list[int](), dict[int, int]()
    for coordinator, (written, also_held) in exchange(world, replies).items():
        own += written
        copied |= dict.fromkeys(also_held, coordinator)
    found = {name: kinds for theirs in exchange(world, {0: tensors}).values() for name, kinds in theirs.items()}
    shared = {key: ranks for key, ranks in holders.items() if len(ranks) > 1}
    everything = {name: found[name] for name in shapes} if found else {}
    return Division(basis, {keys[index]: index for index in sorted(own)}, copied, shared, everything)


def offer_of(part: Slice, index: int, key: str) -> tuple[Any, ...]:
    return index, key, part.shape, str(part.tensor.dtype).removeprefix("torch."), region_to_json(part.region)


def coordinate(
    offers: Mapping[int, Any], shapes: Mapping[str, Shape], places: Mapping[str, int], apart: bool, faults: list[str]
) -> tuple[Tensors, Holders, dict[int, tuple[list[int], list[int]]]]:
    """Returns the entries and holders of the tensors in `shapes`, and each rank's slices to write and to compare."""
    tensors: Tensors = {name: {} for name in shapes}
    holders: Holders = defaultdict(dict)
    keys = {}
    for rank, offered in offers.items():
        for index, key, shape, dtype, stored_region in offered:
            name, kind, _ = key.rsplit(":", 2)
            tensors[name].setdefault(kind, {"shape": shape, "dtype": dtype, "pieces": []})
            if (region := region_from_json(stored_region)).numel:
                holders[name, kind, region][rank], keys[rank, index] = index, key
    replies: dict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    written, counts = defaultdict(list), Counter[tuple[str, str]]()
    for (name, kind, region), ranks in holders.items():
        turn = places[name] * len(tensors[name]) + sorted(tensors[name]).index(kind)
        writer, *others = ranks if apart else [list(ranks)[turn % len(ranks)]]
        counts[name, kind] += region.numel
        for rank in (writer, *others):
            replies[rank][0].append(ranks[rank])
        for rank in ranks if len(ranks) > 1 and not apart else ():
            replies[rank][1].append(ranks[rank])
        if others:
            (piece,) = as_runs([(region, writer, keys[writer, ranks[writer]])])
            tensors[name][kind]["pieces"].append(piece | {"copies": others})
        else:
            written[name, kind].append((region, writer, keys[writer, ranks[writer]]))
    for name, kinds in tensors.items():
        if WEIGHT not in kinds or tuple(kinds[WEIGHT]["shape"]) != shapes[name]:
            faults.append(f"the engine's state lacks the weight {name} of shape {list(shapes[name])}")
        for kind, entry in kinds.items():
            entry["pieces"] += as_runs(written[name, kind])
            if (held := counts[name, kind]) != (size := math.prod(entry["shape"])):
                faults.append(f"the engine's state has {held} of the {size} elements of {name}'s {kind}")
    return tensors, {} if apart else holders, replies
