"""What all workers of an indexing job share, and the files through which they hand in their work."""

import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from indexed_data.description import LineSpan
from indexed_data.digests import digest_of
from indexed_data.errors import DataError
from indexed_data.indexing.encoder import Encoder
from indexed_data.read_options import ReadOptions
from trainer_core.data.shards.manifest import UNFINISHED, CorpusManifest, ShardEntry
from trainer_core.files import publish
from trainer_core.index.planning import Unit
from trainer_core.prefetch import for_each
from trainer_core.stores import StorePath
from trainer_core.stores.bucket import BucketPath
from trainer_core.stores.lease import read_json
from trainer_core.stores.scratch import scratch_folder


class UnitResult(BaseModel, defer_build=True):
    shards: list[ShardEntry] = []
    counts: dict[str, int] = {}
    samples: list[dict[str, Any]] = []
    """Some of the documents that were removed, each with its `stage`, `reason`, `source`, `line` and `text`."""
    line_span: LineSpan = LineSpan()
    input_digests: list[str] = []


@dataclass(frozen=True)
class IndexJob:
    output: StorePath
    earlier: CorpusManifest
    """The corpus before this job. For a new one it has no shards."""
    encoder: Encoder
    options: ReadOptions
    skip_bad: bool
    shard_tokens: int
    dedup: str | None
    settings: str
    """A digest of all that decides a unit's shards, besides its inputs."""

    @property
    def work(self) -> StorePath:
        return self.output / UNFINISHED

    def key_of(self, *units: Unit) -> str:
        inputs = [
            (unit.number, [(one.name, one.digest, one.stamp, one.start, one.stop) for one in unit.inputs])
            for unit in units
        ]
        return digest_of(self.settings, inputs)

    def recorded(self, name: str, key: str) -> Any:
        """Returns what `record` has stored for a step, or None if it has not been done with these settings."""
        found = read_json(self.work / f"{name}.json")[0]
        return found["result"] if found.get("key") == key else None

    def record(self, name: str, key: str, result: Any) -> None:
        (self.work / f"{name}.json").put(json.dumps({"key": key, "result": result}).encode())

    @contextmanager
    def writing(self, folder: StorePath) -> Iterator[Path]:
        """Yields a local folder. Its files are then added to `folder`, each whole or not at all."""
        if not folder.is_local:
            with folder.writing(replaces=False) as scratch:
                yield scratch
            return
        scratch = self.work.path / f"writing-{uuid.uuid4().hex}"
        try:
            scratch.mkdir(parents=True)
            yield scratch
            for file in sorted(path for path in scratch.rglob("*") if path.is_file()):
                (target := folder.path / file.relative_to(scratch)).parent.mkdir(parents=True, exist_ok=True)
                publish(file, target)
        except OSError as error:
            raise DataError(f"Cannot write to {self.output}: {error}. Make room, and run the command again.") from None
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def local_copies(files: list[StorePath]) -> Iterator[Path]:
    """Yields a folder that holds these files under their own names: links to local ones, and copies of the others."""
    with scratch_folder() as folder:
        for_each(lambda file: _copy(file, folder / file.name), files, at_once=4)
        yield folder


def _copy(file: StorePath, target: Path) -> None:
    if isinstance(file, BucketPath):
        file.download(target)
    else:
        target.symlink_to(file.path)
