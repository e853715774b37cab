"""Finds a recipe's model and tokenizer, in a folder or on the hub."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from trainer_core.errors import Problem, UserError, blaming
from trainer_core.recipe.model import Model
from trainer_core.recipe.values import expand_path

if TYPE_CHECKING:
    from indexed_data.tokenizer import Tokenizer

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "spiece.model")


def check_paths(model: Model) -> Iterator[Problem]:
    for key, name in (("model.path", model.path), ("model.tokenizer", model.tokenizer)):
        if name is None:
            continue
        path = Path(expand_path(name))
        cannot_be_hub_name = name.startswith(("/", ".", "~", "$")) or len(path.parts) > 2
        if cannot_be_hub_name and not path.exists():
            yield Problem(f"there is no folder {path}; give a folder or a hub name", key)
        elif key == "model.path" and path.exists() and not (path / "config.json").is_file():
            inner = path / "model"
            fix = f"did you mean {inner}?" if (inner / "config.json").is_file() else "give a transformers model folder"
            yield Problem(f"{path} has no config.json; {fix}", key)


def model_folder(name: str, files: Sequence[str] = ("*.json",)) -> Path:
    """The folder that holds the model; for a hub name, after downloading `files`."""
    if (path := Path(expand_path(name))).is_dir():
        return path
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    try:
        # A copy that is here already is used as it is: every rank must see the same one, online or not.
        cached = Path(snapshot_download(name, allow_patterns=list(files), local_files_only=True))
        if (cached / "config.json").is_file() and _has_all(cached, files):
            return cached
    except (OSError, ValueError):
        pass
    quiet = files == ("*.json",) and not are_progress_bars_disabled()
    try:
        if quiet:
            disable_progress_bars()
        return Path(snapshot_download(name, allow_patterns=list(files)))
    except Exception as error:
        cause = str(error).strip().splitlines()[0]
        message = f"{name} is not a folder here, and the hub did not give it ({cause}); check the name and your access"
        raise UserError(Problem(message, "model.path")) from None
    finally:
        if quiet:
            enable_progress_bars()


def _has_all(folder: Path, files: Sequence[str]) -> bool:
    return all(any(folder.glob(pattern)) for pattern in files)


def find_tokenizer(model: Model) -> Tokenizer | None:
    """None for a model that comes without one; it can still train on indexed data."""
    from indexed_data.tokenizer import load_tokenizer

    name = model.tokenizer
    if name is None and model.path is not None:
        folder = model_folder(model.path)
        name = model.path if any((folder / file).exists() for file in _TOKENIZER_FILES) else None
    if name is None:
        return None
    with blaming("model.tokenizer"):
        return load_tokenizer(expand_path(name))
