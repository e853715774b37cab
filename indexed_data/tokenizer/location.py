"""Finding a tokenizer's files, and telling when they have changed."""

import re
from pathlib import Path
from typing import NamedTuple

from indexed_data.digests import HASH_WHOLE_UP_TO, whole_digest
from indexed_data.errors import DataError

_CHOICES = "Give a folder that holds a tokenizer, a hub name such as HuggingFaceTB/SmolLM2-135M, or `bytes`."
_WEIGHT_ENDINGS = {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack"}


class Location(NamedTuple):
    source: str
    revision: str | None
    state: object  # changes whenever the files do


def locate(name: str, revision: str | None = None) -> Location:
    path = Path(name).expanduser()
    if name and path.is_dir():
        return Location(str(path), None, _folder_state(path))
    if path.is_file():
        raise DataError(f"The tokenizer {name} is a file. Give the folder that holds it: {path.parent}.")
    if not name or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise DataError(f"The tokenizer folder {name!r} does not exist. {_CHOICES}")
    commit = hub_commit(name, revision)
    return Location(name, commit, [name, commit])


def _folder_state(folder: Path) -> object:
    """Identify the folder by all its files except weights, because tokenizer classes use different file names."""
    try:
        state: dict[str, object] = {}
        for path in [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]:
            if path.is_file() and path.suffix not in _WEIGHT_ENDINGS:
                stat = path.stat()
                small = stat.st_size <= HASH_WHOLE_UP_TO
                state[str(path.relative_to(folder))] = whole_digest(path) if small else [stat.st_size, stat.st_ctime_ns]
    except OSError as error:
        raise DataError(f"Cannot read {error.filename}: {error.strerror}. Make it readable.") from error
    if not state:
        raise DataError(f"The folder {folder} holds no tokenizer. {_CHOICES}")
    return [str(folder), state]  # transformers treats some tokenizers specially by their path


def hub_commit(name: str, revision: str | None = None, prefer_cached: bool = False) -> str:
    """The revision's newest commit or, with no network, the one that was downloaded before."""
    if revision is not None and re.fullmatch("[0-9a-f]{40}", revision):
        return revision
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError

    for filename in ("tokenizer_config.json", "config.json", "tokenizer.json", "adapter_config.json", "params.json"):
        try:
            cached = try_to_load_from_cache(name, filename, revision=revision) if prefer_cached else None
            return Path(
                cached if isinstance(cached, str) else hf_hub_download(name, filename, revision=revision)
            ).parent.name
        except EntryNotFoundError as error:
            cause: Exception = error
        except Exception as error:  # the client lets its HTTP library's own errors through
            cause = error
            break
    reason = str(cause).strip().partition("\n")[0].rstrip(".")
    raise DataError(
        f"The tokenizer {name} is not a folder here, and the hub did not supply it ({reason}). {_CHOICES} "
        "A private or gated repository needs `hf auth login`."
    ) from cause
