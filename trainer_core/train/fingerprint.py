"""A hash of all the weights, which does not depend on how they are sharded, and changes if one bit differs.

It is the sum, modulo 2^64, of each element's bits times an odd number derived from its tensor's name and its index.
Stored runs hold fingerprints, so this must never change.
"""

import hashlib
import math
from collections.abc import Collection, Iterator
from fractions import Fraction
from functools import cache

import numpy as np
import torch

from trainer_core.model.weights.slices import Box, Slice
from trainer_core.parallel.world import World, exact_sums
from trainer_core.plugins.backend import Engine

_BLOCK = 1 << 16


class Fingerprinter:
    def __init__(self, engine: Engine, world: World, saved: Collection[str], trained: Collection[str]) -> None:
        self._engine, self._world, self._trained = engine, world, set(trained)
        held = dict.fromkeys(sorted({*saved, *trained}), 0)
        for part in self._parts(held):
            held[part.name] += part.region.numel
        self._held = dict(zip(held, map(int, world.sum(list(held.values()))), strict=True))
        """How many elements of each tensor the ranks hold together, with their copies."""
        self._frozen = self._sum_over(set(saved) - self._trained)

    def __call__(self) -> str:
        """Returns the fingerprint of the current weights. All ranks must call it together."""
        return f"{(self._frozen + self._sum_over(self._trained)) % 2**64:016x}"

    def _parts(self, names: Collection[str]) -> Iterator[Slice]:
        return (part for part in self._engine.weights() if part.name in names and part.region.numel)

    def _sum_over(self, names: Collection[str]) -> int:
        # The copies of a piece are averaged, so they count once, and one that differs changes the result.
        found = [(Fraction(math.prod(one.shape), self._held[one.name]), sum_of(one)) for one in self._parts(names)]
        sums = torch.stack([total for _, total in found]).tolist() if found else []
        own = sum((share * total for (share, _), total in zip(found, sums, strict=True)), Fraction())
        return round(exact_sums(self._world, [own])[0])


def sum_of(part: Slice) -> torch.Tensor:
    """An element's factor is that of its place in a block of the flattened tensor, times that of the block."""
    salt = int.from_bytes(hashlib.sha256(part.name.encode()).digest()[:7], "little")
    bits = part.tensor.detach().reshape(-1).view(torch.int32 if part.tensor.itemsize == 4 else torch.int16)
    if not isinstance(box := part.region, Box):
        return _sum_of_range(salt, box.start, bits)
    if box.sizes[1:] == part.shape[1:]:
        return _sum_of_range(salt, box.offsets[0] * (box.numel // box.sizes[0]) if box.sizes else 0, bits)
    return _sum_of_box(salt, box, part.shape, bits)


def _sum_of_box(salt: int, box: Box, shape: tuple[int, ...], bits: torch.Tensor) -> torch.Tensor:
    """For a piece that is not a range of the flattened tensor. Looking each factor up takes longer."""
    factors = _odd_numbers(salt, -(-math.prod(shape) // _BLOCK)).to(bits.device, non_blocking=True)
    within, sums = _within_block(bits.device), []
    for start in range(0, len(bits), 64 * _BLOCK):
        chunk = bits[start : start + 64 * _BLOCK]
        rest, places, stride = torch.arange(start, start + len(chunk), device=bits.device), torch.tensor(0), 1
        for offset, size, whole in zip(box.offsets[::-1], box.sizes[::-1], shape[::-1], strict=True):
            rest, places, stride = rest // size, places + (rest % size + offset) * stride, stride * whole
        sums.append(chunk.long().mul_(within[places % _BLOCK]).mul_(factors[places // _BLOCK]).sum())
    return torch.stack(sums).sum()


def _sum_of_range(salt: int, place: int, bits: torch.Tensor) -> torch.Tensor:
    within, stop, sums = _within_block(bits.device), place + len(bits), []
    at = place
    while at < stop:
        offset = at % _BLOCK
        blocks = 1 if offset else max(min((stop - at) // _BLOCK, 1 if bits.is_cpu else 256), 1)
        width = min(_BLOCK - offset, stop - at)
        chunk = bits[at - place : at - place + blocks * width].view(blocks, width)
        sums.append(chunk.long().mul_(within[offset : offset + width]).sum(1))
        at += blocks * width
    factors = _odd_numbers(salt + place // _BLOCK, sum(map(len, sums)))
    return torch.cat(sums).mul_(factors.to(bits.device, non_blocking=True)).sum()


@cache
def _within_block(device: torch.device) -> torch.Tensor:
    return _odd_numbers(0, _BLOCK).to(device, non_blocking=True)


def _odd_numbers(first: int, count: int) -> torch.Tensor:
    """SplitMix64's outputs for these counters."""
    mixed = (np.arange(count, dtype=np.uint64) + np.uint64(first + 1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return torch.from_numpy((mixed | np.uint64(1)).view(np.int64))
