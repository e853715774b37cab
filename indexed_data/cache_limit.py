"""Keeps the cache below its size limit, by removing the entries that were used longest ago and are not in use."""

import fcntl
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from indexed_data.errors import DataError

COMPILED = "compiled"
"""torch's own cache, which counts as one entry."""
_DEFAULT = "100G"
_USERS = ".users"
_SCAN_EVERY = 60.0
_lists: dict[tuple[Path, int], tuple[BinaryIO, set[Path]]] = {}


class Entry(NamedTuple):
    folder: Path
    kind: str
    size: int
    used_at: float


def size_limit() -> int:
    text = os.environ.get("ENVTRAINER_CACHE_SIZE") or _DEFAULT
    if not (size := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT])I?B?", text.strip().upper())):
        raise DataError(f"ENVTRAINER_CACHE_SIZE={text} is not a size. Write it as in 500M or 50G.")
    return int(float(size[1]) * 1024 ** ("KMGT".index(size[2]) + 1))


def note_use(root: Path, folder: Path) -> None:
    """Protects an entry for as long as this process lives. Each process lists its entries in a file that it locks."""
    with suppress(OSError):  # a read-only cache is never pruned
        key = root, os.getpid()
        if key in _lists and Path(_lists[key][0].name).exists() and folder in _lists[key][1]:
            return
        with _locked(root, fcntl.LOCK_SH):
            if key not in _lists or not Path(_lists[key][0].name).exists():
                _lists[key] = (root / _USERS / uuid.uuid4().hex).open("ab", buffering=0), set()
                fcntl.flock(_lists[key][0], fcntl.LOCK_EX)
            _lists[key][0].write(os.fsencode(folder.relative_to(root)) + b"\n")
            _lists[key][1].add(folder)
        os.utime(folder)


def entries(root: Path) -> list[Entry]:
    """Returns the cache's entries, the one that was used longest ago first."""
    folders = [manifest.parent for manifest in root.glob("*/*/manifest.json") if manifest.parts[-3] != COMPILED]
    found = []
    for folder in (*folders, *root.glob("*/*.partial"), *root.glob(COMPILED)):
        with suppress(OSError):
            found.append(Entry(folder, folder.relative_to(root).parts[0], size_of(folder), folder.stat().st_mtime))
    return sorted(set(found), key=lambda entry: entry.used_at)


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def make_room(root: Path, limit: int, added: int) -> None:
    """Prunes after an entry of this size was added. The cache is not scanned again for each small one."""
    stamp = root / _USERS / ".scanned"
    with suppress(OSError):
        is_due = not stamp.exists() or time.time() - stamp.stat().st_mtime > _SCAN_EVERY
        if is_due or added > limit / 10_000:
            stamp.touch()
            prune(root, limit)


def prune(root: Path, limit: int) -> list[Entry]:
    """Removes entries until the others fit in `limit` bytes, or are all in use. Returns those that it has removed."""
    found, removed = entries(root), []
    if (excess := sum(entry.size for entry in found) - limit) <= 0:
        return []
    with _locked(root, fcntl.LOCK_EX):
        used = in_use(root)
        for entry in found:
            if excess > 0 and entry.folder.with_name(entry.folder.name.removesuffix(".partial")) not in used:
                with suppress(OSError):  # renamed first, since a half-deleted folder must not keep its name
                    entry.folder.rename(root / _USERS / f".removed-{uuid.uuid4().hex}")
                    removed.append(entry)
                    excess -= entry.size
    for folder in (root / _USERS).glob(".removed-*"):
        shutil.rmtree(folder, ignore_errors=True)
    return removed


def in_use(root: Path) -> set[Path]:
    used = set()
    for path in (root / _USERS).glob("[!.]*"):
        with suppress(OSError), path.open("r+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()  # its process has ended
            except BlockingIOError:
                used |= {root / os.fsdecode(line) for line in file.read().splitlines()}
    return used


@contextmanager
def _locked(root: Path, kind: int) -> Iterator[None]:
    (root / _USERS).mkdir(parents=True, exist_ok=True)
    with (root / _USERS / ".lock").open("a+b") as file:
        fcntl.flock(file, kind)
        yield
