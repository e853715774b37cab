"""A run's `journal/`: what tools and rewards returned in each step, so that a replay need not call them again."""

import gzip
import json
import zlib
from collections.abc import Mapping
from typing import Any

from trainer_core.errors import RunError
from trainer_core.run.checkpoints.manifest import step_name
from trainer_core.stores import StorePath

FOLDER = "journal"
_VERSION = 1
Entries = Mapping[str, Mapping[str, Any]]
"""The `request` and the `result` of each key."""


def write_journal(run: StorePath, step: int, split: str, entries: Entries) -> None:
    file, content = _file(run, step, split), json.dumps({"version": _VERSION, "entries": entries}, sort_keys=True)
    try:
        file.put(gzip.compress(content.encode(), compresslevel=3, mtime=0))
    except OSError as error:
        raise RunError(f"cannot write {file}: {error.strerror}; make room, and launch again") from None


def read_journal(run: StorePath, step: int, split: str) -> Entries:
    """Returns no entries for a step that has no file."""
    file = _file(run, step, split)
    try:
        stored = json.loads(gzip.decompress(file.read()))
    except FileNotFoundError:
        return {}
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise RunError(f"cannot read {file} ({error}); restore it from a copy of the run") from None
    if stored["version"] > _VERSION:
        raise RunError(f"{file} was written by a newer EnvTrainer; upgrade this one")
    entries: Entries = stored["entries"]
    return entries


def _file(run: StorePath, step: int, split: str) -> StorePath:
    return run / FOLDER / f"{step_name(step)}-{split.replace('/', '-')}.json.gz"
