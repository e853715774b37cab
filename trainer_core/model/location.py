"""Finds a recipe's model and tokenizer, in a folder or on the hub."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from indexed_data.errors import DataError
from trainer_core.errors import Problem, UserError, blaming, how_to_install
from trainer_core.recipe.model import Model
from trainer_core.recipe.values import expand_path

if TYPE_CHECKING:
    from indexed_data.tokenizer import Tokenizer

FOR_MORE_TOKENS = "name the missing tokens in model.add_tokens, or raise vocab_size if the model trains from scratch"
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "spiece.model")


def check_model(model: Model) -> Iterator[Problem]:
    for key, name in _named(model).items():
        path = Path(expand_path(name))
        cannot_be_hub_name = name.startswith(("/", ".", "~", "$")) or len(path.parts) > 2 or path.suffix == ".jinja"
        if cannot_be_hub_name and not path.exists():
            kind = "file" if path.suffix == ".jinja" else "folder"
            yield Problem(f"there is no {kind} {path}; give a {kind} or a hub name", f"model.{key}")
        elif key == "path" and path.exists() and not ((path / "config.json").is_file() or is_mistral_folder(path)):
            yield Problem(f"{path} has no config.json; {_instead_of(path)}", "model.path")
    if model.revision is not None and Path(expand_path(str(model.path))).is_dir():
        yield Problem(f"{model.path} is a folder, which has no revisions; remove this", "model.revision")
    if model.quantize and find_spec("bitsandbytes") is None:
        yield Problem(f"needs the bitsandbytes package; {how_to_install('bitsandbytes')}", "model.quantize")
    if model.lora is not None and find_spec("peft") is None:
        yield Problem(f"LoRA needs the peft package; {how_to_install('peft')}", "model.lora")


def _named(model: Model) -> dict[str, str]:
    named = {"path": model.path, "tokenizer": model.tokenizer, "chat_template": model.chat_template}
    named["lora.adapter"] = model.lora.adapter if model.lora else None
    return {key: name for key, name in named.items() if name is not None}


def pinned(model: Model, known: Mapping[str, str] | None) -> Model:
    """Pins each Hub name to a commit: the `known` one in a resumed run, or else the newest."""
    copy = model.model_copy()
    copy._commits = {}
    # The adapter first, since it knows its base's commit.
    for name in dict.fromkeys(reversed(_named(model).values())):
        if name in ("bytes", "plain") or Path(expand_path(name)).exists():
            continue
        from indexed_data.tokenizer.location import hub_commit

        key, asked = _with_revision(model, name)
        if name == model.path and asked is None and key not in (known or {}):
            asked = _adapters_revision(copy)
        with suppress(DataError):  # whatever needs the files says what is wrong
            copy._commits[key] = (known or {}).get(key) or hub_commit(name, asked, prefer_cached=known is not None)
    return copy


def _adapters_revision(model: Model) -> str | None:
    with suppress(UserError, OSError, ValueError):  # whatever reads the adapter says what is wrong
        if (folder := adapter_folder(model)) is not None:
            config = dict(json.loads((folder / ADAPTER_FILES[0]).read_bytes()))
            return config.get("revision") if config.get("base_model_name_or_path") == model.path else None
    return None


def with_trained_config(model: Model, stored: Mapping[str, Any], file: Path) -> Model:
    """Attaches a checkpoint's config `file`, unless `model.config` differs from that in the `stored` section."""
    if model.path is None or stored["config"] != model.config:
        return model
    copy = model.model_copy()
    with suppress(FileNotFoundError, ValueError):  # damage is reported with the checkpoint
        copy._trained_config = json.loads(file.read_bytes())
    return copy


def is_at_hand(name: str, revision: str | None) -> bool:
    """Whether a model's weights can be read with no download."""
    from huggingface_hub import snapshot_download

    folder = Path(name)
    if not folder.is_dir():
        try:
            folder = Path(snapshot_download(name, revision=revision, allow_patterns="*.json", local_files_only=True))
        except (OSError, ValueError):
            return False
    return any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*.bin"))


def commits_of(model: Model) -> dict[str, str]:
    return model._commits


def revision_of(model: Model, name: str) -> str | None:
    key, asked = _with_revision(model, name)
    return model._commits.get(key, asked)


def _with_revision(model: Model, name: str) -> tuple[str, str | None]:
    asked = model.revision if name == model.path else None
    return f"{name}@{asked or 'main'}", asked


