"""The memory-mapped reader of a `.bin`/`.idx` pair."""

import hashlib
import os
from functools import cached_property
from pathlib import Path

import numpy as np

from indexed_data.description import read_description
from indexed_data.digests import digest_of, sampled_spans
from indexed_data.errors import DataError
from indexed_data.idx_format import RECOPY, read_index
from indexed_data.prefix import as_prefix, files_of


class IndexedDataset:
    """The documents in PREFIX.bin and PREFIX.idx. Item i is a read-only array of document i's token ids."""

    def __init__(self, prefix: str | Path) -> None:
        self.prefix = as_prefix(prefix)
        files = files_of(self.prefix)
        try:
            with files.idx.open("rb") as idx:
                self._index = read_index(idx, files.idx)
                self._tokens = self._map_tokens(files.bin)
                self.description = read_description(files.description)
                # A writer takes the .idx away first and puts it back last, so an unchanged one proves a matching set.
                if not os.path.samestat(os.fstat(idx.fileno()), files.idx.stat()):
                    raise DataError(f"{self.prefix} was replaced while it was being opened. Try again.")
        except FileNotFoundError as error:
            raise DataError(
                f"{error.filename} does not exist, and a dataset needs both its .bin and its .idx. "
                "Check the path, or build them with `trainer index`."
            ) from error
        except OSError as error:
            raise DataError(f"Cannot read {error.filename or self.prefix}: {error.strerror}.") from error
        if self.description and self.description.dataset_fingerprint != self.fingerprint:
            raise DataError(
                f"{files.bin} and {files.idx} are not the files that {files.description} describes. {RECOPY} "
                "If another tool rewrote them on purpose, delete the description."
            )

    def _map_tokens(self, path: Path) -> np.ndarray:
        dtype = self._index.dtype
        expected = self._index.tokens * dtype.itemsize
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size != expected:
                state = "is cut short" if size < expected else "does not belong to its .idx"
                raise DataError(f"{path} {state}: it has {size:,} bytes where the .idx needs {expected:,}. {RECOPY}")
            return np.asarray(np.memmap(file, dtype, "r")) if size else np.empty(0, dtype)

    def __len__(self) -> int:
        return len(self._index.lengths)

    def __getitem__(self, document: int) -> np.ndarray:
        start = int(self._index.byte_starts[document]) // self._tokens.itemsize
        return self._tokens[start : start + int(self._index.lengths[document])]

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        # A loader's worker process maps the files again, instead of being sent a copy of the corpus.
        return type(self), (self.prefix,)

    @property
    def lengths(self) -> np.ndarray:
        """The number of tokens in each document."""
        return self._index.lengths

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the contents by the lengths and samples of the tokens, wherever the files are copied to."""
        data = self._tokens.view(np.uint8)
        blocks = hashlib.sha256()
        for span in sampled_spans(len(data)):
            blocks.update(data[span].data)
        lengths = hashlib.sha256(self.lengths.view(np.uint8).data)
        return digest_of(self._tokens.dtype.str, len(data), lengths.hexdigest(), blocks.hexdigest())

    def largest_sampled_id(self) -> int:
        """The largest id in at most 4 MiB spread over the corpus, or -1 if it has no tokens."""
        largest = -1
        width = self._tokens.itemsize
        for span in sampled_spans(self._tokens.nbytes):
            ids = self._tokens[span.start // width : span.stop // width]
            if not ids.size:
                continue
            if ids.min() < 0:
                raise DataError(
                    f"{files_of(self.prefix).bin} holds the negative token id {ids.min()}: it is damaged, "
                    f"or was written with too narrow a type. {RECOPY}"
                )
            largest = max(largest, int(ids.max()))
        return largest
