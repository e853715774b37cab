"""One job at a time in a bucket's folder: a small object that its holder keeps rewriting, by conditional writes."""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from indexed_data.streams import tell
from trainer_core.errors import RunError, UserError
from trainer_core.stores.bucket import Changed, bucket

FILE = ".lease"


def lease_seconds() -> float:
    return float(os.environ.get("ENVTRAINER_LEASE_SECONDS", 30))


class Lease:
    """A lock on a bucket's folder. It expires when a waiting job sees no renewal, so no clocks are compared."""

    def __init__(self, folder: str, team: str, turn: int) -> None:
        """A later `turn` of the same `team` takes over at once: those before it are known to have ended."""
        self._folder, self._key = folder, f"{folder}/{FILE}"
        self._own = {
            "version": 1,
            "team": team,
            "turn": turn,
            "holder": f"process {os.getpid()} on {socket.gethostname()}",
        }
        self._tag: str | None = None
        self._renewed_at = 0.0
        self._writing = threading.Lock()
        self.is_lost = False

    @contextmanager
    def held(self) -> Iterator[None]:
        self._take()
        ending = threading.Event()
        threading.Thread(target=self._keep, args=(ending,), name="lease", daemon=True).start()
        try:
            yield
        finally:
            ending.set()
            with self._writing, suppress(Changed, RunError):
                if not self.is_lost:
                    self.is_lost = True
                    self._write({"holder": None})

    def confirm(self, afresh: bool = False) -> None:
        """Renew the lease if it is due, and raise RunError if another job has taken it. Call this before a write."""
        with self._writing:
            if not self.is_lost and (afresh or time.time() - self._renewed_at > lease_seconds() / 6):
                try:
                    self._write({})
                except Changed:
                    self.is_lost = True
        if self.is_lost:
            raise RunError(f"another job has taken over s3://{self._folder}, so this one writes nothing more")

    def _keep(self, ending: threading.Event) -> None:
        while not ending.wait(lease_seconds() / 6) and not self.is_lost:
            with suppress(RunError, UserError):  # the next write will say so
                self.confirm()

    def _take(self) -> None:
        while True:
            self._tag, theirs = _read(self._key)
            is_earlier_turn = theirs.get("team") == self._own["team"] and theirs["turn"] <= self._own["turn"]
            if theirs.get("holder") and not is_earlier_turn:
                tell(
                    f"s3://{self._folder} is locked by {theirs['holder']}; "
                    f"waiting {lease_seconds():g} s for its lease to expire"
                )
                for _ in range(6):
                    time.sleep(lease_seconds() / 6)
                    if (now := _read(self._key))[0] != self._tag:
                        if now[1].get("holder"):
                            message = f"the run in s3://{self._folder} is live ({now[1]['holder']})"
                            raise UserError(f"{message}; stop it first, or choose another run_dir")
                        break
            with suppress(Changed):
                return self._write({})

    def _write(self, changes: dict[str, Any]) -> None:
        began = time.time()
        content = json.dumps(self._own | changes | {"renewal": uuid.uuid4().hex, "time": began})
        self._tag, self._renewed_at = bucket().write(self._key, content.encode(), self._tag), began


def is_held(folder: str) -> bool:
    """Whether a job holds the lease. Use this only for display, because it trusts the holder's clock."""
    found = _read(f"{folder}/{FILE}")[1]
    return bool(found.get("holder")) and time.time() - found["time"] < lease_seconds()


def _read(key: str) -> tuple[str | None, dict[str, Any]]:
    if (entry := bucket().list(key).get(key)) is None:
        return None, {}
    try:
        return entry.tag, dict(json.loads(bucket().read(key)))
    except (ValueError, TypeError):
        return entry.tag, {}
