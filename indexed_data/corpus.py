"""Opening what a recipe names as its data: an indexed dataset, or raw files that are indexed on first use.

Recipes are checked through this module, so it imports numpy and the tokenizer only when they are needed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from indexed_data.digests import digest_of, whole_digest
from indexed_data.errors import DataError
from indexed_data.prefix import names_dataset
from indexed_data.sources import STDIN, find_files, is_regular, matching_files, name_of, nothing_found, unreadable

if TYPE_CHECKING:
    from indexed_data.dataset import IndexedDataset
    from indexed_data.read_options import ReadOptions
    from indexed_data.tokenizer import Tokenizer

_HASH_WHOLE_UP_TO = 64 << 20


def check_exists(path: str) -> None:
    """Raise DataError unless `path` is a dataset's prefix or matches a file."""
    if not names_dataset(path) and next(matching_files(path), None) is None:
        raise nothing_found(path)


def open_corpus(
    paths: str | Sequence[str],
    tokenizer: Callable[[], Tokenizer],
    *,
    skip_bad: bool = False,
    cache_dir: Path | None = None,
    **reading: Any,
) -> IndexedDataset:
    """Open one indexed prefix as it is, or raw files, folders and globs through the cache.

    `reading` holds any of the fields of ReadOptions.
    """
    from indexed_data.dataset import IndexedDataset
    from indexed_data.read_options import ReadOptions

    patterns = [paths] if isinstance(paths, str) else list(paths)
    if not patterns:
        raise DataError("The list of data files is empty. Name an indexed dataset or some raw files.")
    indexed = [pattern for pattern in patterns if names_dataset(pattern)]
    if not indexed:
        options = ReadOptions(**reading)
        return IndexedDataset(_index_once(find_files(patterns), tokenizer(), options, skip_bad, cache_dir))
    if len(patterns) > 1:
        raise DataError(
            f"{indexed[0]} is an indexed dataset, which cannot be listed with other data. "
            "Name it alone, join datasets with `trainer merge`, or blend them with weights."
        )
    return IndexedDataset(indexed[0])


def _index_once(
    files: list[Path], tokenizer: Tokenizer, options: ReadOptions, skip_bad: bool, cache_dir: Path | None
) -> Path:
    from indexed_data.cache import cached_folder
    from indexed_data.indexing.indexer import TOKENS_VERSION, index_files

    state = _state_of(files)

    def fill(folder: Path) -> None:
        index_files(files, folder / "corpus", tokenizer, options, skip_bad=skip_bad, resumable=False)
        if _state_of(files) != state:
            raise DataError(
                f"{files[0]} or a file listed with it changed while being indexed. Try again when it is done."
            )

    key = digest_of(TOKENS_VERSION, state, tokenizer.cache_key, tokenizer.eos_id, asdict(options), skip_bad)
    return cached_folder("corpora", key, fill, cache_dir) / "corpus"


def _state_of(files: list[Path]) -> list[tuple[object, ...]]:
    """Values that change whenever the files do: the contents of a small corpus, the file times of a large one."""
    try:
        stats = [path.stat() for path in files if path != STDIN]
        for path in files:
            if not is_regular(path):
                raise DataError(
                    f"{name_of(path)} is a pipe or device, which cannot be read twice. Run `trainer index` on it."
                )
        if sum(stat.st_size for stat in stats) <= _HASH_WHOLE_UP_TO:
            return [(path.suffixes, whole_digest(path)) for path in files]
        # Tools can set the modification time back, but not the change time.
        return [
            (path.suffixes, str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            for path, stat in zip(files, stats, strict=True)
        ]
    except OSError as error:
        raise unreadable(error) from error
