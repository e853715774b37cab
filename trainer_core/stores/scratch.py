"""Folders in the cache that hold files on their way to or from a bucket, and go when their process ends."""

import atexit
import fcntl
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from indexed_data.cache import default_cache_dir
from indexed_data.streams import tell
from trainer_core.errors import RunError

BLOCK = 8 << 20


@contextmanager
def writing_to_cache() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise
    except OSError as error:
        raise cache_error(error) from None


def cache_error(cause: object) -> RunError:
    fix = "set ENVTRAINER_CACHE to a writable folder with more room"
    return RunError(f"cannot write to this node's cache, {default_cache_dir()} ({cause}); {fix}")


def new_folder() -> Path:
    """Makes a folder that is deleted at exit or, after a crash, by the next process."""
    with writing_to_cache():
        (folder := _own_root(default_cache_dir().absolute() / "stores") / uuid.uuid4().hex).mkdir(parents=True)
    return folder


@contextmanager
def scratch_folder() -> Iterator[Path]:
    folder = new_folder()
    try:
        with writing_to_cache():
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned(parent: Path) -> None:
    for left in parent.glob("process-*"):
        with suppress(OSError), (left / ".held").open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(left)


@cache
def _own_root(parent: Path) -> Path:
    remove_abandoned(parent)
    (root := parent / f"process-{uuid.uuid4().hex}").mkdir(parents=True)
    fcntl.flock(os.open(root / ".new", os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX)
    (root / ".new").rename(root / ".held")
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return root


@dataclass(frozen=True)
class BlockCache:
    """Downloaded blocks, which a node's ranks share, so that the node fetches each once."""

    folder: Path
    reserve: int
    """The bytes to leave free on the disk."""

    def file(self, name: str, fetch: Callable[[], Any]) -> Path | None:
        """Returns the file with the bytes that `fetch` gives, or None if there is no room for it."""
        if (file := self.folder / name).exists():
            return file
        if not self.folder.is_dir():
            return None
        if shutil.disk_usage(self.folder).free < self.reserve + 16 * BLOCK:  # that many are fetched at once
            _note_full(self)
            return None
        with writing_to_cache(), (self.folder / f"{name}.part").open("ab") as part:
            fcntl.flock(part, fcntl.LOCK_EX)
            if not file.exists():
                part.truncate(0)
                part.write(fetch())
                part.flush()
                Path(part.name).rename(file)
        return file


@cache
def _note_full(blocks: BlockCache) -> None:
    tell(f"note: the disk of {default_cache_dir()} has no room for the whole checkpoint, so parts are downloaded twice")
