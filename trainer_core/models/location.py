"""Finds a recipe's model and tokenizer, in a folder or on the hub."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from trainer_core.errors import Problem, UserError, blaming, how_to_install
from trainer_core.recipe.model import Model
from trainer_core.recipe.values import expand_path

if TYPE_CHECKING:
    from indexed_data.tokenizer import Tokenizer

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "spiece.model")


def check_model(model: Model) -> Iterator[Problem]:
    adapter = model.lora.adapter if model.lora else None
    named = {"path": model.path, "tokenizer": model.tokenizer, "chat_template": model.chat_template}
    for key, name in (named | {"lora.adapter": adapter}).items():
        if name is None:
            continue
        path = Path(expand_path(name))
        cannot_be_hub_name = name.startswith(("/", ".", "~", "$")) or len(path.parts) > 2 or path.suffix == ".jinja"
        if cannot_be_hub_name and not path.exists():
            kind = "file" if path.suffix == ".jinja" else "folder"
            yield Problem(f"there is no {kind} {path}; give a {kind} or a hub name", f"model.{key}")
        elif key == "path" and path.exists() and not ((path / "config.json").is_file() or is_mistral_folder(path)):
            yield Problem(f"{path} has no config.json; {_instead_of(path)}", "model.path")
    if model.lora is not None and find_spec("peft") is None:
        yield Problem(f"LoRA needs the peft package; {how_to_install('peft')}", "model.lora")


def _instead_of(path: Path) -> str:
    if (path / "adapter_config.json").is_file():
        return "it is an adapter: name its base here and it in model.lora.adapter, or use `trainer export --merge`"
    inner = path / "model"
    return f"did you mean {inner}?" if (inner / "config.json").is_file() else "give a transformers model folder"


def is_mistral_folder(folder: Path) -> bool:
    """Whether it holds a model in Mistral's own layout alone."""
    return (folder / "params.json").is_file() and not (folder / "config.json").is_file()


def model_folder(name: str, files: Sequence[str] = ("*.json",), key: str = "model.path") -> Path:
    """The folder that holds the model; for a hub name, after downloading `files`."""
    if (path := Path(expand_path(name))).is_dir():
        return path
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    try:
        # A copy that is here already is used as it is: every rank must see the same one, online or not.
        cached = Path(snapshot_download(name, allow_patterns=list(files), local_files_only=True))
        if (key != "model.path" or (cached / "config.json").is_file()) and _has_all(cached, files):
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
        raise UserError(Problem(message, key)) from None
    finally:
        if quiet:
            enable_progress_bars()


def _has_all(folder: Path, files: Sequence[str]) -> bool:
    return all(any(folder.glob(pattern)) for pattern in files)


def find_tokenizer(model: Model) -> Tokenizer | None:
    """None for a model that comes without one; it can still train on indexed data."""
    from indexed_data.tokenizer import load_tokenizer
    from trainer_core.models.mistral_tokenizer import MistralTokenizer, native_file
    from trainer_core.models.tokenizer import changed

    name, is_changed = model.tokenizer or model.path, bool(model.chat_template or model.add_tokens)
    if name is None:
        return None
    place = Path(expand_path(name)) if model.tokenizer else model_folder(name)
    native = native_file(place)
    with blaming("model.tokenizer"):
        if native is not None and not (is_changed and (place / "tokenizer.json").is_file()):
            if is_changed:
                key = "model.chat_template" if model.chat_template else "model.add_tokens"
                raise UserError(Problem(f"{native} fixes its tokens and chat format; remove this key", key))
            return MistralTokenizer(native)
        if not model.tokenizer and not any((place / file).exists() for file in _TOKENIZER_FILES):
            return None
        tokenizer = load_tokenizer(expand_path(name))
        return changed(tokenizer, model) if is_changed else tokenizer
