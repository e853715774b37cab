"""Divides a node's CPU cores among its ranks."""

import os
import socket
from collections import defaultdict

import torch

from trainer_core.parallel.world import World


def share_cores(local_size: int) -> None:
    if local_size > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // local_size))


def too_few_cores(world: World) -> str | None:
    """Return a warning if a node has fewer cores than ranks. Every rank must call this, to report its own cores."""
    by_host = defaultdict(list)
    for host, cores in world.gather([socket.gethostname(), sorted(os.sched_getaffinity(0))]):
        by_host[host].append(cores)
    for host, ranks in by_host.items():
        if (count := len(set().union(*ranks))) < len(ranks):
            cores = "1 core" if count == 1 else f"{count} cores"
            return (
                f"{len(ranks)} ranks share {cores} on {host}, and will wait for each other; "
                "give the job more cores (--cpus-per-task under Slurm), or start fewer ranks"
            )
    return None


def idle_cores(world: World) -> int:
    """Return how many of this rank's cores are left over if each rank on the node uses one."""
    return max(len(os.sched_getaffinity(0)) - world.local_size, 0)
