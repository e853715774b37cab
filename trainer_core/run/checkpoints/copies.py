"""Finds the slices that several ranks hold, and checks that their copies agree."""

import math
from collections.abc import Collection, Mapping, Sequence

import torch
from torch.nn import functional

from trainer_core.errors import RunError
from trainer_core.model.weights.slices import Region, Slice
from trainer_core.parallel.world import World

Holders = Mapping[tuple[str, str, Region], Mapping[int, int]]
"""Maps a slice's name, kind and region to the ranks that hold it, and each rank to its index for that slice."""

# Copies that get the same gradient still round apart on unlike processors, or with kernels that are not repeatable.
_ROUNDING = 1e-4
_SUMS = 7
_COLUMNS = 146 * _SUMS  # adding wide rows is fast


def refuse_differing_copies(
    slices: Sequence[Slice], holders: Holders, plugin_names: Collection[str], world: World
) -> None:
    """Raises if the ranks' copies of a slice differ, since a checkpoint stores only one. Call it on every rank."""
    shared = {key: ranks for key, ranks in holders.items() if len(ranks) > 1}
    if not shared:
        return
    own = {ranks[world.rank] for ranks in shared.values() if world.rank in ranks}
    checksums = world.gather({index: _checksum(slices[index].tensor) for index in own})
    # The model's come first, since a plugin's tensors may only follow them.
    for name, kind, region in sorted(shared, key=lambda key: key[0] in plugin_names):
        found = {rank: checksums[rank][str(index)] for rank, index in shared[name, kind, region].items()}
        first = min(found)
        allowed, sums = found[first]
        for rank, (_, theirs) in found.items():
            if math.dist(sums, theirs) > allowed:
                raise RunError(_explanation(name, kind, name in plugin_names, f"ranks {first} and {rank}"))


def _checksum(tensor: torch.Tensor) -> tuple[float, list[float]]:
    """Returns a tolerance and a few sums by which to compare copies. It reads the tensor once, in place."""
    values = tensor.detach().reshape(-1)
    dtype = torch.float32 if values.is_floating_point() and values.itemsize <= 4 else torch.float64
    rows, rest = divmod(len(values), _COLUMNS)
    body, tail = values.split([rows * _COLUMNS, rest])
    columns = body.view(rows, _COLUMNS).sum(0, dtype=dtype) + functional.pad(tail.to(dtype), (0, _COLUMNS - rest))
    columns = columns.cpu().double().nan_to_num(0.0, 0.0, 0.0)
    allowed = _ROUNDING * columns.norm().item() if values.is_floating_point() else 0.0
    return allowed, columns.view(-1, _SUMS).sum(0).tolist()


def _explanation(name: str, kind: str, is_a_plugins: bool, ranks: str) -> str:
    if is_a_plugins:
        owner, key, tensor = name.split("/", 2)
        within = f", in {tensor}" if tensor else ""
        return (
            f"{owner}: state_dict()[{key!r}] differs between {ranks}{within}, and a checkpoint holds one copy. "
            "Combine the ranks' values, or save each rank's part as a slice with a region of its own"
        )
    return (
        f"the {kind} of {name} differs between {ranks}, and a checkpoint holds one copy. If the backend's replicas "
        "are meant to differ, as in local SGD, return True from its `replicas_differ`. Otherwise run the conformance "
        "kit on it, and check that no plugin changes the weights or gradients of one rank"
    )
