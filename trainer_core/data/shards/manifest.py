"""The `manifest.json` of a folder that `trainer index` has filled with shards. It is written last."""

import json
from typing import Any

from pydantic import BaseModel, ValidationError

from indexed_data.description import Description, InputFile
from indexed_data.errors import DataError
from trainer_core.stores import StorePath

FILE = "manifest.json"
UNFINISHED = ".partial"
VERSION = 1
_FORMAT = "envtrainer corpus"


class ShardEntry(BaseModel, defer_build=True):
    name: str
    tokens: int
    documents: int
    bin_sha256: str
    lines_before: int = 0
    """If the shard begins in the middle of a file, the lines of that file which are in earlier shards."""


class InputEntry(BaseModel, defer_build=True):
    path: str
    bytes: int
    digest: str
    """A hash of the file's size and of its two ends. `--append` compares only the files that agree in it."""
    pieces: list[tuple[int, str]] = []
    """Where each unit's share of the file ends, and the SHA-256 of that share."""


class CorpusManifest(BaseModel, defer_build=True):
    format: str = _FORMAT
    version: int = VERSION
    tokenizer_name: str
    tokenizer_fingerprint: str
    vocab_size: int
    bos_id: int | None
    eos_id: int | None
    curation: dict[str, Any] = {}
    curation_digest: str = ""
    units: int = 0
    """How many units of work have been done, so that those of a later `--append` get new numbers."""
    counts: dict[str, int] = {}
    """The rows that were `read`, and those left out as `empty`, as `bad`, and by each stage of the curation."""
    inputs: list[InputEntry] = []
    shards: list[ShardEntry] = []

    def description(self) -> Description:
        """Returns the description that one dataset with all the shards' documents would have, without checksums."""
        return Description(
            **self.model_dump(include={"tokenizer_name", "tokenizer_fingerprint", "vocab_size", "bos_id", "eos_id"}),
            dataset_fingerprint="",
            bin_sha256="",
            idx_sha256="",
            documents=sum(shard.documents for shard in self.shards),
            tokens=sum(shard.tokens for shard in self.shards),
            empty_documents=self.counts.get("empty", 0),
            bad_rows=self.counts.get("bad", 0),
            shard=None,
            sources=tuple(InputFile(one.path, one.bytes) for one in self.inputs),
        )


def read_manifest(folder: StorePath) -> tuple[CorpusManifest | None, Any]:
    """Returns the folder's manifest and that file's version. A `manifest.json` of another tool counts as none."""
    try:
        content, version = (folder / FILE).read_version()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None, None
    except OSError as error:
        raise DataError(f"Cannot read {folder / FILE}: {error.strerror}.") from None
    if _FORMAT.encode() not in content[:100]:
        return None, None
    try:
        if (found := json.loads(content)["version"]) > VERSION:
            raise DataError(f"{folder} has format {found}, and this release reads up to {VERSION}. Upgrade envtrainer.")
        return CorpusManifest.model_validate_json(content), version
    except (ValueError, KeyError, TypeError, ValidationError):
        raise DataError(f"{folder / FILE} is damaged. Copy it again, or name the shards by {folder}/*.idx.") from None
