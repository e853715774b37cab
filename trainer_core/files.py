"""Atomic writes: after a kill or a power cut, a file is either the old version or the complete new one."""

import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count, groupby
from pathlib import Path
from typing import Any

from indexed_data.syncing import sync

SCRATCH_PREFIX = ".partial-"


def scratch_beside(path: Path) -> Path:
    return path.with_name(f"{SCRATCH_PREFIX}{path.name}-{uuid.uuid4().hex[:8]}")


def publish(scratch: Path, path: Path) -> None:
    sync(scratch)
    scratch.replace(path)
    sync(path.parent)


def write_whole(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, in UTF-8. A crash leaves either the old file or the complete new one."""
    scratch = scratch_beside(path)
    try:
        scratch.write_text(text, encoding="utf-8")
        publish(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder that replaces `path` once it is filled."""
    scratch = scratch_beside(path)
    scratch.mkdir(parents=True)
    try:
        yield scratch
        for file in scratch.iterdir():
            sync(file)
        if path.exists():
            # Renamed first: a half-deleted folder must not keep its name.
            shutil.rmtree(path.rename(scratch_beside(path)), ignore_errors=True)
        publish(scratch, path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def move_into(folder: Path, target: Path) -> None:
    """Move `folder` to `target`. If an interrupted move has left some files there, the remaining ones are added."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.exists():
        shutil.copytree(folder, target, copy_function=shutil.move, dirs_exist_ok=True)
        shutil.rmtree(folder)
    else:
        shutil.move(folder, target)


def remove_scratch(folder: Path) -> None:
    """Remove what a killed process left half-written."""
    for path in folder.glob(f"{SCRATCH_PREFIX}*"):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def unused_name(path: Path) -> Path:
    names = (path.with_name(f"{path.name}-{number}") if number > 1 else path for number in count(1))
    return next(name for name in names if not name.exists())


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def epochs_in_words(epochs: float) -> str:
    number = f"{epochs:.3g}" if epochs < 100 else f"{epochs:,.0f}"
    return "1 epoch" if number == "1" else f"{number} epochs"


def sources_in_words(sources: Iterable[Mapping[str, Any]]) -> str:
    """Returns text such as `a.jsonl, lines 3, 4; b.jsonl, line 1`."""
    parts = []
    for file, own in groupby(sources, lambda source: source["file"]):
        lines = [str(source["line"]) for source in own if source["line"] is not None]
        parts.append(f"{file}, line{'s' if len(lines) > 1 else ''} {', '.join(lines)}" if lines else file)
    return "; ".join(parts)


def size_in_words(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def without_repeats(text: str) -> str:
    """Writes a run of one special token, such as those of an image, as `<image>*64`."""
    return re.sub(r"(<[^<>]{1,30}>)\1{3,}", lambda run: f"{run[1]}*{len(run[0]) // len(run[1])}", text)
