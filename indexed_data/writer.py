"""Writing a dataset so that readers find the earlier one or the new one, never a mixture."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from filelock import FileLock, Timeout

from indexed_data.errors import DataError
from indexed_data.idx_format import write_index
from indexed_data.prefix import DatasetFiles, files_of


def write_pair(prefix: Path, batches: Iterator[Sequence[np.ndarray]], dtype: np.dtype) -> None:
    """Write batches of documents to PREFIX.bin and PREFIX.idx, in memory that does not grow with their number."""
    files = files_of(prefix)
    spool = Path(f"{prefix}.lengths")
    with files.bin.open("wb") as tokens, spool.open("wb") as lengths:
        for documents in batches:
            if documents:
                tokens.write(_narrow(np.concatenate(documents), dtype).data)
                lengths.write(np.array([len(document) for document in documents], "<i4").data)
        _flush(tokens)
    with files.idx.open("wb") as index:
        write_index(index, np.memmap(spool, "<i4", "r") if spool.stat().st_size else np.empty(0, "<i4"), dtype)
        _flush(index)
    spool.unlink()


@contextmanager
def staged(prefix: Path) -> Iterator[Path]:
    """Yield a prefix to write to. Its three files replace those at `prefix` only if the block succeeds."""
    folder = prefix.with_name(f".{prefix.name}.partial")
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(folder / "lock", blocking=False))
        except Timeout:
            raise DataError(f"Another job is writing {prefix}. Wait for it, or choose another --output.") from None
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        new = files_of(folder / "new")
        for leftover in new:  # of a job that was killed
            leftover.unlink(missing_ok=True)
        yield folder / "new"
        _swap(new, files_of(prefix), files_of(folder / "old"))


def _swap(new: DatasetFiles, target: DatasetFiles, old: DatasetFiles) -> None:
    # Nothing opens without an .idx, so it leaves first and arrives last.
    order = ("idx", "description", "bin")
    moves = [(getattr(target, name), getattr(old, name)) for name in order if getattr(target, name).is_file()]
    moves += [(getattr(new, name), getattr(target, name)) for name in reversed(order)]
    done = []
    try:
        for source, destination in moves:
            source.replace(destination)
            done.append((source, destination))
    except BaseException:
        for source, destination in reversed(done):
            destination.replace(source)
        raise


def _narrow(ids: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if ids.size and not 0 <= ids.min() <= ids.max() <= np.iinfo(dtype).max:
        raise ValueError(f"Token ids from {ids.min()} to {ids.max()} cannot be stored as {dtype}.")
    return ids.astype(dtype)


def _flush(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
