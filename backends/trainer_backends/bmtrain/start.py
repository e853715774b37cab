"""Starts BMTrain in a world that has already met, and undoes its side effects."""

import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from trainer_backends.bmtrain import host
from trainer_backends.bmtrain.kernels import choose_kernels
from trainer_backends.bmtrain.library import bmt
from trainer_core import api

_worlds: list[api.World] = []


def _meet(url: str, **_: Any) -> Iterator[tuple[dist.Store, int, int]]:
    world = _worlds.pop()
    yield world.store, world.rank, world.size


dist.register_rendezvous_handler("envtrainer", _meet)
bmt.init.print_dict = lambda *_: None  # a banner from each rank


def start(world: api.World) -> str:
    """Returns a few words on which kernels are in use."""
    host.use(world.device.type)
    store: Any = world.store
    environment, cores, timeout = dict(os.environ), os.sched_getaffinity(0), store.timeout
    threads, cudnn = torch.get_num_threads(), torch.backends.cudnn.enabled
    os.environ.update(RANK=str(world.rank), WORLD_SIZE=str(world.size), LOCAL_WORLD_SIZE=str(world.local_size))
    os.environ.update(LOCAL_RANK=str(world.local_rank if world.device.index is None else world.device.index))
    _worlds.append(world)
    try:
        bmt.init_distributed("envtrainer://")
    finally:
        os.environ.clear()
        os.environ.update(environment)
        os.sched_setaffinity(0, cores)
        store.set_timeout(timeout)
        torch.set_num_threads(threads)
        torch.backends.cudnn.enabled = cudnn
    return choose_kernels(world.device)
