"""One attempt of a job on several nodes. Node 0 hosts a new store for each, so any node may die and return."""

import json
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from indexed_data.streams import tell
from trainer_core.errors import RunError, UserError
from trainer_core.launch import network
from trainer_core.launch.supervisor import RankFailure
from trainer_core.launch.topology import Topology

_SILENCE = 60.0
_ELASTIC_SILENCE = 15.0  # shorter, because a false alarm only makes the nodes regroup
_PAUSE = 0.1


@dataclass
class Cluster:
    topology: Topology
    store: Any
    _heard: tuple[int, float] = field(default_factory=lambda: (-1, time.monotonic()))
    _asked_at: float = 0.0

    def trouble(self) -> str | None:
        """Send this node's heartbeat, and return why the job has failed, if it has. Each node watches the next one."""
        if (now := time.monotonic()) - self._asked_at < 1:
            return None
        self._asked_at = now
        node = self.topology.node_rank
        neighbour = (node + 1) % self.topology.nnodes
        try:
            self.store.add(f"beats/{node}", 1)
            if self.store.check(["failure"]):
                return str(json.loads(self.store.get("failure"))["message"])
            if (beats := self.store.add(f"beats/{neighbour}", 0)) != self._heard[0]:
                self._heard = (beats, now)
            elif now - self._heard[1] > _silence(self.topology) and not self.store.check([f"left/{neighbour}"]):
                return f"node {neighbour} has been silent for {_silence(self.topology):g} s"
        except dist.DistError:
            return "node 0 is gone"
        return None

    def leave(self, error: Exception | None) -> Exception | None:
        """Report that this node is leaving, and return the job's first error from any node."""
        node = self.topology.node_rank
        with suppress(dist.DistError):
            if error is not None:
                own = json.dumps({"node": node, "kind": type(error).__name__, "message": f"node {node}: {error}"})
                first = json.loads(self.store.compare_set("failure", "", own))
                if first["node"] != node and isinstance(error, RankFailure):
                    kinds = {"UserError": UserError, "RunError": RunError}
                    error = kinds.get(first["kind"], RankFailure)(first["message"])
            self.store.set(f"left/{node}", "")
            # The store closes when node 0 exits, so the others get a moment to read it.
            deadline = time.monotonic() + (
                (0.3 if self.topology.most_nodes else 3) if error else _silence(self.topology)
            )
            everyone = [f"left/{other}" for other in range(self.topology.nnodes)]
            while node == 0 and time.monotonic() < deadline and not self.store.check(everyone):
                time.sleep(_PAUSE)
        return error


@contextmanager
def gathered(topology: Topology, nproc: int, digest: str, patience: float) -> Iterator[tuple[network.Meeting, Cluster]]:
    """Wait for every node. `digest` is a hash of the settings that they must agree on."""
    assert topology.rendezvous is not None
    host, port = topology.rendezvous
    if topology.most_nodes:
        patience = _ELASTIC_SILENCE
    else:
        tell(f"Node {topology.node_rank}: waiting for all {topology.nnodes} nodes at {host}:{port}")
    cluster, nodes = _meet(topology, {"nproc": nproc, "digest": digest}, time.monotonic() + patience)
    error: Exception | None = None
    try:
        if other := next((number for number, node in enumerate(nodes) if node["digest"] != nodes[0]["digest"]), None):
            raise UserError(f"nodes 0 and {other} have different recipes or node counts; give them the same command")
        counts = [node["nproc"] for node in nodes]
        # Node 0's own name may resolve to loopback there, so it looks towards node 1.
        settings = network.interface_settings(host if topology.node_rank else nodes[1]["address"])
        yield network.Meeting(host, port, sum(counts[: topology.node_rank]), sum(counts), settings), cluster
    except (UserError, RunError) as caught:
        error = caught
    finally:
        error = cluster.leave(error)
        cluster.store = None  # frees the port, though a traceback may keep `cluster`
    if error is not None:
        raise error


def _meet(topology: Topology, own: dict[str, Any], deadline: float) -> tuple[Cluster, list[dict[str, Any]]]:
    assert topology.rendezvous is not None
    host, port = topology.rendezvous
    keys = [f"node/{node}" for node in range(topology.nnodes)]
    missing = [0]
    while time.monotonic() < deadline:
        with suppress(dist.DistError, OSError):
            store = _open_store(topology)
            # A seat that is taken belongs to an earlier attempt, which is about to notice that it has failed.
            if store.add(f"seat/{topology.node_rank}", 1) == 1:
                address = network.own_address(host) if topology.node_rank else host
                store.set(keys[topology.node_rank], json.dumps(own | {"address": address}))
                while missing := [node for node, key in enumerate(keys) if not store.check([key])]:
                    if time.monotonic() > deadline:
                        break
                    time.sleep(_PAUSE)
                else:
                    return Cluster(topology, store), [json.loads(store.get(key)) for key in keys]
        time.sleep(_PAUSE)
    if topology.most_nodes:
        raise RankFailure(
            f"node {missing[0]} did not join at {host}:{port}; if other nodes cannot reach that address, "
            "set --rendezvous HOST:PORT on each node to its own address"
        )
    raise RunError(
        f"node {missing[0]} did not join at {host}:{port} within train.hang_timeout; "
        "check that it runs, that each node has its own --node-rank, and that the port is open"
    )


def _open_store(topology: Topology) -> Any:
    assert topology.rendezvous is not None
    host, port = topology.rendezvous
    if topology.node_rank:
        socket.create_connection((host, port), timeout=5).close()  # torch's own retries fill the screen
        return network.reach_store(host, port, _silence(topology))
    try:
        return network.host_store(host if network.is_loopback(host) else "", port)
    except OSError as error:
        raise UserError(f"cannot listen on port {port}: {error.strerror}; give --rendezvous another port") from None


def _silence(topology: Topology) -> float:
    return _ELASTIC_SILENCE if topology.most_nodes else _SILENCE
