"""`StorePath` for S3, Google Cloud Storage and Azure Blob Storage.

A bucket cannot rename a folder. A folder's `manifest.json` is therefore written last and deleted first.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self, cast
from urllib.parse import urlsplit

from indexed_data.digests import digest_of
from indexed_data.streams import tell
from trainer_core.errors import RunError
from trainer_core.prefetch import for_each, in_threads
from trainer_core.stores import s3
from trainer_core.stores.client import request
from trainer_core.stores.paths import Changed, LocalPath, Put, StorePath
from trainer_core.stores.scratch import BLOCK, BlockCache, scratch_folder
from trainer_core.stores.urls import Url

_MOST_PARTS = 10_000
_LAST = "manifest.json"


class Vanished(RunError):
    """Raised when a file that was there is deleted before it has been read."""


class Entry(NamedTuple):
    size: int
    etag: str


@dataclass(frozen=True)
class BucketPath(StorePath):
    cache: BlockCache | None = field(default=None, compare=False)
    """Where the blocks that have been read are kept. Only files that do not change may be read with one."""
    is_local = False

    @property
    def key(self) -> str:
        return "/".join(self.path.parts[2:])

    @property
    def host(self) -> str:
        """The name of a machine that serves the bucket."""
        if self.path.parts[0] == "s3:":
            return str(urlsplit(s3.session()[1].meta.endpoint_url).hostname)
        azure = os.getenv(
            "AZURE_STORAGE_ENDPOINT", f"//{os.getenv('AZURE_STORAGE_ACCOUNT_NAME')}.blob.core.windows.net"
        )
        return str(urlsplit(azure).hostname) if self.path.parts[0] == "az:" else "storage.googleapis.com"

    def _request(self, call: Callable[[Any], Any], is_slow: bool = False) -> Any:
        return request(cast(Url, self.path), call, is_slow)

    def _kept(self, label: object, fetch: Callable[[], Any]) -> Path | None:
        return self.cache.file(f"{digest_of(str(self))}-{label}", fetch) if self.cache else None

    def size(self) -> int:
        if not self.key:
            raise IsADirectoryError(str(self))
        fetch = partial(self._request, lambda store: str(store.head(self.key)["size"]).encode())
        return int(kept.read_bytes() if (kept := self._kept("size", fetch)) else fetch())

    def entry(self) -> Entry | None:
        with suppress(FileNotFoundError):
            found = self._request(lambda store: store.head(self.key))
            return Entry(found["size"], found["e_tag"])
        return None

    def read_version(self) -> tuple[bytes, Any]:
        version, content = self._request(lambda store: (_version((got := store.get(self.key)).meta), got.bytes()))
        return bytes(content), version

    def _range(self, start: int, stop: int) -> Any:
        return self._request(lambda store: store.get_range(self.key, start=start, end=stop))

    def fetch_block(self, number: int) -> Path | None:
        """Returns the file in the cache that holds a block, or None if the block cannot be kept."""
        return self._kept(number, partial(self._range, number * BLOCK, (number + 1) * BLOCK))

    def _within_block(self, start: int, stop: int) -> Any:
        kept = self.fetch_block(start // BLOCK)
        return LocalPath(kept).read_range(start % BLOCK, stop - start) if kept else self._range(start, stop)

    def _parts(self, start: int, stop: int) -> Iterator[Any]:
        edges = [start, *range((start // BLOCK + 1) * BLOCK, stop, BLOCK), stop] if start < stop else []
        return in_threads(lambda place: self._within_block(*edges[place : place + 2]), range(len(edges) - 1))

    def read_into(self, buffer: Any, start: int) -> None:
        view = memoryview(buffer)
        try:
            for part in self._parts(start, start + len(view)):
                view[: len(part)] = memoryview(part)
                view = view[len(part) :]
        except FileNotFoundError:
            raise Vanished(f"{self} is missing, or was deleted while it was being read") from None
        if len(view):
            raise OSError(f"{self} is truncated")

    def blocks(self) -> Iterator[bytes]:
        return self._parts(0, self.size())

    def download(self, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("wb") as opened:
            opened.writelines(self.blocks())

    def put(self, content: bytes | Path) -> None:
        size = content.stat().st_size if isinstance(content, Path) else len(content)
        part = max(2 * BLOCK, size // _MOST_PARTS + 1)
        self._request(lambda store: store.put(self.key, content, chunk_size=part), is_slow=size > 1 << 20)

    def put_if(self, content: bytes, version: Any) -> Any:
        try:
            call = lambda store: store.put(self.key, content, mode=version or "create")  # noqa: E731
            return _version(self._request(call, is_slow=len(content) > 1 << 20))
        except Changed:
            with suppress(FileNotFoundError):  # a try whose reply was lost may have gone through
                if (found := self.read_version())[0] == content:
                    return found[1]
            raise

    def names(self) -> list[str]:
        found = self._request(lambda store: store.list_with_delimiter(self.key))
        keys = {*found["common_prefixes"], *(entry["path"] for entry in found["objects"])} - {self.key}
        return sorted(key.rpartition("/")[2] for key in keys)

    def files(self) -> dict[str, Entry]:
        """Returns all files in this folder and below it, by their paths within it."""
        found = self._request(lambda store: store.list(self.key).collect())
        # Some tools store an empty object for each folder.
        folders = {self.key, *(str(parent) for entry in found for parent in Path(entry["path"]).parents)}
        files = (entry for entry in found if entry["path"] not in folders)
        return {entry["path"][len(self.key) :].lstrip("/"): Entry(entry["size"], entry["e_tag"]) for entry in files}

    def delete(self) -> None:
        for names in (*reversed(_manifests_last(self.files())), [""]):
            for_each(lambda name: (self / name).delete_file(), names)

    def delete_file(self) -> None:
        with suppress(FileNotFoundError):
            self._request(lambda store: store.delete(self.key))

    def move_to(self, target: Self) -> None:
        files = self.files()
        for names in _manifests_last(files):
            for_each(lambda name: (self / name)._copy_to(target / name, files[name].size), names)
        self.delete()

    def _copy_to(self, target: Self, size: int) -> None:
        if self.path.parts[0] != "s3:" or size <= s3.LARGEST_PLAIN_COPY:
            self._request(lambda store: store.copy(self.key, target.key), is_slow=True)
            return
        try:
            s3.copy_in_parts(self.path.parts[1], self.key, target.key)
        except Exception as error:
            raise RunError(f"cannot copy {self} to {target} ({error}); launch again") from None

    @contextmanager
    def writing(self, replaces: bool, put: Put | None = None) -> Iterator[Path]:
        def upload(name: str) -> None:
            if put and (folder / name).stat().st_size <= BLOCK:
                put(self / name, (folder / name).read_bytes())
            else:
                (self / name).put(folder / name)

        with scratch_folder() as folder:
            yield folder
            if replaces:
                self.delete()
            files = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
            for names in _manifests_last(files):
                for_each(upload, names, at_once=4)

    def abort_uploads(self, after: str = "/") -> None:
        """Removes the parts that killed uploads to this folder have left. S3 bills them, but lists them nowhere."""
        try:
            if self.path.parts[0] == "s3:":
                s3.abort_uploads(self.path.parts[1], f"{self.key}{after}".lstrip("/"))
        except Exception as error:
            tell(f"note: cannot remove unfinished uploads from {self} ({error}); let a lifecycle rule remove them")


def _version(reply: Any) -> dict[str, Any]:
    return {key: reply[key] for key in ("e_tag", "version") if reply[key]}


def _manifests_last(names: Iterable[str]) -> list[list[str]]:
    return [[name for name in names if (Path(name).name == _LAST) == is_last] for is_last in (False, True)]
