"""Replacing a dataset so that readers find the earlier one or the new one, never a mixture."""

import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from indexed_data.errors import DataError
from indexed_data.prefix import files_of, staging_folder
from indexed_data.syncing import sync

_VERSION = 1


class Staging:
    """A hidden folder beside the dataset. Write the new files at `new`, then `publish` them."""

    def __init__(self, prefix: Path) -> None:
        self.folder = staging_folder(prefix)
        self.new = self.folder / "new"
        self.journal = self.folder / "journal.json"  # while it exists, a failed job's files are kept
        self.recovered = False  # whether a killed job's finished files were put in place on entry
        self._prefix = prefix
        self._ready = self.folder / "ready.json"

    def publish(self) -> None:
        names = [name for name, path in files_of(self.new)._asdict().items() if path.exists()]
        for name in names:
            sync(getattr(files_of(self.new), name))
        write_json(self._ready, {"version": _VERSION, "files": names})
        self._move_into_place()
        self.journal.unlink(missing_ok=True)

    def _move_into_place(self) -> None:
        """Move the finished files to the prefix. It is safe to call this again after an interruption at any point."""
        names = json.loads(self._ready.read_bytes())["files"]
        new, target, old = files_of(self.new), files_of(self._prefix), files_of(self.folder / "old")
        if new.idx.exists():
            # Nothing opens without an .idx, so it leaves first and arrives last. Old files are moved, not
            # overwritten, because freeing a large one can take minutes.
            for name in ("idx", "description", "bad_rows", "checksums", "origins", "bin"):
                if getattr(target, name).exists() and (name not in names or getattr(new, name).exists()):
                    getattr(target, name).replace(getattr(old, name))
            sync(self._prefix.parent)
            for name in ("bin", "origins", "checksums", "bad_rows", "description", "idx"):
                if getattr(new, name).exists():
                    getattr(new, name).replace(getattr(target, name))
            sync(self._prefix.parent)
        self._ready.unlink()

    def _recover(self) -> None:
        if self._ready.exists():
            self._move_into_place()
            self.recovered = True
        new = files_of(self.new)
        for leftover in (new.idx, new.description, new.checksums, *files_of(self.folder / "old")):
            leftover.unlink(missing_ok=True)

    def _clean_up(self) -> None:
        if not self.journal.exists() and not self._ready.exists():
            shutil.rmtree(self.folder, ignore_errors=True)


@contextmanager
def staged(prefix: Path) -> Iterator[Staging]:
    staging = Staging(prefix)
    for path in files_of(prefix):
        if path.is_dir():
            raise DataError(f"{path} is a folder, where the dataset needs a file. Choose another --output.")
    try:
        staging.folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(FileLock(staging.folder / "lock", blocking=False))
            except Timeout:
                raise DataError(f"Another job is writing {prefix}. Wait for it, or choose another --output.") from None
            stack.callback(staging._clean_up)
            staging._recover()
            yield staging
    except OSError as error:
        raise DataError(f"Cannot write {prefix}: {error}. It needs a folder that is writable and has room.") from error


def write_json(path: Path, value: object) -> None:
    """Replace a small file atomically, even across a power cut."""
    temporary = path.with_suffix(".tmp")
    temporary.write_text(json.dumps(value))
    sync(temporary)
    temporary.replace(path)
