"""Small notes that nodes leave for each other in the run folder, or in the bucket."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from trainer_core.files import scratch_beside
from trainer_core.stores.addresses import is_address, key_of
from trainer_core.stores.bucket import Changed, bucket

_FOLDER = ".nodes"


class Mailbox(Protocol):
    def names(self) -> list[str]: ...
    def read(self, name: str) -> Any: ...
    def remove(self, name: str) -> None: ...
    def post(self, name: str, note: Any) -> None:
        """Write a note, unless one with that name already exists."""


def open_mailbox(run_dir: Path) -> Mailbox:
    return _InBucket(f"{key_of(run_dir)}/{_FOLDER}/") if is_address(run_dir) else _InFolder(run_dir / _FOLDER)


class _InFolder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def names(self) -> list[str]:
        return [path.name for path in self._folder.glob("[!.]*")]

    def read(self, name: str) -> Any:
        return json.loads((self._folder / name).read_bytes())

    def remove(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)

    def post(self, name: str, note: Any) -> None:
        (scratch := scratch_beside(self._folder / name)).write_text(json.dumps(note))
        with suppress(FileExistsError):
            os.link(scratch, self._folder / name)
        scratch.unlink()


class _InBucket:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def names(self) -> list[str]:
        return [key.removeprefix(self._prefix) for key in bucket().list(self._prefix)]

    def read(self, name: str) -> Any:
        return json.loads(bucket().read(self._prefix + name))

    def remove(self, name: str) -> None:
        bucket().delete(self._prefix + name)

    def post(self, name: str, note: Any) -> None:
        with suppress(Changed):
            bucket().write(self._prefix + name, json.dumps(note).encode(), None)
