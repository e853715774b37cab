"""Runs some work on every rank, by whichever way the topology calls for."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch.distributed as dist

from indexed_data.streams import tell
from trainer_core.errors import RankFailure
from trainer_core.launch import network, watchdog
from trainer_core.launch.cores import share_cores
from trainer_core.launch.node import run_node
from trainer_core.launch.signals import catching_signals
from trainer_core.launch.supervisor import supervise
from trainer_core.launch.topology import Topology
from trainer_core.launch.worker import Assignment
from trainer_core.parallel.world import NO_TIMEOUT, RankInfo, joined


def launch(assignment: Assignment, topology: Topology, nproc: int) -> Any:
    if topology.given_rank is not None:
        return _as_given_rank(assignment, topology.given_rank, topology.is_address_named)
    if topology.nnodes > 1:
        return run_node(assignment, topology, nproc, {})
    settings = network.interface_settings(network.LOOPBACK)
    if nproc == 1 and not topology.max_restarts:
        # In the calling process, so that breakpoint() works.
        with _variables(settings):
            return _here(assignment, RankInfo(), dist.HashStore())
    for restart in count(1):
        store = network.host_store(network.LOOPBACK)
        try:
            return supervise(assignment, network.Meeting(network.LOOPBACK, store.port, 0, nproc, settings), nproc)
        except RankFailure as failure:
            if restart > topology.max_restarts:
                raise
            tell(f"error: {failure}\nRestart {restart} of {topology.max_restarts}.")
        finally:
            del store


def _here(assignment: Assignment, info: RankInfo, store: dist.Store) -> Any:
    signals = catching_signals(at_terminal=info.size == 1, enabled=assignment.saves_on_signal)
    unset = {name: value for name, value in info.variables.items() if name not in os.environ}
    with signals as flag, _variables(unset), joined(info, store, assignment.device) as world:
        return assignment.work(world, flag)


def _as_given_rank(assignment: Assignment, given: Mapping[str, str], is_address_named: bool) -> Any:
    info = RankInfo(*(int(given[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")))
    host, port = given["MASTER_ADDR"], int(given["MASTER_PORT"])
    one_node = info.size == info.local_size
    share_cores(info.local_size)
    store: dist.Store
    if dist.is_initialized():
        store = dist.distributed_c10d._get_default_store()
    elif given.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        store = network.reach_store(host, port, assignment.hang_seconds)
    elif info.rank == 0:
        store = network.host_store(
            network.LOOPBACK if one_node else network.interface_for(host, is_address_named), port
        )
    else:
        store = network.reach_store(network.LOOPBACK if one_node else host, port, assignment.hang_seconds)
    # torchrun keeps its store from one restart to the next.
    store = dist.PrefixStore(f"envtrainer/{given.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    store.set_timeout(NO_TIMEOUT)
    if info.size > 1:
        watchdog.start(assignment.hang_seconds, 2)
    try:
        peer = network.LOOPBACK if one_node else host
        if info.rank == info.size - 1:
            store.set("last address", network.own_address(peer))
        if network.is_loopback(network.own_address(peer)):
            peer = store.get("last address").decode()
        with _variables(network.interface_settings(peer)):
            return _here(assignment, info, store)
    finally:
        watchdog.stop()


@contextmanager
def _variables(unset: Mapping[str, str]) -> Iterator[None]:
    os.environ.update(unset)
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)
