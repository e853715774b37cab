"""Runs one node of a job on several. It joins a team (the current set of nodes), and joins again if that breaks up."""

import sys
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

from indexed_data.streams import tell
from trainer_core.errors import OutOfMemory, RankFailure, RunError, UserError
from trainer_core.launch.job import Team
from trainer_core.launch.rendezvous import Ended, Rendezvous
from trainer_core.launch.signals import catching_signals
from trainer_core.launch.supervisor import Standbys, supervise
from trainer_core.launch.topology import Topology
from trainer_core.launch.worker import Assignment
from trainer_core.stores import StorePath

REGROUP = 1000
"""A pseudo signal number that tells the ranks to save and stop, so that a node can join or leave."""
_LEAST_RETRIES = 3
_WARMED = ("trainer_core.", "trainer_backends.", "transformers.models.", "obstore", "boto3")


def run_node(
    assignment: Assignment,
    topology: Topology,
    nproc: int,
    identity: Mapping[str, str],
    idle_result: Callable[[int], Any] = lambda signal: 128 + signal,
    folder: StorePath | None = None,
    saved_at: Callable[[], object] = lambda: None,
    leave_time: float | None = None,
) -> Any:
    """Returns this node's result, or `idle_result(signal)` if the job ended or a signal came while it was waiting.

    An elastic job gives its run `folder`, and `saved_at`, which changes with each checkpoint. Its work takes a `team`.
    At the Unix time `leave_time`, this node leaves it as it does on a signal.
    """
    sizes, failed, failures = range(topology.nnodes, (topology.most_nodes or topology.nnodes) + 1), None, 0
    allowed = max(topology.max_restarts, _LEAST_RETRIES) if folder else topology.max_restarts
    standbys = Standbys(partial(_warm, [name for name in list(sys.modules) if name.startswith(_WARMED)]))
    if topology.rendezvous and not folder:
        tell("Node {}: waiting for all {} nodes at {}:{}".format(topology.node_rank, sizes[0], *topology.rendezvous))
    with (
        catching_signals(at_terminal=True) as flag,
        closing(standbys),
        closing(Rendezvous(topology, nproc, identity, folder)) as nodes,
    ):

        def is_leaving() -> bool:
            return bool(flag.signal or (leave_time and time.time() >= leave_time))

        def stop() -> int:
            has_room = len(nodes.team["members"]) < sizes[-1]
            return REGROUP * (is_leaving() or (has_room and nodes.has_newcomer())) if folder else flag.signal

        while True:
            try:
                meeting = nodes.join(sizes, assignment.hang_seconds, is_leaving)
            except Ended:
                return idle_result(flag.signal)
            members, own = nodes.team["members"], assignment
            if folder:
                team = Team(nodes.team["turn"], {node: member["name"] for node, member in members.items()})
                own = replace(assignment, work=partial(assignment.work, team=team))  # type: ignore[call-arg]
            try:
                result = supervise(own, meeting, nproc, nodes.trouble, stop, standbys if folder else None)
            except (RunError, UserError) as caught:
                error = nodes.first_error(caught)
            else:
                if not folder or not result.signal or result.finished:
                    nodes.leave(ends_job=True)
                    return replace(result, signal=flag.signal or None) if folder else result
                if not is_leaving():  # another node has come or gone
                    continue
                nodes.leave(ends_job=False)
                tell("This node has left the job, and any others continue. Launch the recipe again to take part.")
                return replace(result, signal=flag.signal or None)
            situation = (set(members), saved_at()) if folder else None
            failures, failed = failures + 1 if situation == failed else 1, situation
            if is_leaving():
                nodes.leave(ends_job=not folder)
                raise error
            if isinstance(error, OutOfMemory) and len(members) < sizes[-1]:
                sizes = range(len(members) + 1, sizes.stop)
                tell(f"error: {error}\nThese nodes have too little memory, so the job waits for {sizes.start} nodes.")
            elif (not isinstance(error, RankFailure) or failures > allowed) and nodes.leave(ends_job=True):
                raise error
            elif folder:
                first, *others = str(error).splitlines()
                tell(f"note: {' '.join([first, *others[-1:]])[:400]}; restarting with the nodes that are left")
            else:
                tell(f"error: {error}\nRestart {failures} of {allowed}.")


def _warm(modules: list[str]) -> None:
    """Import the modules that the launcher used for its checks, because a rank needs them too."""
    for name in modules:
        with suppress(ImportError):
            import_module(name)
