"""The memory-mapped reader of a `.bin`/`.idx` pair."""

import hashlib
import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from indexed_data import checksums
from indexed_data.cache import cached_folder
from indexed_data.description import read_description
from indexed_data.digests import digest_of, sampled_spans, whole_digest
from indexed_data.errors import DataError
from indexed_data.idx_format import RECOPY, Index, check_index, map_index
from indexed_data.memory_maps import map_array, map_bytes
from indexed_data.origins import ORIGIN, sources_of
from indexed_data.prefix import as_prefix, files_of, staging_folder

# Checking this many documents takes about a twentieth of a second.
_REMEMBER_CHECKS_FROM = 2_000_000
_HASH_AGAIN_UP_TO = 4 << 30


class IndexedDataset:
    """A memory-mapped, tokenised corpus in Megatron's format, read from `PREFIX.bin` and `PREFIX.idx`.

    `len(dataset)` is the number of documents, and `dataset[i]` is a read-only array of document i's token ids. Missing
    or damaged files raise `DataError`.
    """

    def __init__(self, prefix: str | Path) -> None:
        self.prefix = as_prefix(prefix)
        self.source_names: Sequence[str] = ()
        """What to call the files that the dataset was made from, if not by the paths in its description."""
        files = files_of(self.prefix)
        try:
            with files.idx.open("rb") as idx:
                self._opened = {files.idx: os.fstat(idx.fileno())}
                self._index = map_index(idx, files.idx)
                self.lengths_digest = _checked(self._index, files.idx, self._opened[files.idx])
                self.tokens = self._map_tokens(files.bin)
                self.description = read_description(files.description)
                self._checksums = self._map_beside(files.checksums, checksums.ENTRY, "has_checksums")
                self._origins = self._map_beside(files.origins, ORIGIN, "origins_sha256")
                # A writer takes the .idx away first and puts it back last, so an unchanged one proves a matching set.
                if not os.path.samestat(os.fstat(idx.fileno()), files.idx.stat()):
                    raise DataError(f"{self.prefix} was replaced while it was being opened. Try again.")
        except FileNotFoundError as error:
            if staging_folder(self.prefix).exists():
                raise DataError(
                    f"{self.prefix} is not finished. Wait for the `trainer index` or `trainer merge` that is writing "
                    "it or, if that has ended, run it again."
                ) from error
            raise DataError(
                f"{error.filename} does not exist, and a dataset needs both its .bin and its .idx. "
                "Check the path, or build them with `trainer index`."
            ) from error
        except OSError as error:
            raise DataError(f"Cannot read {error.filename or self.prefix}: {error.strerror}.") from error
        fingerprint = self.fingerprint  # now, before anything can write to the file
        if self.description and self.description.dataset_fingerprint != fingerprint:
            raise DataError(
                f"{files.bin} and {files.idx} are not the files that {files.description} describes. {RECOPY} "
                "If another tool rewrote them on purpose, delete the description."
            )

    def _map_tokens(self, path: Path) -> np.ndarray:
        dtype = self._index.dtype
        expected = self._index.token_start(len(self)) * dtype.itemsize
        with path.open("rb") as file:
            self._opened[path] = os.fstat(file.fileno())
            size = self._opened[path].st_size
            if size != expected:
                state = "is cut short" if size < expected else "does not belong to its .idx"
                raise DataError(f"{path} {state}: it has {size:,} bytes where the .idx needs {expected:,}. {RECOPY}")
            return map_bytes(file).view(dtype)

    def _map_beside(self, path: Path, dtype: np.dtype, flag: str) -> np.ndarray | None:
        """Maps one of the optional files. A copy of the dataset may lack it."""
        if not getattr(self.description, flag, False) or not path.exists():
            return None
        count = len(self) if dtype is ORIGIN else len(checksums.blocks_of(0, self.tokens.nbytes))
        if path.stat().st_size != count * dtype.itemsize:
            raise DataError(f"{path} does not belong to its .bin and .idx. {RECOPY}")
        return map_array(path, dtype)

    def __len__(self) -> int:
        return len(self._index.lengths)

    def __getitem__(self, document: int) -> np.ndarray:
        start = int(self._index.byte_starts[document]) // self.tokens.itemsize
        return self.tokens[start : start + int(self._index.lengths[document])]

    def __reduce__(self) -> tuple[type, tuple[Path], str]:
        # A loader's worker process maps the files again, instead of being sent a copy of the corpus.
        return type(self), (self.prefix,), self.fingerprint

    def __setstate__(self, fingerprint: str) -> None:
        if fingerprint != self.fingerprint:
            raise DataError(f"{self.prefix} was replaced while in use. Put it back, or start again with the new data.")

    @property
    def lengths(self) -> np.ndarray:
        """The number of tokens in each document."""
        return self._index.lengths

    @property
    def boundaries(self) -> np.ndarray | None:
        """The index's document boundaries, with which Megatron groups several items into one document.

        Sampling ignores them. The value is None for a fairseq index, which has none.
        """
        return self._index.boundaries

    def token_starts(self, documents: np.ndarray) -> np.ndarray:
        """Return the offset of each given document's first token, counted from the start of the corpus."""
        return self._index.byte_starts[documents] // self.tokens.itemsize

    def span(self, start: int, stop: int) -> np.ndarray:
        """Return the tokens from corpus offset `start` up to `stop`. The range must lie within one document."""
        return self.tokens[start:stop]

    def verified(self, pieces: list[np.ndarray]) -> list[np.ndarray]:
        """Return `pieces`, which are slices of the dataset's tokens, or raise `DataError` if one fails its checksum."""
        if self._checksums is None or self.description is None:
            return pieces
        data, key = self.tokens.view(np.uint8), self.description.bin_sha256
        for piece in filter(len, pieces):
            start = piece.ctypes.data - data.ctypes.data
            blocks = checksums.blocks_of(start, start + piece.nbytes)
            whole = data[blocks.start * checksums.BLOCK : blocks.stop * checksums.BLOCK]
            checksums.verify(whole, blocks, self._checksums[blocks.start : blocks.stop], key, f"{self.prefix}.bin")
        return pieces

    def sources(self, documents: Sequence[int]) -> list[dict[str, Any]]:
        """Return the `file` and `line` of each of these documents, or an empty list if they were not recorded."""
        if self._origins is None or self.description is None:
            return []
        return sources_of(self._origins[list(documents)], self.description, names=self.source_names)

    def tokens_in(self, documents: range) -> int:
        """Return the total number of tokens in a range of consecutive documents."""
        return self._index.token_start(documents.stop) - self._index.token_start(documents.start)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the document lengths and a sample of the tokens. It stays the same when the files are copied."""
        return self._fingerprint()

    def check_unchanged(self) -> None:
        """Raise `DataError` if a file was overwritten or truncated after it was opened.

        Call it before reading: a memory map shows later writes, and reading a truncated one kills the process.
        """
        for path, opened in self._opened.items():
            try:
                now = path.stat()
            except FileNotFoundError:
                continue
            is_untouched = now.st_size == opened.st_size and now.st_mtime_ns == opened.st_mtime_ns
            # The map keeps a file that was deleted or replaced by another.
            if is_untouched or not os.path.samestat(now, opened):
                continue
            # A new timestamp alone is harmless: people touch their files so that a cluster does not purge them.
            if now.st_size != opened.st_size or not self._is_as_opened(path, now.st_size):
                how = "cut short" if now.st_size < opened.st_size else "overwritten"
                raise DataError(f"{path} was {how} while in use. Put it back, and write new data under a new name.")
            self._opened[path] = now

    def _is_as_opened(self, path: Path, size: int) -> bool:
        if path.suffix == ".idx":
            return check_index(self._index, path) == self.lengths_digest
        if self.description and size <= _HASH_AGAIN_UP_TO:
            return whole_digest(path) == self.description.bin_sha256
        return self._fingerprint() == self.fingerprint

    def _fingerprint(self) -> str:
        data = self.tokens.view(np.uint8)
        samples = (data[span].data for span in sampled_spans(len(data)))
        return fingerprint_of(self.tokens.dtype, len(data), self.lengths_digest, samples)

    def largest_sampled_id(self) -> int:
        """Return the largest token id in up to 4 MiB sampled across the corpus, or -1 if there are no tokens."""
        largest = -1
        width = self.tokens.itemsize
        for span in sampled_spans(self.tokens.nbytes):
            ids = self.tokens[span.start // width : span.stop // width]
            if not ids.size:
                continue
            if ids.min() < 0:
                raise DataError(
                    f"{files_of(self.prefix).bin} holds the negative token id {ids.min()}: it is damaged, "
                    f"or was written with too narrow a type. {RECOPY}"
                )
            largest = max(largest, int(ids.max()))
        return largest


def fingerprint_of(dtype: np.dtype, size: int, lengths_digest: str, samples: Iterable[Any]) -> str:
    return digest_of(dtype.str, size, lengths_digest, hashlib.sha256(b"".join(samples)).hexdigest())


def _checked(index: Index, path: Path, stat: os.stat_result) -> str:
    """`check_index`, run only once for a large file that stays as it is."""
    # A file that was written just now could be written again within the same tick of its clock.
    if len(index.lengths) >= _REMEMBER_CHECKS_FROM and time.time() - stat.st_ctime > 2:

        def fill(folder: Path) -> None:
            (folder / "lengths.sha256").write_text(check_index(index, path))

        key = digest_of(str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        with suppress(DataError):  # reading needs no cache, and damage is found again below
            return (cached_folder("indexes", key, fill) / "lengths.sha256").read_text()
    return check_index(index, path)
