"""Turning the files, folders and globs that a user names into a list of files in a fixed order."""

import difflib
import glob
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from indexed_data.digests import HASH_WHOLE_UP_TO, whole_digest
from indexed_data.errors import DataError
from indexed_data.prefix import ENDINGS, names_dataset

STDIN = Path("-")
PACKED_ENDINGS = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2")

_FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".arrows", ".feather"), "arrow"),
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
}
# What `datasets`, Spark and file managers leave beside the data.
_BOOKKEEPING = re.compile(
    r"dataset_(infos?|dict)\.json|state\.json|_success|_(common_)?metadata|thumbs\.db|desktop\.ini", re.IGNORECASE
)
_NOTES = re.compile(r"(readme|licen[cs]e|notice)(\.(md|txt|rst))?", re.IGNORECASE)


def name_of(path: Path) -> str:
    return "standard input" if path == STDIN else str(path)


def is_regular(path: Path) -> bool:
    return path != STDIN and path.is_file()


def format_by_name(path: Path) -> str | None:
    # Not only the last ending counts, because `split` and editors add their own: train.jsonl.01, train.csv.txt.
    return next((_FORMATS[ending] for ending in map(str.lower, reversed(path.suffixes)) if ending in _FORMATS), None)


def unreadable(error: OSError) -> DataError:
    return DataError(f"Cannot read {error.filename}: {error.strerror}. Make it readable, or leave it out.")


def find_files(patterns: Sequence[str], exclude: Collection[Path] = ()) -> list[Path]:
    """The files of each pattern in turn, sorted by name within it. A file that is matched twice is taken once."""
    excluded = {path.resolve() for path in exclude}
    found: dict[Path, Path] = {}
    for pattern in patterns:
        matches = {path: path.resolve() for path in sorted(matching_files(pattern))}
        if excluded.issuperset(matches.values()):
            raise nothing_found(pattern)
        for path, real in matches.items():
            if real not in excluded:
                found.setdefault(real, path)
    return list(found.values())


def state_of(files: list[Path]) -> list[tuple[object, ...]]:
    """Values that change whenever the files do: the contents of a small corpus, the file times of a large one."""
    try:
        stats = [path.stat() for path in files if path != STDIN]
        for path in files:
            if not is_regular(path):
                raise DataError(
                    f"{name_of(path)} is a pipe or device, which cannot be read twice. "
                    "Save it as a file or, for pretraining, run `trainer index` on it."
                )
        if sum(stat.st_size for stat in stats) <= HASH_WHOLE_UP_TO:
            return [(path.suffixes, whole_digest(path)) for path in files]
        # Tools can set the modification time back, but not the change time.
        return [
            (path.suffixes, str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            for path, stat in zip(files, stats, strict=True)
        ]
    except OSError as error:
        raise unreadable(error) from error


def matching_files(pattern: str) -> Iterator[Path]:
    """Yield the files that one path or glob names, in no set order."""
    if not pattern:
        return  # Path("") would be the whole working directory
    if pattern == "-":
        yield STDIN
        return
    path = Path(pattern).expanduser()
    # A name that exists is never a glob: real names hold brackets too.
    names = [str(path)] if path.exists() else glob.iglob(str(path), recursive=True)  # noqa: PTH207
    for match in map(Path, names):
        if match.is_dir():
            yield from data_files(files := list(files_under(match)), set(files))
        else:
            yield match.absolute() if match == STDIN else match


def check_exists(path: str) -> None:
    """Raise DataError unless `path` is a dataset's prefix or matches a file."""
    if not names_dataset(path) and next(matching_files(path), None) is None:
        raise nothing_found(path)


def nothing_found(pattern: str) -> DataError:
    path = Path(pattern).expanduser()
    if pattern and path.is_dir():
        if index := min(path.glob("*.idx"), default=None):
            return DataError(
                f"The folder {pattern} holds no raw files. Did you mean the dataset {index.with_suffix('')}?"
            )
        return DataError(f"The folder {pattern} holds no files to read. Name one that holds the corpus.")
    if any(character in pattern for character in "*?["):
        problem = f"No file matches {pattern}."
    else:
        problem = f"{pattern or 'An empty path'} is not a file, a folder or the prefix of a .bin and .idx."
    if nearest := nearest_existing(path):
        return DataError(f"{problem} Did you mean {nearest}?")
    return DataError(f"{problem} Check the path; a relative one starts at {Path.cwd()}.")


def data_files(files: Iterable[Path], all_files: Collection[Path]) -> list[Path]:
    """A folder's files, without earlier datasets and, among files of rows, without the notes about them."""

    def is_of_a_dataset(path: Path) -> bool:
        stems = (str(path).removesuffix(ending) for ending in ENDINGS if path.name.endswith(ending))
        return any(type(path)(f"{stem}.idx") in all_files for stem in stems)

    files = [path for path in files if not _BOOKKEEPING.fullmatch(path.name) and not is_of_a_dataset(path)]
    others = [path for path in files if not _NOTES.fullmatch(path.name)]
    return others if others and all(map(format_by_name, others)) else files


def is_side_file(path: Path) -> bool:
    return bool(_BOOKKEEPING.fullmatch(path.name) or _NOTES.fullmatch(path.name) or path.name.startswith("."))


def files_under(folder: Path) -> Iterator[Path]:
    """Yields the files in a folder and below it, but not those of a corpus of shards that lies inside it."""

    def refuse(error: OSError) -> None:
        raise DataError(f"Cannot list {error.filename}: {error.strerror}. Make it readable, or leave it out.")

    visited = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        real = Path(parent).resolve()
        is_corpus = "manifest.json" in names and any(name.startswith("shard-") and ".idx" in name for name in names)
        if real in visited or (is_corpus and Path(parent) != folder):  # a link may lead back up the tree
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        yield from (Path(parent, name) for name in names if not name.startswith("."))


def nearest_existing(path: Path) -> Path | None:
    """`path` with its first missing part replaced by the most similar name there."""
    missing = next((part for part in [*reversed(path.parents), path] if not part.exists()), None)
    if missing is None or any(character in missing.name for character in "*?["):
        return None
    try:
        entries = list(missing.parent.iterdir())
    except OSError:
        return None
    names = {entry.stem if entry.suffix in (".bin", ".idx") else entry.name for entry in entries}
    close = difflib.get_close_matches(missing.name, names, n=1)
    return missing.with_name(close[0]) / path.relative_to(missing) if close else None
