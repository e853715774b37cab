"""What an elastic job keeps in `.nodes/` of its run folder: each node's address, and the current team.

The team is only written conditionally, so that nodes which cannot reach each other never both train. Its leader keeps
rewriting it, to show those nodes that the team is alive.
"""

import json
import time
from contextlib import suppress
from typing import Any

from trainer_core.launch.peers import Peers
from trainer_core.stores import Changed, StorePath
from trainer_core.stores.lease import read_json

BEAT = 2.0
_ADDRESS = "address-"


class TeamRecord:
    def __init__(self, run_folder: StorePath, peers: Peers) -> None:
        self._folder, self._peers = run_folder / ".nodes", peers
        self._own = f"{_ADDRESS}{peers.own['id']}"
        self._addresses: dict[str, dict[str, Any]] = {}
        self.current: tuple[dict[str, Any], Any] = {}, None
        """The team as it was last read, and the file's version."""
        self.quiet, self._read_at = 0.0, time.monotonic()
        """For how many seconds the team has not changed. An outage of the store does not count."""
        self.has_changed = False

    def read(self) -> dict[str, Any]:
        found, now = read_json(self._folder / "team"), time.monotonic()
        is_same = found[1] == self.current[1]
        self.quiet = self.quiet + min(now - self._read_at, 1.5 * BEAT) if is_same else 0.0
        self.has_changed |= not is_same and self.current[1] is not None
        self.current, self._read_at = found, now
        return found[0]

    def write(self, team: dict[str, Any], version: Any) -> bool:
        with suppress(Changed):
            (self._folder / "team").put_if(json.dumps(team | {"beat": time.time()}).encode(), version)
            return True
        return False

    def dial_others(self) -> None:
        if self._own not in (names := self._folder.names()):
            (self._folder / self._own).put(json.dumps({key: self._peers.own[key] for key in ("host", "port")}).encode())
        for name in self._unconnected(names):
            if address := self._addresses.get(name) or read_json(self._folder / name)[0]:
                self._addresses[name] = address
                self._peers.dial(address["host"], address["port"])

    def remove_dead(self) -> None:
        """A node that is only cut off writes its address again."""
        for name in self._unconnected(self._folder.names()):
            (self._folder / name).delete()

    def _unconnected(self, names: list[str]) -> list[str]:
        known = {self._own, *(f"{_ADDRESS}{node}" for node in self._peers.connected())}
        return [name for name in names if name.startswith(_ADDRESS) and name not in known]
