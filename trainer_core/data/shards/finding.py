"""Tells whether the paths in a recipe name a sharded corpus, and finds its shards. It does not import numpy."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from indexed_data.errors import DataError
from indexed_data.prefix import ENDINGS, as_prefix, names_dataset
from indexed_data.sources import check_exists, files_under, is_side_file
from trainer_core.data.shards.manifest import FILE, UNFINISHED, CorpusManifest, read_manifest
from trainer_core.recipe.hub_datasets import hub_name, names_hub_dataset
from trainer_core.recipe.values import expand_path, filled_in
from trainer_core.stores import StorePath, store_path
from trainer_core.stores.bucket import BucketPath
from trainer_core.stores.copies import files_named_by

_OWN_NAME = re.compile(r"shard-\d{5}-\d{3}")


class Found(NamedTuple):
    """A folder with its manifest, or else one shard's prefix."""

    path: StorePath
    manifest: CorpusManifest | None = None


def find_shards(paths: Sequence[str]) -> list[Found] | None:
    """Returns None if the paths name raw files, or one dataset by its prefix."""
    found = {path: _named_by(filled_in(path), is_alone=len(paths) == 1) for path in paths}
    if not any(found.values()):
        return None
    if raw := next((path for path, shards in found.items() if not shards), None):
        indexed = next(path for path, shards in found.items() if shards)
        raise DataError(
            f"{indexed} is indexed, and is listed with {raw}, which is not or does not exist. "
            "Check that path, index it too, or blend the two with weights."
        )
    return list({one.path.resolve(): one for shards in found.values() for one in shards}.values())


def check_corpus(paths: Sequence[str]) -> list[DataError]:
    """Returns an error for each path that names neither raw files, an indexed dataset nor shards."""
    errors = []
    for path in paths:
        try:
            if not names_hub_dataset(path) and not find_shards([path]) and not _is_one_of_several(path, paths):
                check_exists(expand_path(path))
        except DataError as error:
            errors.append(error)
    return errors


def _is_one_of_several(path: str, paths: Sequence[str]) -> bool:
    return len(paths) > 1 and bool(_named_by(filled_in(path), is_alone=False))


def _named_by(text: str, is_alone: bool) -> list[Found]:
    if not text or hub_name(text):
        return []
    path = store_path(text)
    is_glob = glob.has_magic(text) and not (path.is_local and path.exists())
    if path.is_local and names_dataset(text):
        return [] if is_alone else [Found(store_path(as_prefix(text)))]
    if not is_glob and (manifest := read_manifest(path)[0]):
        return [Found(path, manifest)]
    if not is_glob and (path / UNFINISHED).exists():
        raise DataError(f"{path} is not finished. Wait for the `trainer index` that writes it, or run that again.")
    if isinstance(path, BucketPath):
        files = [file.path for file in files_named_by(path)]
        if is_alone and not is_glob and not any(file.is_relative_to(path.path) and file != path.path for file in files):
            return []
    else:
        matches = map(Path, glob.iglob(text, recursive=True)) if is_glob else [path.path]  # noqa: PTH207
        files = [file for one in matches for file in (files_under(one) if one.is_dir() else [one] * one.exists())]
    prefixes = {_prefix(file) for file in files if file.suffix in (".bin", ".idx")}
    is_ours = (_prefix(file) in prefixes or is_side_file(file) for file in files)
    if not prefixes or not all(is_ours) or not any(store_path(f"{one}.idx").is_file() for one in sorted(prefixes)[:1]):
        return []
    for folder in {store_path(one).parent for one in prefixes if _OWN_NAME.fullmatch(Path(one).name)}:
        if not (folder / FILE).is_file() and (not is_glob or (folder / UNFINISHED).exists()):
            raise DataError(
                f"{folder} has shards from `trainer index` but no {FILE}, so some may be missing. Finish that job, or "
                f"copy the folder again. To read a copy with only some of the shards, write '{folder}/*.idx'."
            )
    return [Found(store_path(prefix)) for prefix in sorted(prefixes)]


def _prefix(file: Path) -> str:
    return next((str(file).removesuffix(ending) for ending in ENDINGS if file.name.endswith(ending)), "")
