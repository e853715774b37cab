"""The optional third file of a dataset, which records what `.bin` and `.idx` cannot."""

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from indexed_data.errors import DataError

_VERSION = 1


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
        return Description(**{field.name: stored[field.name] for field in fields(Description)})
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError) as error:
        raise DataError(
            f"{path} is damaged. Copy it again, or delete it: the dataset then opens without a record of its tokenizer."
        ) from error
