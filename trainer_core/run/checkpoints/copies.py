"""Checks that the copies of a slice agree, where several ranks hold it."""

import math
from collections.abc import Collection, Iterator, Sequence

import torch
from torch.nn import functional

from trainer_core.errors import RunError
from trainer_core.model.weights.slices import Slice
from trainer_core.parallel.world import World, exchange, first_given
from trainer_core.run.checkpoints.division import Division

Checksums = dict[int, dict[int, tuple[float, list[float]]]]
"""By a slice's coordinator, and then by its index."""

# Copies that get the same gradient still round apart on unlike processors, or with kernels that are not repeatable.
_ROUNDING = 1e-4
_SUMS = 7
_COLUMNS = 146 * _SUMS  # adding wide rows is fast


def checksums_of(slices: Sequence[Slice], division: Division) -> Checksums:
    found: Checksums = {}
    for index, coordinator in division.copied.items():
        found.setdefault(coordinator, {})[index] = _checksum(slices[index].tensor)
    return found


def refuse_differing_copies(own: Checksums, division: Division, plugin_names: Collection[str], world: World) -> None:
    """Raises if the ranks' copies of a slice differ, since a checkpoint stores only one. Call it on every rank."""
    checksums = exchange(world, own)

    def faults() -> Iterator[tuple[int, str]]:
        for (name, kind, _), ranks in division.shared.items():
            (first, (allowed, sums)), *others = ((rank, checksums[rank][str(at)]) for rank, at in ranks.items())
            if rank := next((rank for rank, (_, theirs) in others if math.dist(sums, theirs) > allowed), None):
                yield ranks[first], _explanation(name, kind, name in plugin_names, f"ranks {first} and {rank}")

    # The earliest slice is named. The model's come first, and a plugin's tensors may only follow them.
    index, fault = min(faults(), default=(math.inf, None))
    is_earliest = -world.max([-index])[0] == index
    if fault := first_given(world, fault if is_earliest else None):
        raise RunError(fault)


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
