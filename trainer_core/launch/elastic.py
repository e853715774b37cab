"""Runs one node of an elastic job. It joins a team (the current set of nodes), and rejoins when that changes."""

import re
import socket
import sys
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from indexed_data.streams import tell
from trainer_core.errors import RunError, UserError
from trainer_core.launch import network
from trainer_core.launch.job import Team
from trainer_core.launch.launcher import attempt
from trainer_core.launch.mailbox import Mailbox, open_mailbox
from trainer_core.launch.membership import BEAT, Notes, gather_team
from trainer_core.launch.signals import StopFlag, catching_signals
from trainer_core.launch.supervisor import RankFailure, Standbys
from trainer_core.launch.topology import Topology
from trainer_core.launch.worker import Assignment
from trainer_core.stores.addresses import is_address
from trainer_core.stores.bucket import Bucket, bucket

REGROUP = 1000
"""A pseudo signal number that tells the ranks to save and stop, so that a new node can join."""
_LEAST_RETRIES = 3
_WARMED = ("trainer_core.", "trainer_backends.", "transformers.models.")


def run_elastic(
    assign: Callable[[Team], Assignment], topology: Topology, nproc: int, digest: str, run_dir: Path
) -> Any:
    """This node's result. Raises Ended if it was outside the team when the job, or the node, was stopped."""
    assert topology.most_nodes is not None
    mailbox, node = open_mailbox(run_dir), uuid.uuid4().hex[:12]
    sizes = range(topology.nnodes, topology.most_nodes + 1)
    host, port = topology.rendezvous or (_own_address(run_dir), 0)
    patience = Bucket.patience = assign(Team(0, {})).hang_seconds
    turn, failed, failures, progress_at = 0, set[str](), 0, time.monotonic()
    modules = [name for name in list(sys.modules) if name.startswith(_WARMED)]
    standbys = Standbys(partial(_warm, modules, is_address(run_dir)))
    with catching_signals(at_terminal=True) as flag, closing(standbys):
        while True:
            offer = {"name": socket.gethostname(), "host": host, "port": port or _free_port(host), "digest": digest}
            turn, members = gather_team(mailbox, node, offer, turn, sizes, patience, lambda: flag.signal)
            first, place = next(iter(members.values())), list(members).index(node)
            own = replace(topology, nnodes=len(members), node_rank=place, rendezvous=(first["host"], first["port"]))
            team = Team(turn, {one: theirs["name"] for one, theirs in members.items()})
            watch = _Watch(mailbox, turn, leads=not place, can_grow=len(members) < sizes[-1], flag=flag)
            try:
                result = attempt(assign(team), own, nproc, digest, watch.trouble, watch.stop, standbys)
            except (RunError, UserError) as error:
                watch.close()
                failures, failed = failures + 1 if failed == members.keys() else 1, set(members)
                if "out of memory" in str(error) and len(members) < sizes[-1] and not flag.signal:
                    sizes = range(len(members) + 1, sizes.stop)
                    tell(
                        f"error: {error}\n{len(members)} nodes have too little memory, so the job waits for "
                        f"{sizes.start} nodes."
                    )
                    continue
                # A node that is frozen keeps its lock on a shared folder until it wakes or dies.
                is_held = (
                    " is live (" in str(error) and not is_address(run_dir) and time.monotonic() - progress_at < patience
                )
                may_pass = isinstance(error, RankFailure) and failures <= max(topology.max_restarts, _LEAST_RETRIES)
                if flag.signal or not (may_pass or (is_held and turn > 1) or Notes(mailbox.names()).turn > turn):
                    _end(mailbox, turn, flag, str(error))
                    raise
                progress_at = progress_at if is_held else time.monotonic()
                tell(f"note: {_in_short(error)}; restarting with the remaining nodes")
                continue
            watch.close()
            failed, progress_at = set(), time.monotonic()
            if not result.signal or flag.signal:
                _end(mailbox, turn, flag, None)
                return replace(result, signal=result.signal and flag.signal)


class _Watch:
    """Watches for changes of membership while a team trains. It uses a thread, because the store may be down."""

    def __init__(self, mailbox: Mailbox, turn: int, leads: bool, can_grow: bool, flag: StopFlag) -> None:
        self._mailbox, self._turn, self._leads, self._can_grow, self._flag = mailbox, turn, leads, can_grow, flag
        self._is_replaced = self._has_new_node = False
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="team", daemon=True).start()

    def trouble(self) -> str | None:
        return "the other nodes have continued without this one" if self._is_replaced else None

    def stop(self) -> int:
        return self._flag.signal or (REGROUP if self._has_new_node else 0)

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        for number in count():
            with suppress(RunError, UserError, OSError):
                notes = Notes(self._mailbox.names())
                self._is_replaced = notes.turn > self._turn
                if self._leads and not self._is_replaced:
                    self._has_new_node = self._can_grow and bool(notes.joined(self._turn + 1))
                    self._mailbox.post(f"{self._turn}.beat.{number}", None)
                    old = (name for name in notes.names if int(name.partition(".")[0]) < self._turn - 1)
                    for name in (*notes.of(self._turn, "beat"), *old):
                        self._mailbox.remove(name)
            if self._closed.wait(BEAT):
                return


def _warm(modules: list[str], uses_store: bool) -> None:
    """Import the modules that the launcher used for its checks, because a rank needs them too."""
    for name in modules:
        with suppress(ImportError):
            import_module(name)
    if uses_store:
        bucket()


def _end(mailbox: Mailbox, turn: int, flag: StopFlag, error: str | None) -> None:
    """Tell the other nodes that the job has ended, unless a signal stopped only this node."""
    if not flag.signal:
        with suppress(RunError, UserError, OSError):
            mailbox.post(f"{turn}.end", error)


def _in_short(error: Exception) -> str:
    if re.search("Connection (closed|reset) by peer", str(error)):
        return "the connection to a rank was lost"
    lines = str(error).splitlines()
    return lines[0] if len(lines) == 1 else f"{lines[0]} {lines[-1][:200]}"


def _own_address(run_dir: Path) -> str:
    """Return the IP address of the interface that reaches the bucket, or else the address of this host's name."""
    if is_address(run_dir):
        return network.own_address(urlsplit(bucket().endpoint).hostname or "")
    return socket.gethostbyname(socket.gethostname())


def _free_port(host: str) -> int:
    try:
        with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        raise UserError(f"cannot listen on {host}: {error.strerror}; give --rendezvous this node's HOST:PORT") from None
