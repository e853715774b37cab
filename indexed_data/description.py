"""The optional third file of a dataset, which records what `.bin` and `.idx` cannot."""

import json
from collections.abc import Sequence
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
class LineSpan:
    """How a dataset lies in files that were divided by bytes, where a job does not know the lines before its own."""

    continues: int | None = None  # the source that it begins in the middle of, whose lines it counts from there
    lines: int = 0  # those that it has read of a source that it ends in the middle of
    is_inside_one: bool = False  # whether those are the same source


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
    # Earlier releases wrote none of these.
    has_checksums: bool = False
    origins_sha256: str = ""
    line_span: LineSpan = LineSpan()

    def write(self, path: Path) -> None:
        path.write_text(json.dumps({"version": _VERSION, **asdict(self)}, indent=2) + "\n")


def read_description(path: Path) -> Description | None:
    try:
        return parse_description(path.read_bytes(), path)
    except FileNotFoundError:
        return None


def parse_description(content: bytes, path: object) -> Description:
    """Keys that a later release has added are ignored."""
    try:
        stored = json.loads(content)
        if stored["version"] != _VERSION:
            raise DataError(
                f"{path} has format version {stored['version']}, and this release reads version {_VERSION}. "
                "Upgrade envtrainer."
            )
        stored["shard"] = None if stored["shard"] is None else _built(Shard, stored["shard"])
        stored["sources"] = tuple(_built(InputFile, source) for source in stored["sources"])
        stored["line_span"] = _built(LineSpan, stored.get("line_span", {}))
        return _built(Description, stored)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DataError(
            f"{path} is damaged. Copy it again, or delete it: the dataset then opens without a record of its tokenizer."
        ) from error


def _built(kind: type, stored: dict[str, Any]) -> Any:
    given = [field for field in fields(kind) if field.name in stored]
    for field in given:
        if field.name != "sources" and not isinstance(stored[field.name], field.type):  # type: ignore[arg-type]
            raise TypeError(field.name)
    return kind(**{field.name: stored[field.name] for field in given})


def check_same_tokenizer(described: Sequence[tuple[object, Description]]) -> None:
    """Raises DataError unless the datasets, each given with its name, can be read as one."""
    for name, other in described[1:]:
        first_name, first = described[0]
        if other.tokenizer_fingerprint != first.tokenizer_fingerprint:
            raise DataError(
                f"{first_name} was indexed with the tokenizer {first.tokenizer_name}, and {name} with a different "
                f"one, {other.tokenizer_name}. Index both with the same tokenizer."
            )
        if (other.bos_id, other.eos_id) != (first.bos_id, first.eos_id):
            raise DataError(
                f"{first_name} and {name} mark their documents with different start or end tokens. "
                "Index them again with the same choice of --bos or --no-bos, and of --no-eos."
            )
