"""Local copies of the data and models that a recipe names by URL."""

import glob
import re
import shutil
from functools import cache
from itertools import takewhile
from pathlib import Path

from indexed_data.cache import cached_folder
from indexed_data.digests import digest_of
from indexed_data.prefix import files_of
from indexed_data.streams import show_as, tell
from trainer_core.errors import RunError, UserError
from trainer_core.files import size_in_words
from trainer_core.prefetch import for_each
from trainer_core.stores.bucket import BucketPath, Entry
from trainer_core.stores.urls import parse_url


@cache
def fetched(url: str) -> Path:
    """A file, a folder, a dataset's prefix or a glob, copied once into this node's cache."""
    source = BucketPath(parse_url(url))
    scheme = source.path.parts[0]
    if not (entries := files_named_by(source)):
        raise UserError(f"there is nothing at {source}; check the URL")

    def inside(folder: Path, path: BucketPath) -> Path:
        return folder.joinpath(scheme[:-1], *path.path.parts[1:])

    def fill(folder: Path) -> None:
        size, free = sum(entry.size for entry in entries.values()), shutil.disk_usage(folder).free
        if size > free:
            message = f"{source} takes {size_in_words(size)}, and this node's cache has {size_in_words(free)} free"
            advice = f", or stream it by writing '{source}.id[x]'" if any(".idx" in one.name for one in entries) else ""
            raise UserError(f"{message}; set ENVTRAINER_CACHE to a larger disk{advice}")
        tell(f"Copying {source} ({size_in_words(size)}) to this node")
        for_each(lambda file: file.download(inside(folder, file)), entries, at_once=4)
        if files_named_by(source) != entries:
            raise RunError(f"{source} changed while it was being copied; launch again when its upload has finished")

    folder = cached_folder("stores", digest_of(sorted((str(file), one) for file, one in entries.items())), fill)
    show_as(f"{folder}/{scheme[:-1]}/", f"{scheme}//")
    return inside(folder, source)


def files_named_by(source: BucketPath) -> dict[BucketPath, Entry]:
    if glob.has_magic(source.key):
        from fsspec.utils import glob_translate

        pattern = re.compile(glob_translate(source.key))
        folder = BucketPath(type(source.path)(*takewhile(lambda part: not glob.has_magic(part), source.path.parts)))
        return {folder / name: one for name, one in folder.files().items() if pattern.match((folder / name).key)}
    prefixes = {source.name, source.name.removesuffix(".bin"), source.name.removesuffix(".idx")}
    names = {source.name, *(file.name for prefix in prefixes for file in files_of(Path(prefix)))}
    beside = (source.parent / name for name in names if source.key)
    found = {file: entry for file in beside if (entry := file.entry())}
    return found | {source / name: one for name, one in source.files().items()}
