"""The optional third file of a dataset, which records what `.bin` and `.idx` cannot."""

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from indexed_data.errors import DataError

_VERSION = 1


@dataclass(frozen=True)
class InputFile:
    path: str
    bytes: int | None  # None for a pipe


@dataclass(frozen=True)
class Shard:
    index: int
    count: int
    job: str  # the same in all shards of one corpus and its settings


@dataclass(frozen=True)
class Description:
    dataset_fingerprint: str
    tokenizer_name: str
    tokenizer_fingerprint: str
    vocab_size: int
    bos_id: int | None  # put before each document, if any
    eos_id: int | None  # put after each document, if any
    documents: int
    tokens: int
    empty_documents: int
    bad_rows: int
    bin_sha256: str
    idx_sha256: str
    shard: Shard | None
    sources: tuple[InputFile, ...]

    def write(self, path: Path) -> None:
        path.write_text(json.dumps({"version": _VERSION, **asdict(self)}, indent=2) + "\n")


def read_description(path: Path) -> Description | None:
    """Read a description if there is one. Keys that a later release has added are ignored."""
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] != _VERSION:
            raise DataError(
                f"{path} has format version {stored['version']}, and this release reads version {_VERSION}. "
                "Upgrade envtrainer."
            )
        stored["shard"] = None if stored["shard"] is None else _built(Shard, stored["shard"])
        stored["sources"] = tuple(_built(InputFile, source) for source in stored["sources"])
        return _built(Description, stored)
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DataError(
            f"{path} is damaged. Copy it again, or delete it: the dataset then opens without a record of its tokenizer."
        ) from error


def _built(kind: type, stored: dict[str, Any]) -> Any:
    for field in fields(kind):
        if field.name != "sources" and not isinstance(stored[field.name], field.type):  # type: ignore[arg-type]
            raise TypeError(field.name)
    return kind(**{field.name: stored[field.name] for field in fields(kind)})
