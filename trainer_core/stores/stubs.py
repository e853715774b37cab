"""Weights stay in the bucket. In a local copy of a folder, a small file in their place says where they are."""

import io
import json
from pathlib import Path
from typing import Any, NamedTuple

from trainer_core.stores.bucket import Ranges, bucket

ENDING = ".stored"


class Stub(NamedTuple):
    key: str
    size: int

    @classmethod
    def at(cls, path: Path) -> "Stub | None":
        """Return the stub that replaces the file at `path`, or None if there is none."""
        own = path.with_name(path.name + ENDING)
        return cls(*json.loads(own.read_bytes())) if own.is_file() else None

    def put(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_name(path.name + ENDING).write_text(json.dumps(self))


def open_stored(path: Path) -> Any:
    """Open a file for reading, either locally or through its stub from the bucket."""
    stub = None if path.exists() else Stub.at(path)
    if stub is None:
        return path.open("rb")
    return Ranges(*stub, version=(path, path.with_name(path.name + ENDING).stat().st_mtime_ns))


def size_of(path: Path) -> int:
    with open_stored(path) as file:
        return int(file.seek(0, io.SEEK_END))


def leave_in_bucket(path: Path, key: str) -> None:
    bucket().upload(path, key)
    Stub(key, path.stat().st_size).put(path)
    path.unlink()
