"""Opens `hf:` sources, and says what to write for a Hugging Face dataset that is named in any other way."""

import re
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from indexed_data.cache import cached_folder
from indexed_data.digests import digest_of
from indexed_data.errors import DataError
from indexed_data.sources import PACKED_ENDINGS, format_by_name
from indexed_data.streams import show_as
from trainer_core.errors import how_to_install
from trainer_core.recipe.values import expand_path

PREFIX = "hf:"
_COPY = "rows.parquet"
_NAME = r"[A-Za-z0-9][\w.-]*"
_URL = re.compile(rf"(?:(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/|hf://)datasets/({_NAME}(?:/{_NAME})?).*")
_BARE = re.compile(rf"(({_NAME})/{_NAME})(:.+)?")
_FILE_ENDINGS = (".txt", ".md", ".bin", ".idx", *PACKED_ENDINGS)
_USUAL_FOLDERS = ("data", "dataset", "datasets", "corpus", "corpora", "runs")


def hub_name(path: str) -> str | None:
    """Returns the dataset that `path` seems to name on the hub, unless it is a path on this machine."""
    if path.startswith(PREFIX) and not path.startswith("hf://"):
        return path.removeprefix(PREFIX).partition(":")[0]
    if (url := _URL.fullmatch(path)) and not Path(path.partition("/")[0]).exists():
        return url[1]
    if not (bare := _BARE.fullmatch(path)):
        return None
    name, owner = bare[1], bare[2]
    is_file_name = format_by_name(Path(name)) is not None or name.lower().endswith(_FILE_ENDINGS)
    return None if is_file_name or owner in _USUAL_FOLDERS or Path(owner).exists() else name


def hub_advice(path: str) -> str | None:
    """What to write if `path` looks like a dataset on the hub."""
    if (name := hub_name(path)) is None:
        return None
    bare = None if path.startswith(PREFIX) else _BARE.fullmatch(path)
    if bare:
        start = f"There is no file or folder {path} in {Path.cwd()}. If it is a dataset on the Hugging Face hub"
    else:
        start = f"{path} is not a local path. To use this dataset from the Hugging Face hub"
    if bare and bare[3]:
        return f"{start}, write {PREFIX}{path}."
    return (
        f"{start}, write {PREFIX}{name}:SPLIT, as in {PREFIX}{name}:train. "
        f"If the dataset has several subsets, write {PREFIX}{name}:SUBSET:SPLIT."
    )


def names_hub_dataset(path: str) -> bool:
    """Whether `path` is an `hf:` source. Raises DataError if it is a dataset on the hub in any other spelling."""
    if path.startswith("hf://") or not path.startswith(PREFIX):
        if advice := hub_advice(path):
            raise DataError(advice)
        return False
    _dataset_parts(path)
    if find_spec("datasets") is None:
        raise DataError(f"{path} needs the datasets package; {how_to_install('datasets')}")
    return True


def local_corpus_paths(paths: Sequence[str]) -> list[str]:
    """Returns local paths for a corpus's files, after downloading those in buckets and on the hub."""
    return [own for path in paths for own in (_files_of(path) if names_hub_dataset(path) else [expand_path(path)])]


def _files_of(path: str) -> list[str]:
    """Returns the Arrow files in which `datasets` keeps a split or, for a slice of one, a copy of its rows."""
    import datasets

    dataset = open_dataset(path)
    files = [found["filename"] for found in dataset.cache_files]
    if dataset._indices is not None or len(dataset) != sum(len(datasets.Dataset.from_file(file)) for file in files):
        key = digest_of(path, dataset._fingerprint)
        files = [str(cached_folder("hub-datasets", key, lambda new: dataset.to_parquet(new / _COPY)) / _COPY)]
    for file in files:
        show_as(file, path if len(files) == 1 else f"{path} ({Path(file).name})")
    return files


def _dataset_parts(path: str) -> tuple[str, str | None, str]:
    # A split may be a slice with a colon of its own, as in train[:100].
    name, *rest = re.split(r":(?![^\[]*\])", path.removeprefix(PREFIX))
    if not name or len(rest) not in (1, 2) or not all(rest):
        raise DataError(f"Write {path} as hf:NAME:SPLIT or hf:NAME:SUBSET:SPLIT, as in hf:openai/gsm8k:main:train.")
    return expand_path(name), rest[0] if len(rest) == 2 else None, rest[-1]


def open_dataset(path: str) -> Any:
    import datasets

    name, subset, split = _dataset_parts(path)
    try:
        if (Path(name) / "dataset_dict.json").is_file():
            return datasets.load_from_disk(name)[split]
        return datasets.load_dataset(name, subset, split=split)
    except Exception as error:  # the hub's client, the file system and Arrow each raise their own
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:400]
        raise DataError(f"Cannot load {path} ({cause}). Check its name, subset and split, and your access.") from None
