"""How the nodes of a job agree on a team, and learn that it has broken up.

A node that is `waiting` connects to the others: to node 0, or in an elastic job to the addresses in the run folder.
The first of them picks the team, and announces it in its status. docs/design/nodes.md gives the reasons.
"""

import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from indexed_data.streams import tell
from trainer_core.errors import OutOfMemory, RankFailure, RunError, UserError
from trainer_core.launch import network
from trainer_core.launch.peers import Peers, Status
from trainer_core.launch.team_record import BEAT, TeamRecord
from trainer_core.launch.topology import Topology
from trainer_core.stores import StorePath
from trainer_core.stores.client import Unavailable, giving_up_after

SILENCE, ELASTIC_SILENCE = 60.0, 15.0  # the second is shorter, because a false alarm only makes the nodes regroup
_PAUSE, _LAST_CALL, _SETTLE, _TAKE_THE_LEAD = 0.05, 0.4, 4.0, 10.0
_CUT_OFF = 8.0  # after an outage for all, the nodes take this long to notice that the store is back
_ERRORS = {kind.__name__: kind for kind in (RankFailure, OutOfMemory, UserError)}


class Ended(Exception):
    """Raised when the job finishes, or this node is told to stop, while the node is waiting."""


class Rendezvous:
    def __init__(self, topology: Topology, nproc: int, identity: Mapping[str, str], folder: StorePath | None) -> None:
        """`identity` holds what the nodes must have in common, by the names that messages use. `folder` is the run
        folder of an elastic job."""
        self._topology, self.id, self.team = topology, uuid.uuid4().hex[:12], dict[str, Any]()
        self._silence = ELASTIC_SILENCE if folder else SILENCE
        host, self._interface, listener = network.node_listener(topology, folder)
        own = {"id": self.id, "job": str(folder), "host": host, "port": listener.getsockname()[1], "nproc": nproc}
        name = f"{socket.gethostname()}/{os.getpid()}" if folder else str(topology.node_rank)
        own |= {"name": name, "rank": topology.node_rank}
        own |= {"identity": identity, "state": "waiting", "team": {}, "failure": None, "reaches": []}
        self._peers = Peers(listener, own | {"has_store": not folder}, self._silence)
        self._record = folder and TeamRecord(folder, self._peers)
        self._store: Any = None
        self._fault: Exception | None = None
        self._said, self._cut_off = set[str](), dict[str, float]()
        self._since, self._wake = time.monotonic(), threading.Event()
        if self._record:
            threading.Thread(target=self._follow, args=(self._record,), name="team", daemon=True).start()

    def join(self, sizes: range, patience: float, is_stopped: Callable[[], object]) -> network.Meeting:
        """Waits until this node is in a new team, and returns where its ranks meet."""
        self._peers.announce(state="waiting")
        self._since, self._store, seen = time.monotonic(), None, dict[str, float]()
        deadline = self._since + patience
        self._wake.set()
        while not is_stopped():
            heard = self._peers.heard()
            if not self._record and self._topology.node_rank and self._topology.rendezvous:
                self._peers.dial(*self._topology.rendezvous)
            for team in (status["team"] for status in heard.values()):
                if self.id in team.get("members", ()) and team["turn"] > self.team.get("turn", 0):
                    return self._enter(team)
            self._raise_if_over(heard)
            recorded, version = self._record.current if self._record else ({}, None)
            if self._is_training(recorded, heard):
                deadline = time.monotonic() + patience
                self._explain_waiting(recorded, heard, sizes)
            elif team := self._lead(recorded, version, heard, sizes, seen):
                return self._enter(team)
            if time.monotonic() > deadline:
                raise RunError(self._about_absent(sizes.start))
            time.sleep(_PAUSE)
        raise Ended

    def _raise_if_over(self, heard: dict[str, Status]) -> None:
        record = self._record
        endings = [one for one in self._members().values() if one["state"] == "ended"]
        if record and record.has_changed and record.current[0].get("state") == "ended":
            endings.append(record.current[0])
        for ending in endings:
            raise _error_of(ending["failure"], is_final=True) if ending["failure"] else Ended
        if self._fault:
            raise self._fault
        # In an elastic job, only a node that differs from those that have trained is at fault.
        others = [one for one in self._peers.last.values() if not record or (one["team"] and one["id"] in heard)]
        if record and record.has_changed and self._is_training(record.current[0], heard):
            others.append(record.current[0])
        for other in others if not self.team or (record and self._is_replaced()) else ():
            if names := self._differences(other):
                raise UserError(
                    f"node {self._peers.own['name']} differs from node {other['name']} in {', '.join(names[:5])}; "
                    "give every node the same command, code, libraries and data"
                )

    def _differences(self, other: Status) -> list[str]:
        own = self._peers.own["identity"]
        return [name for name, value in other["identity"].items() if own.get(name, value) != value]

    def _is_training(self, recorded: dict[str, Any], heard: dict[str, Status]) -> bool:
        """Whether the team in the run folder may still be at work."""
        if not self._record or recorded.get("state") != "training" or self.id in recorded["members"]:
            return False
        has_left = (
            one["team"].get("turn") == recorded["turn"] and one["state"] != "training" for one in heard.values()
        )
        return self._record.quiet < ELASTIC_SILENCE and not any(has_left)

    def _explain_waiting(self, recorded: dict[str, Any], heard: dict[str, Status], sizes: range) -> None:
        absent = [one for node, one in recorded["members"].items() if node not in heard]
        if time.monotonic() - self._since < _SETTLE:
            return
        if absent:
            self._say(f"Waiting: node {absent[0]['name']} of the job does not answer at {_address(absent[0])}.")
        elif len(recorded["members"]) >= sizes[-1]:
            self._say(f"Waiting as a spare: the job has its {sizes[-1]} nodes. This one joins when one of them leaves.")

    def _lead(
        self, recorded: dict[str, Any], version: Any, heard: dict[str, Status], sizes: range, seen: dict[str, float]
    ) -> dict[str, Any] | None:
        """Picks a team if it is this node's turn to, and if no more nodes are likely to come at once."""
        now, earlier = time.monotonic(), list(recorded.get("members", ()))
        everyone = {node: one for node, one in {**heard, self.id: self._peers.own}.items() if one["has_store"]}
        ready = {
            node: one for node, one in everyone.items() if one["state"] == "waiting" and not self._differences(one)
        }
        waits = [now - seen.setdefault(node, now) for node in ready]
        order = sorted(ready, key=lambda node: (ready[node]["rank"], (*earlier, node).index(node), node))
        if self.id not in ready or self._topology.node_rank or (order[0] != self.id and min(waits) < _TAKE_THE_LEAD):
            return None
        chosen = [self.id]
        for node in (node for node in order if node != self.id):
            if len(chosen) < sizes[-1] and all(self._go_together(ready[node], ready[other]) for other in chosen):
                chosen.append(node)
        if len(chosen) < sizes.start and max(waits) > _SETTLE:
            self._say(f"Waiting for more nodes: {len(chosen)} of the {sizes.start} that this job needs are here.")
        is_closing = any(everyone[node]["state"] in ("training", "failed", "left") for node in everyone)
        has_majority = bool(earlier) and 2 * len(set(chosen) & set(earlier)) >= len(earlier)
        is_settled = len(chosen) == sizes[-1] or max(waits) > _SETTLE or (has_majority and min(waits) > _LAST_CALL)
        if len(chosen) < sizes.start or not is_settled or (is_closing and max(waits) < SILENCE):
            return None
        chosen.sort(key=lambda node: ready[node]["rank"])
        self._store = network.host_store(self._interface if len(chosen) > 1 else network.LOOPBACK)
        members = {node: {key: ready[node][key] for key in ("name", "host", "port", "nproc")} for node in chosen}
        turn = 1 + max(one.get("turn", 0) for one in (recorded, *(ready[node]["team"] for node in chosen)))
        team = {"turn": turn, "members": members, "port": self._store.port}
        with suppress(Unavailable), giving_up_after(0):
            if not self._record or self._record.write(self._recorded(team, "training"), version):
                return team
        self._wake.set()
        return None

    def _go_together(self, one: Status, other: Status) -> bool:
        if not self._record:
            return bool(one["rank"] != other["rank"])
        return other["id"] == self.id or one["id"] in other["reaches"] or other["id"] in one["reaches"]

    def _recorded(self, team: dict[str, Any], state: str) -> dict[str, Any]:
        return team | {"state": state} | {key: self._peers.own[key] for key in ("name", "identity", "failure")}

    def _enter(self, team: dict[str, Any]) -> network.Meeting:
        self.team, self._cut_off, self._said = team, {}, set()
        self._peers.announce(state="training", team=team, failure=None)
        members, place = list(team["members"].values()), list(team["members"]).index(self.id)
        host = members[0]["host"] if len(members) > 1 else network.LOOPBACK
        # The leader's own name may resolve to loopback there, so it looks towards the next node.
        settings = network.interface_settings(members[1]["host"] if len(members) > 1 and not place else host)
        counts = [member["nproc"] for member in members]
        return network.Meeting(host, team["port"], sum(counts[:place]), sum(counts), settings)

    def _about_absent(self, needed: int) -> str:
        if self._record:
            return f"fewer than {needed} nodes met within train.hang_timeout; start more, or check their network"
        assert self._topology.rendezvous is not None
        here = {self._topology.node_rank, *(one["rank"] for one in self._peers.heard().values())}
        absent = min(set(range(needed)) - here, default=0) if 0 in here and not self._topology.node_rank else None
        return (
            f"{'a node' if absent is None else f'node {absent}'} did not join at {self._topology.rendezvous[0]}:"
            f"{self._topology.rendezvous[1]} within train.hang_timeout; check that every node runs, that each has its "
            "own --node-rank, and that the port is open"
        )

    def _say(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            tell(line)

    def _members(self) -> dict[str, Status]:
        """The last status of each other member that this node has heard from, unless it has joined a later team."""
        known = {node: self._peers.last[node] for node in self.team.get("members", ()) if node in self._peers.last}
        return {node: one for node, one in known.items() if one["team"].get("turn", 0) <= self.team["turn"]}

    def _is_replaced(self) -> bool:
        return bool(self._record and self._record.current[0].get("turn", 0) > self.team["turn"])

    def _loss(self) -> str | None:
        """Says which member can no longer take part, if one cannot."""
        connected, now = self._peers.connected(), time.monotonic()
        for node, one in self._members().items():
            has_finished = one["team"] == self.team and one["state"] != "training"
            if node not in connected and not has_finished:
                is_silent = one["quiet"] >= self._silence
                return f"node {one['name']} " + (f"has been silent for {self._silence:g} s" if is_silent else "is gone")
            if one["has_store"] or not self._peers.own["has_store"]:
                self._cut_off[node] = now
            elif now - self._cut_off.setdefault(node, now) > _CUT_OFF:
                return f"node {one['name']} cannot reach the run folder"
        return None

    def trouble(self) -> str | None:
        """Returns why the team has broken up, if it has."""
        if self._is_replaced():
            return "the other nodes have continued without this one"
        return self._loss() or next((one["message"] for one in self._failures()), None)

    def _failures(self) -> list[dict[str, Any]]:
        return [one["failure"] for one in self._members().values() if one["failure"] and one["team"] == self.team]

    def has_newcomer(self) -> bool:
        members = self.team["members"].keys()
        waiting = (
            one for node, one in self._peers.heard().items() if node not in members and one["state"] == "waiting"
        )
        return any(
            one["has_store"] and members <= set(one["reaches"]) and not self._differences(one) for one in waiting
        )

    def first_error(self, own: Exception) -> Exception:
        """Tells the others of this node's failure, and returns the one that caused all of them."""
        kind = next((name for name, kind in _ERRORS.items() if isinstance(own, kind)), "RunError")
        name, when = self._peers.own["name"], own.time if isinstance(own, RankFailure) else 0.0
        message = str(own) if when == float("inf") else f"node {name}: {own}"
        self._peers.announce(
            state="failed", failure=(mine := {"kind": kind, "message": message[-20000:], "time": when})
        )
        # The leader hears from every node, and the others take its verdict.
        leader, deadline = next(iter(self.team["members"])), time.monotonic() + 3
        awaited, states = (
            (self.team["members"], ["training"]) if leader == self.id else ([leader], ["training", "failed"])
        )
        while time.monotonic() < deadline and any(
            node in awaited and one["state"] in states for node, one in self._peers.heard().items()
        ):
            time.sleep(_PAUSE)
        lost = [{"kind": "RankFailure", "message": loss, "time": -1.0}] if (loss := self._loss()) else []
        first = min([mine, *self._failures(), *lost], key=lambda one: (one["kind"] == "RankFailure", one["time"]))
        self._peers.announce(state="left", failure=first)
        return own if first is mine else _error_of(first)

    def leave(self, ends_job: bool) -> bool:
        """Leaves the team for good. Returns False instead if the others have already gone on without this node."""
        state = "ended" if ends_job else "stopped"
        with suppress(RunError, UserError, OSError), giving_up_after(0):
            while self._record:
                recorded, version = self._record.read(), self._record.current[1]
                if ends_job and self._is_replaced():
                    return False
                is_ours = recorded.get("turn") == self.team["turn"] and recorded["state"] not in (state, "ended")
                if not is_ours or self._record.write(self._recorded(self.team, state), version):
                    break
        self._peers.announce(state=state)
        return True

    def close(self) -> None:
        self._peers.own["state"] = "closed"
        self._peers.close()
        self._store = None

    def _follow(self, record: TeamRecord) -> None:
        cleaned = 0
        while (state := self._peers.own["state"]) != "closed":
            try:
                with giving_up_after(0):
                    recorded, version = record.read(), record.current[1]
                    if state == "waiting":
                        record.dial_others()
                    elif recorded.get("state") == "training" and next(iter(recorded["members"])) == self.id:
                        record.write(recorded, version)
                        if cleaned != (cleaned := recorded["turn"]):
                            record.remove_dead()
                self._peers.announce(has_store=True)
                self._fault = None
            except (RunError, UserError, OSError) as error:
                self._peers.announce(has_store=False)
                self._fault = None if isinstance(error, Unavailable | OSError) else error
            self._wake.wait(0.25 if state == "waiting" and time.monotonic() - self._since < SILENCE else BEAT)
            self._wake.clear()


def _error_of(failure: Mapping[str, Any], is_final: bool = False) -> Exception:
    kind = _ERRORS.get(failure["kind"], RunError)
    return RunError(failure["message"]) if is_final and kind is not UserError else kind(failure["message"])


def _address(member: Mapping[str, Any]) -> str:
    return f"{member['host']}:{member['port']}"
