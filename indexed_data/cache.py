"""A cache of folders, each built once however many threads and processes ask for it together."""

import json
import os
import shutil
from collections.abc import Callable, Iterable
from itertools import compress
from pathlib import Path

from filelock import FileLock

from indexed_data.cache_limit import make_room, note_use, size_limit, size_of
from indexed_data.digests import digest_of, sampled_digest
from indexed_data.errors import DataError
from indexed_data.sources import state_of
from indexed_data.syncing import sync

_MANIFEST = "manifest.json"
_VERSION = 1


def default_cache_dir() -> Path:
    if chosen := os.environ.get("ENVTRAINER_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "envtrainer"


def cached_folder(
    kind: str,
    key: str,
    fill: Callable[[Path], None],
    cache_dir: Path | None = None,
    depends_on: Callable[[], Iterable[Path]] = tuple,
) -> Path:
    """Return the folder for `key`. If it is absent or damaged, `fill` first writes its files into an empty one.

    `depends_on` is called after `fill`, and returns the files that it read. A change to one makes the folder stale.
    """
    root = Path(cache_dir or default_cache_dir()).absolute()
    folder = root / kind / key
    note_use(root, folder)
    if _is_whole(folder):
        return folder
    limit = size_limit()
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f"{key}.lock")):
            if not _is_whole(folder):
                _build(folder, fill, depends_on)
        make_room(root, limit, size_of(folder))
    except OSError as error:
        raise DataError(
            f"Cannot write to the cache in {root}: {error}. Set ENVTRAINER_CACHE to a writable folder with free space."
        ) from error
    return folder


def _build(folder: Path, fill: Callable[[Path], None], depends_on: Callable[[], Iterable[Path]]) -> None:
    staging = folder.with_name(f"{folder.name}.partial")
    shutil.rmtree(staging, ignore_errors=True)  # left by a builder that was killed
    staging.mkdir()
    try:
        fill(staging)
        for path in _files(staging):
            # Only samples of large files are checked later, so a power cut must not leave holes in them.
            sync(path)
        (staging / _MANIFEST).write_text(json.dumps(_manifest(staging, depends_on())))
        shutil.rmtree(folder, ignore_errors=True)
        staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _is_whole(folder: Path) -> bool:
    try:
        stored = json.loads((folder / _MANIFEST).read_bytes())
        return stored == _manifest(folder, map(Path, stored.get("inputs", ())))
    except (OSError, ValueError, AttributeError, TypeError):
        return False


def _manifest(folder: Path, inputs: Iterable[Path]) -> dict[str, object]:
    digests = {}
    for path in _files(folder):
        with path.open("rb") as file:
            digests[path.relative_to(folder).as_posix()] = sampled_digest(file)
    manifest = {"version": _VERSION, "files": digests}
    names = sorted(map(str, inputs))
    return manifest | {"inputs": names, "state": _state(list(map(Path, names)))} if names else manifest


def _state(paths: list[Path]) -> str | None:
    """Return a digest of the files' state, or None if one is unreadable."""
    is_there = list(map(os.path.isfile, paths))
    try:
        return digest_of(is_there, state_of(list(compress(paths, is_there))))
    except DataError:
        return None


def _files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("[!.]*") if path.is_file() and path != folder / _MANIFEST]
