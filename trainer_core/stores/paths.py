"""`StorePath`, and its implementation for the local file system."""

import fcntl
import hashlib
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path
from typing import Any, ClassVar, Self

from indexed_data.syncing import sync
from trainer_core.files import move_into, publish, scratch_beside, whole_folder


class Changed(Exception):
    """Raised when a conditional write finds another version of the file than the one that it expects."""


@dataclass(frozen=True)
class StorePath(ABC):
    """A file or folder, which need not exist. Reading a missing file raises FileNotFoundError."""

    path: Path
    """The path, or for a bucket a `Url`, which only serves to name it."""
    is_local: ClassVar[bool]

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=self.path / name)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def parent(self) -> Self:
        return replace(self, path=self.path.parent)

    def resolve(self) -> Self:
        return replace(self, path=self.path.resolve()) if self.is_local else self

    def is_file(self) -> bool:
        with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return self.size() >= 0
        return False

    def exists(self) -> bool:
        return self.path.exists() if self.is_local else bool(self.names()) or self.is_file()

    def unused(self) -> Self:
        """Returns this path, with a number added if something is there already."""
        paths = (self.parent / f"{self.name}-{number}" for number in count(2))
        return next(path for path in chain([self], paths) if not path.exists())

    def read(self) -> bytes:
        return self.read_version()[0]

    def read_range(self, start: int, size: int) -> bytearray:
        self.read_into(buffer := bytearray(size), start)
        return buffer

    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def read_version(self) -> tuple[bytes, Any]:
        """Returns the file's content, and its version for `put_if`."""

    @abstractmethod
    def read_into(self, buffer: Any, start: int) -> None:
        """Fills a buffer of bytes from the file's position `start`."""

    @abstractmethod
    def blocks(self) -> Iterator[bytes]:
        """Yields the whole file, in parts of a few megabytes."""

    @abstractmethod
    def put(self, content: bytes) -> None:
        """Writes the file. After a crash, it is either the old version or the complete new one."""

    @abstractmethod
    def put_if(self, content: bytes, version: Any) -> Any:
        """Writes the file if it has this version, or for None if it is absent, and returns its new version."""

    @abstractmethod
    def names(self) -> list[str]:
        """Returns the names of the files and folders in this folder, or none if there is no such folder."""

    @abstractmethod
    def delete(self) -> None:
        """Removes the file or the whole folder, if it exists."""

    @abstractmethod
    def move_to(self, target: Self) -> None:
        """Moves this folder. Calling it again completes a move that was interrupted."""

    @abstractmethod
    def writing(self, replaces: bool, put: "Put | None" = None) -> AbstractContextManager[Path]:
        """Yields a local folder, whose files then replace this folder or are added to it. `put` uploads small ones."""


Put = Callable[[StorePath, bytes], None]


class LocalPath(StorePath):
    is_local = True

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> Self:
        return cls(Path(path))

    def size(self) -> int:
        with self.path.open("rb") as file:
            return file.seek(0, os.SEEK_END)

    def read(self) -> bytes:
        return self.path.read_bytes()

    def read_version(self) -> tuple[bytes, Any]:
        return (content := self.read()), hashlib.sha256(content).digest()

    def read_into(self, buffer: Any, start: int) -> None:
        # Read, not mapped: the disk is then used now, inside this rank's wave, and no page stays resident.
        with self.path.open("rb") as file:
            file.seek(start)
            if file.readinto(buffer) != len(buffer):
                raise OSError(f"{self} is truncated")

    def blocks(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            yield from iter(lambda: file.read(1 << 20), b"")

    def put(self, content: bytes) -> None:
        with self._prepared(content) as scratch:
            publish(scratch, self.path)

    def put_if(self, content: bytes, version: Any) -> Any:
        with self._prepared(content) as scratch, self.path.with_name(".put-lock").open("ab") as lock:
            sync(scratch)  # before the lock, so that a process is unlikely to be frozen while it holds that
            fcntl.flock(lock, fcntl.LOCK_EX)
            if version != (self.read_version()[1] if self.is_file() else None):
                raise Changed(self)
            scratch.replace(self.path)
        sync(self.path.parent)
        return hashlib.sha256(content).digest()

    @contextmanager
    def _prepared(self, content: bytes) -> Iterator[Path]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            (scratch := scratch_beside(self.path)).write_bytes(content)
            yield scratch
        finally:
            scratch.unlink(missing_ok=True)

    def names(self) -> list[str]:
        return sorted(path.name for path in self.path.glob("*"))

    def delete(self) -> None:
        if self.path.is_dir():  # renamed first, since a half-deleted folder must not keep its name
            shutil.rmtree(self.path.rename(scratch_beside(self.path)))
        self.path.unlink(missing_ok=True)

    def move_to(self, target: Self) -> None:
        move_into(self.path, target.path)

    @contextmanager
    def writing(self, replaces: bool, put: "Put | None" = None) -> Iterator[Path]:
        if replaces:
            with whole_folder(self.path) as scratch:
                yield scratch
        else:
            self.path.mkdir(parents=True, exist_ok=True)
            yield self.path
