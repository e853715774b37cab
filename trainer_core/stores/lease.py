"""One writer at a time in a folder: a small file that its holder keeps rewriting, by conditional writes."""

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
from trainer_core.stores.client import giving_up_after
from trainer_core.stores.paths import Changed, StorePath

FILE = ".lease"
_LARGEST_CONDITIONAL = 128 << 20  # a conditional write cannot be sent in parts


class LiveRun(UserError):
    """Raised when another job holds the folder."""


def lease_seconds() -> float:
    return float(os.environ.get("ENVTRAINER_LEASE_SECONDS", 30))


class Lease:
    """A lock on a folder. It expires when a waiting job sees no renewal, so no clocks are compared."""

    def __init__(self, folder: StorePath, team: str, turn: int) -> None:
        """A later `turn` of the same `team` takes over at once: those before it are known to have ended."""
        self._folder, self._file = folder, folder / FILE
        holder = f"process {os.getpid()} on {socket.gethostname()}"
        self._own = {"version": 1, "team": team, "turn": turn, "holder": holder}
        self._version: Any = None
        self._versions: dict[StorePath, Any] = {}
        self._renewed_at, self._writing, self.is_lost = 0.0, threading.Lock(), False

    @contextmanager
    def held(self, waits: bool = False) -> Iterator[None]:
        while not self._renewed_at:
            with suppress(*[LiveRun] if waits else []):
                self._take()
        ending = threading.Event()
        threading.Thread(target=self._keep, args=(ending,), name="lease", daemon=True).start()
        try:
            yield
        finally:
            ending.set()
            # If it cannot be given back now, it expires.
            if self._writing.acquire(timeout=lease_seconds() / 3):
                with suppress(Changed, RunError, UserError, OSError), giving_up_after(5):
                    if not self.is_lost:
                        self.is_lost = True
                        self._write({"holder": None})
                self._writing.release()

    def confirm(self, afresh: bool = False) -> None:
        """Renews the lease if it is due, and raises RunError if another job has taken it. Call this before a write."""
        if not self.is_lost and (afresh or time.time() - self._renewed_at > lease_seconds() / 3):
            with self._writing:
                try:
                    self._write({})
                except Changed:
                    self.is_lost = True
        if self.is_lost:
            raise RunError(f"another job has taken over {self._folder}, so this one writes nothing more")

    def put(self, file: StorePath, content: bytes) -> None:
        """Writes conditionally, so that a job that stalled after checking its lease cannot overwrite another's file."""
        self.confirm()
        if len(content) > _LARGEST_CONDITIONAL:
            return file.put(content)
        while True:
            with suppress(Changed):
                self._versions[file] = file.put_if(content, self._versions.get(file))
                return
            self._versions[file] = read_json(file)[1]
            self.confirm(afresh=True)

    def _keep(self, ending: threading.Event) -> None:
        while not ending.wait(lease_seconds() / 6) and not self.is_lost:
            with suppress(RunError, UserError, OSError), giving_up_after(0):  # the next write will say so
                self.confirm(afresh=True)

    def _take(self) -> None:
        while True:
            theirs, self._version = read_json(self._file)
            is_earlier_turn = theirs.get("team") == self._own["team"] and theirs["turn"] <= self._own["turn"]
            if theirs.get("holder") and not is_earlier_turn:
                seconds = lease_seconds()
                tell(f"{self._folder} is locked by {theirs['holder']}; waiting {seconds:g} s for its lease to expire")
                for _ in range(6):
                    time.sleep(seconds / 6)
                    if (now := read_json(self._file))[1] != self._version:
                        if now[0].get("holder"):
                            raise live_run(self._folder, now[0]["holder"])
                        break
            with suppress(Changed):
                return self._write({})

    def _write(self, changes: dict[str, Any]) -> None:
        began, token = time.time(), uuid.uuid4().hex
        content = json.dumps(self._own | changes | {"renewal": token, "time": began}).encode()
        try:
            self._version = self._file.put_if(content, self._version)
        except Changed:
            found, version = read_json(self._file)
            if not self._renewed_at or any(found.get(key) != value for key, value in self._own.items()):
                raise
            self._version = self._file.put_if(content, version)  # a renewal that seemed to fail had arrived
        self._renewed_at = began


def live_run(folder: object, holder: str) -> LiveRun:
    return LiveRun(f"the run in {folder} is live ({holder}); stop it first, or choose another run_dir")


def is_held(folder: StorePath) -> bool:
    """Whether a job holds the lease. Use this only for display, because it trusts the holder's clock."""
    found = read_json(folder / FILE)[0]
    return bool(found.get("holder")) and time.time() - found["time"] < lease_seconds()


def read_json(file: StorePath) -> tuple[dict[str, Any], Any]:
    """Returns the object in a file and the file's version. The object is empty if the file is missing or invalid."""
    version = None
    with suppress(FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        content, version = file.read_version()
        return dict(json.loads(content)), version
    return {}, version


def check_conditional_writes(folder: StorePath) -> None:
    """Refuses a store that ignores the conditions of writes, where two jobs could both hold the lease."""
    probe = folder / f".probe-{uuid.uuid4().hex}"
    first = probe.put_if(b"1", None)
    probe.put_if(b"2", first)
    try:
        for header, version in (("If-None-Match", None), ("If-Match", first)):
            with suppress(Changed):
                probe.put_if(header.encode(), version)
                raise UserError(
                    f"the store of {folder} ignores {header} on writes, so two jobs could overwrite each other's run. "
                    "Use a store that supports conditional writes; for Google Cloud Storage, write gs:// in the URL"
                )
    finally:
        probe.delete()
