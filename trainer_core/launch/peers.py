"""Connections between the launchers of a job's nodes. Each sends its status as JSON, and then each change to it."""

import json
import socket
import threading
import time
from contextlib import suppress
from typing import Any

Status = dict[str, Any]
TICK = 0.5
_RECENT, _LONGEST_LINE = 3.0, 1 << 24


class Peers:
    """No method waits for the network, so a frozen node cannot block another."""

    def __init__(self, listener: socket.socket, own: Status, silence: float) -> None:
        """A connection is dropped after `silence` seconds without a message, or if its node has another `job`."""
        self.own, self._listener, self._silence = own, listener, silence
        self.last: dict[str, Status] = {}
        """Each node's latest status, which stays when the node has gone."""
        self._links: dict[socket.socket, Status] = {}
        self._dialled = set[tuple[str, int]]()
        self._lock, self._is_closed = threading.RLock(), False
        for work in (self._accept, self._tick):
            threading.Thread(target=work, name="peers", daemon=True).start()

    def connected(self, within: float = float("inf")) -> dict[str, Status]:
        with self._lock:
            return {one["id"]: dict(one) for one in self._links.values() if "id" in one and one["quiet"] < within}

    def heard(self) -> dict[str, Status]:
        return self.connected(within=_RECENT)

    def announce(self, **changes: Any) -> None:
        with self._lock:
            changes = {key: value for key, value in changes.items() if self.own.get(key) != value}
            self.own |= changes
            for link in list(self._links):
                self._send(link, changes)

    def dial(self, host: str, port: int) -> None:
        def call() -> None:
            with suppress(OSError):
                self._talk(socket.create_connection((host, port), timeout=_RECENT))
            self._dialled.discard((host, port))

        if (host, port) not in self._dialled:
            self._dialled.add((host, port))
            threading.Thread(target=call, name="peers", daemon=True).start()

    def close(self) -> None:
        self._is_closed = True
        for link in (self._listener, *self._links):
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        while not self._is_closed:
            with suppress(OSError):
                threading.Thread(target=self._talk, args=self._listener.accept()[:1], daemon=True).start()

    def _tick(self) -> None:
        # Silence is counted in ticks and not by the clock, so that a node that was paused does not blame the others.
        while not self._is_closed:
            time.sleep(TICK)
            with self._lock:
                for link, status in self._links.items():
                    status["quiet"] += TICK
                    if status["quiet"] > self._silence:
                        with suppress(OSError):
                            link.shutdown(socket.SHUT_RDWR)
            self.announce(reaches=sorted(self.heard()))

    def _talk(self, link: socket.socket) -> None:
        link.settimeout(None)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _LONGEST_LINE)
        with link, link.makefile("rb") as lines, suppress(OSError, ValueError, TypeError, RecursionError):
            try:
                with self._lock:
                    self._links[link] = {"quiet": 0.0}
                    self._send(link, self.own)
                while True:
                    status = self._links[link] | json.loads(lines.readline(_LONGEST_LINE)) | {"quiet": 0.0}
                    if self.own.keys() - status.keys() or status["job"] != self.own["job"]:
                        return
                    with self._lock:
                        self._links[link] = self.last[status["id"]] = status
            finally:
                with self._lock:
                    del self._links[link]

    def _send(self, link: socket.socket, message: Status) -> None:
        try:
            link.sendall(json.dumps(message).encode() + b"\n", socket.MSG_DONTWAIT)
        except OSError:
            with suppress(OSError):
                link.shutdown(socket.SHUT_WR)  # what it has sent can still be read
