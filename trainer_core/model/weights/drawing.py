"""Fills the ranks' slices of fresh weights. One rank draws each tensor, and sends the others their parts."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple
from typing import Any

import torch
import torch.distributed as dist

from trainer_core.launch import watchdog
from trainer_core.model.weights.slices import Shape, Slice, cut, places_by_size, region_of
from trainer_core.parallel.world import World, exchange, host_group


def fill_drawn(
    slices: Sequence[Slice], shapes: Mapping[str, Shape], draw: Callable[[str], torch.Tensor], world: World
) -> None:
    """`shapes` has all the tensors that are drawn. Every rank calls this together, with its slices of any of them."""
    places, group = places_by_size(shapes), host_group(world)
    requests, awaited = defaultdict(list), defaultdict(list)
    for part in slices:
        turn, drawer = divmod(places[part.name], world.size)
        requests[drawer].append((part.name, astuple(part.region)))
        awaited[turn].append((drawer, part))
    wanted: dict[int, list[Any]] = defaultdict(list)
    for rank, asked in exchange(world, requests).items():
        for name, region in asked:
            wanted[places[name] // world.size].append((rank, name, region_of(region)))
    for turn in sorted(wanted.keys() | awaited.keys()):
        whole = draw(wanted[turn][0][1]) if wanted[turn] else torch.empty(0)
        regions = {region for rank, _, region in wanted[turn] if rank != world.rank}
        parts = {region: cut(whole, region).float().contiguous() for region in regions}
        sending: list[Any] = [
            dist.isend(parts[region], rank, group) for rank, _, region in wanted[turn] if rank != world.rank
        ]
        # Each rank begins with another drawer, so that all of them send at once.
        for drawer, part in sorted(awaited[turn], key=lambda pair: (pair[0] - world.rank) % world.size):
            if drawer == world.rank:
                values = cut(whole, part.region)
            else:
                dist.recv(values := torch.empty(part.region.numel), drawer, group)
            part.tensor.copy_(values.reshape(part.tensor.shape))
            watchdog.beat()
        for one in sending:
            one.wait()
            watchdog.beat()
