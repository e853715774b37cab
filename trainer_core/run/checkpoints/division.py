"""Decides which rank writes each slice, so that every element is written once and the ranks share the work."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from trainer_core.errors import RunError
from trainer_core.model.weights.slices import WEIGHT, Region, Shape, Slice
from trainer_core.parallel.world import World
from trainer_core.run.checkpoints.copies import Holders
from trainer_core.run.checkpoints.manifest import region_from_json, region_to_json

Tensors = dict[str, dict[str, Any]]


def file_of(rank: int, mark: str = "") -> str:
    return f"rank-{rank:05d}{mark}.safetensors"


def survey(slices: Sequence[Slice], world: World) -> tuple[Holders, Tensors]:
    """Returns which ranks hold each slice, and each full tensor's `shape` and `dtype`. Call it on every rank."""
    offers = [
        (part.name, part.kind, part.shape, str(part.tensor.dtype).removeprefix("torch."), region_to_json(part.region))
        for part in slices
    ]
    tensors: Tensors = defaultdict(dict)
    holders: dict[tuple[str, str, Region], dict[int, int]] = defaultdict(dict)
    for rank, offered in enumerate(world.gather(offers)):
        for index, (name, kind, shape, dtype, stored_region) in enumerate(offered):
            tensors[name].setdefault(kind, {"shape": shape, "dtype": dtype})
            if (region := region_from_json(stored_region)).numel:
                holders[name, kind, region][rank] = index
    return holders, tensors


def divide(
    holders: Holders, held: Tensors, shapes: Mapping[str, Shape], world: World, mark: str, apart: bool
) -> tuple[dict[str, int], Tensors]:
    """The indices of the slices that this rank writes, by their keys in its file, and the manifest's `tensors`.

    With `apart`, every rank writes its own copy of a slice, and the lowest rank's is the one that readers get."""
    tensors: Tensors = {name: {} for name in shapes}
    for name, kinds in held.items():
        if name not in tensors:
            raise RunError(f"the engine's state has {name}, which is not among the model's names")
        tensors[name] = {kind: entry | {"pieces": []} for kind, entry in kinds.items()}
    own, loads = {}, [0] * world.size
    # What only one rank holds is placed first, and then the largest.
    for (name, kind, region), ranks in sorted(holders.items(), key=lambda item: (len(item[1]), -item[0][2].numel)):
        writer, *others = ranks if apart else [min(ranks, key=loads.__getitem__)]
        loads[writer] += region.numel
        pieces = tensors[name][kind]["pieces"]
        key = f"{name}:{kind}:{len(pieces)}"
        pieces.append({"file": file_of(writer, mark), "key": key, **region_to_json(region)})
        if others:
            pieces[-1]["copies"] = {str(rank): file_of(rank, mark) for rank in others}
        if world.rank in (writer, *others):
            own[key] = ranks[world.rank]
    _check_complete(tensors, shapes)
    return own, tensors


def _check_complete(tensors: Mapping[str, Mapping[str, Any]], shapes: Mapping[str, Shape]) -> None:
    for name, kinds in tensors.items():
        if WEIGHT not in kinds or tuple(kinds[WEIGHT]["shape"]) != shapes[name]:
            raise RunError(f"the engine's state lacks the weight {name} of shape {list(shapes[name])}")
        for kind, entry in kinds.items():
            held, size = sum(region_from_json(piece).numel for piece in entry["pieces"]), math.prod(entry["shape"])
            if held != size:
                raise RunError(f"the engine's state has {held} of the {size} elements of {name}'s {kind}")
