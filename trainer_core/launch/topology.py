"""How a job is spread over machines: as asked, or as torchrun or Slurm has already spread it."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from trainer_core.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Topology:
    nproc: int | None = None
    nnodes: int = 1
    most_nodes: int | None = None
    """The maximum number of nodes in an elastic job. `nnodes` is then the minimum, until a team has formed."""
    node_rank: int = 0
    rendezvous: tuple[str, int] | None = None
    is_address_named: bool = True
    """Whether the user chose the address at which the nodes meet, and not Slurm."""
    max_restarts: int = 0
    given_rank: Mapping[str, str] | None = None
    """torchrun's variables, when another launcher has started this process as one rank."""

    @property
    def is_first(self) -> bool:
        return self.node_rank == 0 and (self.given_rank is None or self.given_rank["RANK"] == "0")

    @property
    def has_workers(self) -> bool:
        """Whether ranks were asked for that need processes of their own."""
        return self.given_rank is None and (
            (self.nproc or 1) * self.nnodes > 1 or self.max_restarts > 0 or bool(self.most_nodes)
        )


def find_topology(
    nproc: int | None, nnodes: int | str, node_rank: int, rendezvous: str | None, restarts: int
) -> Topology:
    if not (counts := re.fullmatch(r"(-?\d+)(?::(\d+))?", str(nnodes))):
        raise UserError(f"--nnodes {nnodes} is not a number, or MIN:MAX")
    nnodes, most = int(counts[1]), None if counts[2] is None else int(counts[2])
    if (nproc is not None and nproc < 1) or nnodes < 1 or restarts < 0:
        raise UserError("--nproc and --nnodes must be 1 or more, and --max-restarts 0 or more")
    if most is not None:
        if most < nnodes:
            raise UserError(f"--nnodes MIN:MAX needs the smaller number first; write {most}:{nnodes}")
        if node_rank:
            raise UserError("--nnodes MIN:MAX assigns node ranks itself; leave out --node-rank")
        own = parse_address(rendezvous) if rendezvous else None
        return Topology(nproc=nproc, nnodes=nnodes, most_nodes=most, rendezvous=own, max_restarts=restarts)
    if not 0 <= node_rank < nnodes:
        raise UserError(f"--node-rank {node_rank} is not one of {nnodes} nodes; number them from 0, and pass --nnodes")
    if nnodes > 1 and rendezvous is None:
        raise UserError("--nnodes needs --rendezvous HOST:PORT, with node 0's address and a free port")
    address = parse_address(rendezvous) if rendezvous else None
    env, given, is_named = os.environ, None, True
    # Some schedulers set RANK and WORLD_SIZE for whole nodes. Only a launcher of ranks sets LOCAL_RANK.
    if nnodes == 1 and {"RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"} <= env.keys():
        given = {"LOCAL_WORLD_SIZE": env["WORLD_SIZE"], **env}
    elif nnodes == 1 and int(env.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        tasks, port = int(env["SLURM_STEP_NUM_TASKS"]), 20000 + int(env["SLURM_JOB_ID"]) % 10000
        is_named = address is not None
        address = address or (_first_host(env["SLURM_STEP_NODELIST"]), port)
        if tasks == int(env["SLURM_STEP_NUM_NODES"]):
            nnodes, node_rank = tasks, int(env["SLURM_PROCID"])
        else:
            given = {"RANK": env["SLURM_PROCID"], "WORLD_SIZE": str(tasks), "LOCAL_RANK": env["SLURM_LOCALID"]}
            given |= {"LOCAL_WORLD_SIZE": str(_tasks_here(env["SLURM_STEP_TASKS_PER_NODE"], int(env["SLURM_NODEID"])))}
            given |= {"MASTER_ADDR": address[0], "MASTER_PORT": str(address[1])}
    if given is not None and (restarts or nproc not in (None, int(given["LOCAL_WORLD_SIZE"]))):
        raise UserError("torchrun or srun has started the ranks already; leave out --nproc and --max-restarts")
    return Topology(
        nproc=nproc,
        nnodes=nnodes,
        node_rank=node_rank,
        rendezvous=address,
        is_address_named=is_named,
        max_restarts=restarts,
        given_rank=given,
    )


def is_restart() -> bool:
    """Whether torchrun or Slurm is running the same command again."""
    return any(int(os.environ.get(name, "0")) for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"))


def parse_address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise UserError(f"--rendezvous {text} is not HOST:PORT; write it as in node0:29400")
    return host.strip("[]"), int(port)


def _first_host(hosts: str) -> str:
    """`gpu07` from `gpu[07-09,12],other`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def _tasks_here(counts: str, node: int) -> int:
    """Slurm writes the counts as `8(x3),4`."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [int(count) for count, repeats in runs for _ in range(int(repeats or 1))][node]
