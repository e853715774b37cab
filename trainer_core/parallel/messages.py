"""Collectives between the ranks' hosts, over a gloo group.

gloo's own gather and reduction pass through every rank in turn. Those here that a step or a save waits for take a time
that grows only with the logarithm of the number of ranks.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def reduced(own: Tensor, combine: Callable[[Tensor, Tensor], Tensor], group: Any) -> Tensor:
    """Combines all ranks' tensors by recursive doubling. If `combine` commutes, every rank gets the same bits."""
    rank, size, theirs = group.rank(), group.size(), torch.empty_like(own)
    doubling = 1 << size.bit_length() - 1
    if rank >= doubling:  # a partner stands in for each rank past a power of two
        dist.send(own, rank - doubling, group)
        dist.recv(theirs, rank - doubling, group)
        return theirs
    if has_partner := rank + doubling < size:
        dist.recv(theirs, rank + doubling, group)
        own = combine(own, theirs)
    for level in range(size.bit_length() - 1):
        sending: Any = dist.isend(own, rank ^ 1 << level, group)
        dist.recv(theirs, rank ^ 1 << level, group)
        sending.wait()
        own = combine(own, theirs)
    if has_partner:
        dist.send(own, rank + doubling, group)
    return own


def exchanged(values: Mapping[int, Any], group: Any) -> dict[int, Any]:
    """Sends each value to its rank as JSON, and returns those that came, by their senders in order."""
    texts = {rank: json.dumps(values[rank]).encode() for rank in sorted(values)}
    if group is None:
        return {rank: json.loads(text) for rank, text in texts.items()}
    sent = torch.tensor([len(texts.get(rank, b"")) for rank in range(group.size())])
    dist.all_to_all_single(coming := torch.empty_like(sent), sent, group=group)
    sizes, arrived = coming.tolist(), torch.empty(int(coming.sum()), dtype=torch.uint8)
    dist.all_to_all_single(arrived, as_tensor(b"".join(texts.values())), sizes, sent.tolist(), group=group)
    return {rank: from_tensor(part) for rank, part in enumerate(arrived.split(sizes)) if sizes[rank]}


def as_tensor(text: bytes) -> Tensor:
    return torch.frombuffer(bytearray(text), dtype=torch.uint8) if text else torch.empty(0, dtype=torch.uint8)


def from_tensor(text: Tensor) -> Any:
    return json.loads(text.numpy().tobytes())