def _instead_of(path: Path) -> str:
    if (path / ADAPTER_FILES[0]).is_file():
        return "it is an adapter: put it in model.lora.adapter and its base model here, or use `trainer export --merge`"
    inner = path / "model"
    return f"did you mean {inner}?" if (inner / "config.json").is_file() else "give a transformers model folder"


def is_mistral_folder(folder: Path) -> bool:
    """Whether the folder holds a model only in Mistral's own format."""
    return (folder / "params.json").is_file() and not (folder / "config.json").is_file()


def model_folder(model: Model, name: str, files: Sequence[str] = ("*.json",), key: str = "model.path") -> Path:
    """Returns the local folder of a model. For a Hub name, it first downloads `files`."""
    if (path := Path(expand_path(name))).is_dir():
        return path
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars

    wanted: dict[str, Any] = {"allow_patterns": list(files), "revision": revision_of(model, name)}
    with suppress(OSError, ValueError):
        # A copy that is here already is used as it is: every rank must see the same one, online or not.
        cached = Path(snapshot_download(name, local_files_only=True, **wanted))
        has_all = all(any(cached.glob(pattern)) for pattern in files)
        if has_all and (key != "model.path" or (cached / "config.json").is_file()):
            return cached
    quiet = files == ("*.json",) and not are_progress_bars_disabled()
    try:
        with disable_progress_bars() if quiet else nullcontext():
            return Path(snapshot_download(name, **wanted))
    except Exception as error:
        cause = str(error).strip().splitlines()[0]
        message = f"{name} is not a folder here, and downloading it from the hub failed ({cause})"
        message += "; check the name and your access"
        raise UserError(Problem(message, key)) from None


def adapter_folder(model: Model) -> Path | None:
    if model.lora is None or model.lora.adapter is None:
        return None
    return model_folder(model, model.lora.adapter, ("*.json", *ADAPTER_FILES), "model.lora.adapter")


def find_tokenizer(model: Model) -> Tokenizer | None:
    """Returns the recipe's tokenizer, or None if the model has none. Such a model can still train on indexed data."""
    from trainer_core.model.tokenizer import changed, extends

    is_changed = bool(_changing_keys(model))
    with blaming("model.tokenizer"):
        name = model.tokenizer or model.path
        tokenizer = None if name is None else _tokenizer_at(model, name, named=bool(model.tokenizer))
        if name and tokenizer and not model.chat_template:
            tokenizer = _with_processors_template(model, name, tokenizer)
    if model.lora and model.lora.adapter:
        with blaming("model.lora.adapter"):
            theirs = _tokenizer_at(model, model.lora.adapter, place=adapter_folder(model))
        if theirs and (not model.tokenizer or not tokenizer or extends(theirs, tokenizer)):
            tokenizer = theirs
    if tokenizer is None and is_changed:
        message = (
            "model.chat_template, add_tokens and special_tokens need a tokenizer, and this model has none; name one"
        )
        raise UserError(Problem(message, "model.tokenizer"))
    with blaming("model.tokenizer"):
        return changed(tokenizer, model) if tokenizer and is_changed else tokenizer


def _with_processors_template(model: Model, name: str, tokenizer: Tokenizer) -> Tokenizer:
    from trainer_core.model.mistral_tokenizer import MistralTokenizer
    from trainer_core.model.tokenizer import PROCESSOR_TEMPLATE, changed

    file = (model_folder(model, name) if name == model.path else Path(expand_path(name))) / PROCESSOR_TEMPLATE
    if not file.is_file() or isinstance(tokenizer, MistralTokenizer):
        return tokenizer
    return changed(
        tokenizer, model.model_copy(update={"chat_template": str(file), "add_tokens": [], "special_tokens": {}})
    )


def _changing_keys(model: Model) -> list[str]:
    return [f"model.{key}" for key in ("chat_template", "add_tokens", "special_tokens") if getattr(model, key)]


def _tokenizer_at(model: Model, name: str, named: bool = False, place: Path | None = None) -> Tokenizer | None:
    from indexed_data.tokenizer import load_tokenizer
    from trainer_core.model.mistral_tokenizer import MistralTokenizer, native_file

    place = place or (Path(expand_path(name)) if named else model_folder(model, name))
    native, changing = native_file(place), _changing_keys(model)
    if native is not None and not (changing and (place / "tokenizer.json").is_file()):
        if changing:
            raise UserError(Problem(f"{native} has fixed tokens and a fixed chat format; remove this key", changing[0]))
        return MistralTokenizer(native)
    if not named and not any((place / file).exists() for file in _TOKENIZER_FILES):
        return None
    return load_tokenizer(expand_path(name), revision=revision_of(model, name))
