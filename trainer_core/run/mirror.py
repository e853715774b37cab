"""The records of a run in a bucket: its metrics, its logs and whatever plugins write to the run folder.

They are written to a local folder, and uploaded with each checkpoint. A bucket cannot append to a file, so what has
been added to a large one is stored as `appended/NAME/OFFSET` until the launch ends.
"""

import hashlib
import io
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from indexed_data.cache import default_cache_dir
from trainer_core.errors import RankFailure
from trainer_core.prefetch import for_each, in_threads
from trainer_core.stores import StorePath
from trainer_core.stores.bucket import BucketPath
from trainer_core.stores.paths import Put
from trainer_core.stores.scratch import new_folder, writing_to_cache

_APPENDED, _MARK = "appended", ".mirror"
_NOT_RECORDS = re.compile(r"\..*|run\.json|checkpoints|snapshots|abandoned|appended|journal|model|merged(\.old.*)?")
_FULL_PART = 1 << 20


class _Part(NamedTuple):
    file: StorePath
    size: int
    digest: bytes


class Mirror:
    def __init__(self, folder: BucketPath, put: Put) -> None:
        self._folder, self._put, self.local = folder, put, new_folder() / folder.name
        self.local.mkdir()
        (self.local / _MARK).touch()
        self._parts: dict[str, list[_Part]] = {}
        self._sent: dict[str, tuple[int, ...]] = {}

    def download(self, is_wanted: Callable[[str], bool]) -> None:
        def files_in(top: str) -> list[str]:
            return [f"{top}/{name}" for name in (self._folder / top).files()] or [top]

        tops = [top for top in self._folder.names() if not _NOT_RECORDS.fullmatch(top)]
        names = (name for found in in_threads(files_in, tops) for name in found)
        for_each(self.fetch, [name for name in names if is_wanted(name) and not name.endswith(".safetensors")])

    def fetch(self, name: str) -> None:
        with writing_to_cache():
            for file, content in _stored_parts(self._folder, name):
                (self.local / name).parent.mkdir(parents=True, exist_ok=True)
                with (self.local / name).open("ab") as copy:
                    copy.write(content)
                self._parts.setdefault(name, []).append(_part(file, content))
                self._sent[name] = _stamp(self.local / name)

    def check(self) -> None:
        """Raises RankFailure if the local folder has been deleted. What it holds then must not replace the records."""
        if not (self.local / _MARK).exists():
            raise RankFailure(
                f"the cache in {default_cache_dir()} was deleted during the run; launch again to continue from the "
                "last checkpoint. `trainer cache --clear` frees only what no job is using"
            )

    def upload(self, is_last: bool = False) -> None:
        """Uploads what has changed. With `is_last`, each file becomes one object again."""
        files = (path for path in self.local.rglob("*") if path.is_file() and not path.is_symlink())
        names = {name for path in files if "/." not in f"/{(name := path.relative_to(self.local).as_posix())}"}
        if vanished := self._parts.keys() - names:
            time.sleep(1)  # an `rm -r` of the cache may not have reached the mark yet
        self.check()
        # logs/ says how far each tracker has come, so it must not arrive before the trackers' own files.
        for are_logs in (False, True):
            chosen = (name for name in names if name.startswith("logs/") == are_logs)
            for_each(lambda name: self._send(name, is_last), chosen, at_once=8)
        for name in vanished:
            for_each(lambda part: part.file.delete(), self._parts.pop(name))

    def _send(self, name: str, is_last: bool) -> None:
        old, kept = self._parts.get(name, []), list[_Part]()
        with suppress(FileNotFoundError), (self.local / name).open("rb") as file:
            if (stamp := _stamp(self.local / name)) == self._sent.get(name) and not (is_last and len(old) > 1):
                return
            for part in () if is_last else old:
                if part.size < _FULL_PART or _part(part.file, file.read(part.size)) != part:
                    break
                kept.append(part)
            offset = file.seek(sum(part.size for part in kept))
            if (content := file.read()) or not kept:
                target = self._folder / (f"{_APPENDED}/{name}/{offset:012d}" if kept else name)
                kept.append(_part(target, content))
                if kept[-1] not in old:
                    self._put(target, content)
            for_each(lambda stale: stale.delete(), {part.file for part in old} - {part.file for part in kept})
            self._parts[name], self._sent[name] = kept, stamp


def open_record(folder: StorePath, name: str) -> BinaryIO:
    """Opens a file of a run folder, with all that has been appended to it. A missing file is empty."""
    if folder.is_local and (folder / name).is_file() and not (folder / _APPENDED).exists():
        return (folder / name).path.open("rb")
    return io.BytesIO(b"".join(content for _, content in _stored_parts(folder, name)))


def join_parts(folder: StorePath) -> None:
    """Completes the files of a local run folder that was copied from a bucket while its run was live."""
    parts = folder / _APPENDED
    for name in {path.parent.relative_to(parts.path).as_posix() for path in parts.path.rglob("*") if path.is_file()}:
        (folder / name).put(open_record(folder, name).read())
    parts.delete()


def _stored_parts(folder: StorePath, name: str) -> Iterator[tuple[StorePath, bytes]]:
    """Yields the file and each part that continues it. A killed upload may have left others, which do not."""

    def read(file: StorePath) -> bytes | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            return file.read()
        return None

    parent, size = folder / _APPENDED / name, 0
    offsets = {folder / name: 0} | {parent / part: int(part) for part in parent.names() if part.isdecimal()}
    for file, content in zip(offsets, in_threads(read, offsets), strict=True):
        if content is not None and offsets[file] == size:
            size += len(content)
            yield file, content


def _part(file: StorePath, content: bytes) -> _Part:
    return _Part(file, len(content), hashlib.sha256(content).digest())


def _stamp(path: Path) -> tuple[int, ...]:
    found = path.stat()
    return found.st_ino, found.st_size, found.st_mtime_ns
