"""Runs a script on every rank, under the same supervisor as `trainer launch`."""

import argparse
import os
import runpy
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from indexed_data.errors import DataError
from indexed_data.streams import tell
from trainer_core.errors import RunError, UserError
from trainer_core.launch import hostfile
from trainer_core.launch.signals import StopFlag
from trainer_core.launch.topology import Topology, parse_address

_HANG_SECONDS = 6 * 3600  # until training starts, which sets its own limit: a script may be slow to load its data
stop_flag: StopFlag | None = None
"""The stop signal that the launcher has received. It is set only in ranks that this module started."""


@contextmanager
def plain_errors() -> Iterator[None]:
    """Print an error and exit without a traceback, as `trainer` does. In a rank, leave it for the launcher to print."""
    try:
        yield
    except (UserError, DataError, RunError) as error:
        if stop_flag is not None:
            raise
        tell(f"error: {error}")
        raise SystemExit(1 if isinstance(error, RunError) else 2) from None


def run_on_this_node(command: Sequence[str], topology: Topology) -> int:
    """`command` is a script and its arguments. Returns the exit status."""
    from trainer_core.launch.launcher import launch
    from trainer_core.launch.worker import Assignment

    nproc, device = topology.nproc or 1, _device_for(topology.nproc or 1)
    return int(launch(Assignment(partial(_run_script, command), device, _HANG_SECONDS), topology, nproc))


@plain_errors()
def node_main() -> int:
    """What `launch_script` starts on each host."""
    parser = argparse.ArgumentParser(allow_abbrev=False, add_help=False)
    for name in ("--nproc", "--nnodes", "--node-rank"):
        parser.add_argument(name, type=int)
    parser.add_argument("--rendezvous", type=parse_address)
    parser.add_argument("--follow-stdin", action="store_true")
    node, command = parser.parse_known_args()
    hostfile.follow_stdin()
    topology = Topology(nproc=node.nproc, nnodes=node.nnodes, node_rank=node.node_rank, rendezvous=node.rendezvous)
    return run_on_this_node(command, topology)


def _device_for(nproc: int) -> str:
    from trainer_core.startup.devices import gpu_count

    gpus = gpu_count()
    if 0 < gpus < nproc:
        raise UserError(f"num_gpus is {nproc}, but the number of GPUs on this machine is {gpus}; lower it")
    return "cuda" if gpus else "cpu"


def _run_script(command: Sequence[str], world: Any, flag: StopFlag) -> int:
    global stop_flag
    stop_flag = flag
    # With these, the trainer takes this process for one rank of a job, and joins the group that is there.
    os.environ.update(MASTER_ADDR=world.gather(os.uname().nodename)[0], MASTER_PORT="0")
    sys.argv = [*command, "--not_call_launch"]
    sys.path.insert(0, str(Path(command[0]).resolve().parent))
    try:
        runpy.run_path(command[0], run_name="__main__")
    except DataError as error:
        raise UserError(str(error)) from None
    except SystemExit as ending:
        if isinstance(ending.code, int) and ending.code > 128:
            return ending.code
        if ending.code:
            raise RunError(f"the script ended on rank {world.rank} with {ending.code!r}") from None
    finally:
        stop_flag = None
    return 0
