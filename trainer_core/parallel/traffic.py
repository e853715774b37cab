"""The bytes that collectives move, for `trainer plan`."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Traffic:
    """The bytes that one device sends, by the kind of link. Add two with `+`, and repeat one with `*`."""

    within_node: float = 0.0
    """The bytes sent to other devices of the same node."""
    between_nodes: float = 0.0
    """The bytes sent to other nodes."""

    def __add__(self, other: Traffic) -> Traffic:
        return Traffic(self.within_node + other.within_node, self.between_nodes + other.between_nodes)

    def __mul__(self, times: float) -> Traffic:
        return Traffic(self.within_node * times, self.between_nodes * times)

    @classmethod
    def ring(cls, size: float, ranks: int, per_node: int, stride: int = 1) -> Traffic:
        """Returns the traffic of an all-gather or reduce-scatter of `size` bytes in all. An all-reduce is two of them.

        The group has `ranks` members that are `stride` ranks apart. Its data leaves each node once, and the node's
        members share that work.
        """
        sent, local = size * (ranks - 1) / ranks, _on_one_node(ranks, per_node, stride)
        leaving = sent / local if local < ranks else 0.0
        return cls(sent - leaving, leaving)

    @classmethod
    def all_to_all(cls, size: float, ranks: int, per_node: int, stride: int = 1) -> Traffic:
        """Returns the traffic of an all-to-all in which each member divides `size` bytes evenly among the group."""
        local = _on_one_node(ranks, per_node, stride)
        return cls(size * (local - 1) / ranks, size * (ranks - local) / ranks)


def _on_one_node(ranks: int, per_node: int, stride: int) -> int:
    return min(ranks, math.ceil(per_node / stride))
