"""A hash of all the weights, which does not depend on how they are sharded, and changes if one bit differs.

It is the sum, modulo 2^64, of each element's bits times an odd number derived from its tensor's name and its index.
Stored runs hold fingerprints, so this must never change.
"""

import hashlib
from collections.abc import Collection, Iterable
from functools import cache

import numpy as np
import torch

from trainer_core.errors import RunError
from trainer_core.model.weights.slices import Box, Slice
from trainer_core.parallel.world import World
from trainer_core.plugins.backend import Engine

_BLOCK = 1 << 16


class Fingerprinter:
    def __init__(self, engine: Engine, world: World, saved: Collection[str], trained: Collection[str]) -> None:
        self._engine, self._world, self._trained = engine, world, set(trained)
        self._frozen = self._sum_over(set(saved) - self._trained)

    def __call__(self) -> str:
        """Returns the fingerprint of the current weights. All ranks must call it together."""
        return f"{(self._frozen + self._sum_over(self._trained)) % 2**64:016x}"

    def _sum_over(self, names: Collection[str]) -> int:
        own = sums_of(part for part in self._engine.weights() if part.name in names and part.region.numel)
        # Ranks that hold the same piece count once, unless they disagree.
        return sum(value for _, value in {piece for theirs in self._world.gather(own) for piece in theirs.items()})


def sums_of(parts: Iterable[Slice]) -> dict[str, int]:
    keys, sums = [], []
    for part in parts:
        keys.append(f"{part.name} {part.region}")
        sums.append(_sum(part.name, _first_place(part), part.tensor.detach().reshape(-1)))
    return dict(zip(keys, torch.stack(sums).tolist() if sums else [], strict=True))


def _first_place(part: Slice) -> int:
    if not isinstance(box := part.region, Box):
        return box.start
    if box.sizes[1:] != part.shape[1:]:
        raise RunError(f"an exact run cannot fingerprint {part.name}, since it is not sharded by its first dimension")
    return box.offsets[0] * (box.numel // box.sizes[0]) if box.sizes else 0


def _sum(name: str, place: int, values: torch.Tensor) -> torch.Tensor:
    """An element's factor is that of its place in a block, times that of the block."""
    salt = int.from_bytes(hashlib.sha256(name.encode()).digest()[:7], "little")
    within, stop, sums = _within_block(values.device), place + len(values), []
    bits = values.view(torch.int32 if values.itemsize == 4 else torch.int16)
    at = place
    while at < stop:
        offset = at % _BLOCK
        blocks = 1 if offset else max(min((stop - at) // _BLOCK, 1 if values.is_cpu else 256), 1)
        width = min(_BLOCK - offset, stop - at)
        chunk = bits[at - place : at - place + blocks * width].view(blocks, width)
        sums.append(chunk.long().mul_(within[offset : offset + width]).sum(1))
        at += blocks * width
    factors = _odd_numbers(salt + place // _BLOCK, sum(map(len, sums)))
    return torch.cat(sums).mul_(factors.to(values.device, non_blocking=True)).sum()


@cache
def _within_block(device: torch.device) -> torch.Tensor:
    return _odd_numbers(0, _BLOCK).to(device, non_blocking=True)


def _odd_numbers(first: int, count: int) -> torch.Tensor:
    """SplitMix64's outputs for these counters."""
    mixed = (np.arange(count, dtype=np.uint64) + np.uint64(first + 1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return torch.from_numpy((mixed | np.uint64(1)).view(np.int64))
