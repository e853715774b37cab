"""Recognises a Hugging Face dataset's name or URL where a path was expected, and says what to write instead."""

import re
from pathlib import Path

from indexed_data.corpus import check_exists
from indexed_data.errors import DataError
from indexed_data.sources import PACKED_ENDINGS, format_by_name
from trainer_core.recipe.values import expand_path

PREFIX = "hf:"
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


def hub_advice(path: str, reads_hub: bool) -> str | None:
    """What to write if `path` looks like a dataset on the hub. `reads_hub` says whether `hf:` would work."""
    if (name := hub_name(path)) is None:
        return None
    bare = None if path.startswith(PREFIX) else _BARE.fullmatch(path)
    if bare:
        start = f"There is no file or folder {path} in {Path.cwd()}. If it is a dataset on the Hugging Face hub"
    else:
        start = f"{path} is not a local path. To use this dataset from the Hugging Face hub"
    if not reads_hub:
        folder = f"data/{name.rpartition('/')[2]}"
        return (
            f"{start}, download it first, because pretraining data is read from files and not through `hf:`. Run "
            f"`hf download {name} --repo-type dataset --local-dir {folder}`, and name the files in {folder}."
        )
    if bare and bare[3]:
        return f"{start}, write {PREFIX}{path}."
    return (
        f"{start}, write {PREFIX}{name}:SPLIT, as in {PREFIX}{name}:train. "
        f"If the dataset has several subsets, write {PREFIX}{name}:SUBSET:SPLIT."
    )


def refuse_hub_name(path: str, reads_hub: bool) -> None:
    if advice := hub_advice(path, reads_hub):
        raise DataError(advice)


def check_corpus_path(path: str) -> None:
    """Raises DataError unless `path` names raw files or an indexed dataset."""
    refuse_hub_name(path, reads_hub=False)
    check_exists(expand_path(path))
