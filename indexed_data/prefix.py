"""The names of the files that make up one dataset."""

from pathlib import Path
from typing import NamedTuple

_PAIR_ENDINGS = (".bin", ".idx")


class DatasetFiles(NamedTuple):
    bin: Path
    idx: Path
    description: Path


def as_prefix(path: str | Path) -> Path:
    """Accept PREFIX, PREFIX.bin or PREFIX.idx."""
    path = Path(path).expanduser()
    if path.suffix in _PAIR_ENDINGS and not files_of(path).idx.exists():
        return path.with_suffix("")
    return path


def files_of(prefix: Path) -> DatasetFiles:
    # Not PREFIX.json, which may well be the corpus that was indexed.
    return DatasetFiles(Path(f"{prefix}.bin"), Path(f"{prefix}.idx"), Path(f"{prefix}.description.json"))


def names_dataset(path: str | Path) -> bool:
    """Whether `path` means an indexed dataset, whole or not, rather than raw text."""
    path = Path(path).expanduser()
    if path.suffix not in _PAIR_ENDINGS and path.is_file():
        return False
    files = files_of(as_prefix(path))
    return files.idx.is_file() or files.bin.is_file()
