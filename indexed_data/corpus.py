"""Opening what a recipe names as its data: an indexed dataset, or raw files that are indexed on first use."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from indexed_data.cache import cached_folder
from indexed_data.dataset import IndexedDataset
from indexed_data.digests import digest_of
from indexed_data.errors import DataError
from indexed_data.prefix import ENDINGS, names_dataset
from indexed_data.read_options import ReadOptions
from indexed_data.sources import find_files, state_of
from indexed_data.streams import with_urls
from indexed_data.tokenizer import Tokenizer


def open_corpus(
    paths: str | Sequence[str],
    tokenizer: Callable[[], Tokenizer],
    *,
    bos: bool | None = None,
    skip_bad: bool = False,
    **reading: Any,
) -> IndexedDataset:
    """Open one indexed prefix as it is, or raw files, folders and globs through the cache.

    `reading` holds any of the fields of ReadOptions.
    """
    patterns = [paths] if isinstance(paths, str) else list(paths)
    if not patterns:
        raise DataError("The list of data files is empty. Name an indexed dataset or some raw files.")
    indexed = [pattern for pattern in patterns if names_dataset(pattern)]
    if not indexed:
        options = ReadOptions(**reading)
        settings = {"bos": bos, "skip_bad": skip_bad}
        dataset = IndexedDataset(_index_once(files := find_files(patterns), tokenizer(), options, settings))
        dataset.source_names = [with_urls(str(file)) for file in files]  # equal files share an entry in the cache
        return dataset
    if len(patterns) > 1:
        raise DataError(
            f"{indexed[0]} is an indexed dataset, which cannot be listed with other data. "
            "Name it alone, or blend them with weights."
        )
    return IndexedDataset(indexed[0])


def _index_once(files: list[Path], tokenizer: Tokenizer, options: ReadOptions, settings: dict[str, Any]) -> Path:
    from indexed_data.indexing.indexer import TOKENS_VERSION, index_files

    state = state_of(files)

    def fill(folder: Path) -> None:
        index_files(files, folder / "corpus", tokenizer, options, resumable=False, **settings)
        if state_of(files) != state:
            raise DataError(
                f"{files[0]} or a file listed with it changed while being indexed. Try again when it is complete."
            )

    marks = [tokenizer.bos_id, tokenizer.eos_id, tokenizer.adds_bos]
    key = digest_of(TOKENS_VERSION, ENDINGS, state, tokenizer.cache_key, marks, asdict(options), settings)
    return cached_folder("corpora", key, fill) / "corpus"
