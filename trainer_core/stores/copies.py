"""Local copies of what a bucket holds."""

import atexit
import fcntl
import glob
import os
import re
import shutil
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path

from indexed_data.cache import cached_folder, default_cache_dir
from indexed_data.digests import digest_of
from indexed_data.prefix import files_of
from indexed_data.streams import tell
from trainer_core.errors import RunError, UserError
from trainer_core.files import size_in_words
from trainer_core.stores.addresses import key_of
from trainer_core.stores.bucket import Entry, bucket


@cache
def fetched(address: str) -> Path:
    """A file, a folder, a dataset's prefix or a glob, copied once into this node's cache."""
    key = key_of(address)
    if not (entries := _named_by(key)):
        raise UserError(f"there is nothing at s3://{key}; check the URL")

    def fill(folder: Path) -> None:
        size, free = sum(entry.size for entry in entries.values()), shutil.disk_usage(folder).free
        if size > free:
            message = f"s3://{key} takes {size_in_words(size)}, and this node's cache has {size_in_words(free)} free"
            raise UserError(
                f"{message}; set ENVTRAINER_CACHE to a larger disk, or mount the bucket and use its local path"
            )
        tell(f"Copying s3://{key} ({size_in_words(size)}) to this node")
        for name in entries:
            bucket().download(name, folder / "s3" / name)
        if _named_by(key) != entries or any(
            (folder / "s3" / name).stat().st_size != one.size for name, one in entries.items()
        ):
            raise RunError(f"s3://{key} changed while it was being copied; launch again when its upload has finished")

    return cached_folder("stores", digest_of(sorted(entries.items()))[:32], fill) / "s3" / key


def _named_by(key: str) -> dict[str, Entry]:
    if glob.has_magic(key):
        from fsspec.utils import glob_translate

        pattern = re.compile(glob_translate(key))
        return {name: one for name, one in listed(re.split(r"[*?\[]", key)[0]).items() if pattern.match(name)}
    prefixes = {key, key.removesuffix(".bin"), key.removesuffix(".idx")}
    own = {key, *(str(path) for prefix in prefixes for path in files_of(Path(prefix)))}
    found = listed(min(prefixes, key=len) + ("" if "/" in key else "/"))
    return {name: one for name, one in found.items() if name in own or name.startswith(f"{key}/")}


def listed(prefix: str) -> dict[str, Entry]:
    """List the objects under `prefix`, without keys such as `a/../b` that could escape the local folder."""
    return {name: one for name, one in bucket().list(prefix).items() if not {"", ".", ".."} & set(name.split("/"))}


def working_path(key: str) -> Path:
    """Return a private local path for a URL. It is deleted at exit or, after a crash, by the next process."""
    return _own_root(default_cache_dir().absolute() / "stores") / uuid.uuid4().hex / "s3" / key


@cache
def _own_root(parent: Path) -> Path:
    for left in parent.glob("process-*"):
        with suppress(OSError), (left / ".held").open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(left)
    (root := parent / f"process-{uuid.uuid4().hex}").mkdir(parents=True)
    fcntl.flock(os.open(root / ".new", os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX)
    (root / ".new").rename(root / ".held")
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return root
