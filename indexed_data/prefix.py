"""The names of the files that make up one dataset."""

import re
from pathlib import Path
from typing import NamedTuple

from indexed_data.errors import DataError

_PAIR_ENDINGS = (".bin", ".idx")
ENDINGS = (*_PAIR_ENDINGS, ".description.json", ".bad-rows.jsonl", ".checksums", ".origins")


class DatasetFiles(NamedTuple):
    bin: Path
    idx: Path
    description: Path
    bad_rows: Path
    checksums: Path
    origins: Path


def as_prefix(path: str | Path) -> Path:
    """Accept PREFIX, PREFIX.bin or PREFIX.idx."""
    path = Path(path).expanduser()
    if path.suffix in _PAIR_ENDINGS and not files_of(path).idx.exists():
        return path.with_suffix("")
    return path


def files_of(prefix: Path) -> DatasetFiles:
    # Not PREFIX.json, which may well be the corpus that was indexed.
    return DatasetFiles(*(Path(f"{prefix}{ending}") for ending in ENDINGS))


def prefix_of(path: Path) -> Path | None:
    """Return the prefix of the dataset that `path` belongs to, or None if it belongs to none."""
    ending = next((ending for ending in ENDINGS if path.name.endswith(ending) and path.name != ending), None)
    prefix = path.with_name(path.name.removesuffix(ending)) if ending else None
    return prefix if prefix and files_of(prefix).idx.exists() else None


def staging_folder(prefix: Path) -> Path:
    return prefix.with_name(f".{prefix.name}.partial")


def names_dataset(path: str | Path) -> bool:
    """Whether `path` means an indexed dataset, complete or not, rather than raw text."""
    path = Path(path).expanduser()
    if path.suffix not in _PAIR_ENDINGS and path.is_file():
        return False
    files = files_of(as_prefix(path))
    return files.idx.is_file() or files.bin.is_file()


def refuse_address(path: str | Path) -> None:
    """Raise DataError for a URL. As a path, s3://bucket/run would only create a local folder named `s3:`."""
    if found := re.match(r"([a-zA-Z][a-zA-Z0-9+.-]+):/+(?:.*@)?(.*)", str(path)):
        url = f"{found[1]}://{found[2]}"
        raise DataError(f"{url} is a URL, but this output must be a local path. Give a local or mounted folder.")
