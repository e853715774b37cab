"""A run folder in a bucket, and the local folder in which a process works on it."""

import shutil
import threading
from collections.abc import Callable, Container
from contextlib import suppress
from pathlib import Path

from trainer_core.stores.addresses import address_of, is_address, key_of
from trainer_core.stores.bucket import Changed, bucket
from trainer_core.stores.copies import listed, working_path
from trainer_core.stores.stubs import ENDING, Stub, leave_in_bucket

_LARGEST_CONDITIONAL = 1 << 30
_MANIFEST, _STATE = "manifest.json", "run.json"


class Mirror:
    def __init__(self, key: str) -> None:
        self.key, self.path = key, working_path(key)
        self._tags: dict[str, str | None] = {}
        """The ETag of each object in the bucket, keyed by its path within the run folder."""
        self._sent: dict[str, tuple[int, ...]] = {}
        self._pushing = threading.Lock()

    def pull(self, records: bool = True) -> None:
        """Replace the local folder with the bucket's. If `records` is False, fetch only what a resume needs."""
        while True:
            found = {key.removeprefix(f"{self.key}/"): entry for key, entry in listed(f"{self.key}/").items()}
            found = {name: entry for name, entry in found.items() if not name.startswith(".")}
            self._tags = {name: entry.tag for name, entry in found.items()}
            shutil.rmtree(self.path, ignore_errors=True)
            self.path.mkdir(parents=True)
            with suppress(FileNotFoundError):  # a live run has pruned something meanwhile
                for name, entry in found.items():
                    if not _is_unfinished(name, found) and (records or name == _STATE or _is_of_a_checkpoint(name)):
                        self._take(name, entry.size, as_stub=not records and "/assets/" in name)
                return

    def first_stranger(self) -> str | None:
        return min((name for name in self._tags if not _is_of_a_checkpoint(name)), default=None)

    def _take(self, name: str, size: int, as_stub: bool) -> None:
        if as_stub or name.endswith(".safetensors"):
            Stub(f"{self.key}/{name}", size).put(self.path / name)
            return
        (path := self.path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bucket().read(f"{self.key}/{name}"))
        self._sent[name] = _version_of(path)

    def push(self, may_write: Callable[..., None]) -> None:
        """Sync the local folder to the bucket, in an order that leaves the run intact if it is interrupted."""
        with self._pushing:
            own = {
                name.removesuffix(ENDING)
                for path in self.path.rglob("*")
                if path.is_file() and "/." not in f"/{(name := path.relative_to(self.path).as_posix())}"
            }
            # Upload manifests after the files that they list, and delete them first. Delete only after all uploads.
            for name in sorted(own, key=lambda name: (name == _STATE, _is_manifest(name), name)):
                self._send(name, may_write)
            for name in sorted(self._tags.keys() - own, key=lambda name: not _is_manifest(name)):
                may_write()
                bucket().delete(f"{self.key}/{name}")
                del self._tags[name]
                self._sent.pop(name, None)

    def _send(self, name: str, may_write: Callable[..., None]) -> None:
        key, path = f"{self.key}/{name}", self.path / name
        if not path.exists():
            if (stub := Stub.at(path)) and stub.key != key:  # its folder was renamed
                may_write()
                bucket().copy(stub.key, key)
                stub._replace(key=key).put(path)
            self._tags.setdefault(name, None)
        elif name.endswith(".safetensors"):
            may_write()
            leave_in_bucket(path, key)
            self._tags[name] = None
        elif (version := _version_of(path)) != self._sent.get(name):
            self._tags[name], self._sent[name] = self._write(key, path, self._tags.get(name), may_write), version

    def _write(self, key: str, path: Path, tag: str | None, may_write: Callable[..., None]) -> str | None:
        """Write conditionally, so that a job that stalled after checking its lease cannot overwrite another's file."""
        may_write()
        if path.stat().st_size > _LARGEST_CONDITIONAL:
            bucket().upload(path, key)
            return None
        content = path.read_bytes()
        while True:
            with suppress(Changed):
                return bucket().write(key, content, tag)
            tag = entry.tag if (entry := bucket().list(key).get(key)) else None
            may_write(afresh=True)


def _version_of(path: Path) -> tuple[int, ...]:
    found = path.stat()
    return found.st_ino, found.st_size, found.st_mtime_ns


def _is_manifest(name: str) -> bool:
    return name.rpartition("/")[2] == _MANIFEST


def _is_of_a_checkpoint(name: str) -> bool:
    return name.startswith("checkpoints/step-") and name.count("/") > 1


def _is_unfinished(name: str, found: Container[str]) -> bool:
    return _is_of_a_checkpoint(name) and "/".join([*name.split("/")[:2], _MANIFEST]) not in found


def local_view(path: Path | str) -> Path:
    """Return a local folder for reading a run or checkpoint. For a URL, all but the weights are downloaded."""
    if not is_address(address := address_of(path)) or Path(path).is_dir():
        return Path(path)
    (mirror := Mirror(key_of(address))).pull()
    return mirror.path
