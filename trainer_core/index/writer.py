"""Writes documents to shards, with memory that does not grow with them."""

import hashlib
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from indexed_data.description import Description
from indexed_data.idx_format import token_type, write_index
from indexed_data.indexing.finishing import finish_dataset
from indexed_data.prefix import files_of
from trainer_core.data.shards.manifest import ShardEntry


class ShardWriter(ExitStack):
    """Fills `PREFIX-000`, and begins the next shard when one has `most_tokens`."""

    def __init__(self, prefix: Path, described: Description, most_tokens: float) -> None:
        super().__init__()
        self._prefix, self._described, self._most = prefix, described, most_tokens
        self.shards: list[ShardEntry] = []
        self._tokens = self._documents = 0

    def add(self, tokens: np.ndarray, lengths: np.ndarray, origins: np.ndarray) -> None:
        ends = np.cumsum(lengths)
        while len(lengths):
            if not self._documents:
                self._open()
            count = min(int(ends.searchsorted(self._most - self._tokens)) + 1, len(lengths))
            taken = int(ends[count - 1])
            self._hash.update(tokens[:taken].data)
            for file, values in zip(self._files, (tokens[:taken], lengths[:count], origins[:count]), strict=True):
                file.write(values.tobytes())
            self._tokens, self._documents = self._tokens + taken, self._documents + count
            tokens, lengths, origins, ends = tokens[taken:], lengths[count:], origins[count:], ends[count:] - taken
            if self._tokens >= self._most:
                self.finish()

    def _open(self) -> None:
        self._own = self._prefix.with_name(f"{self._prefix.name}-{len(self.shards):03d}")
        self._lengths = self._prefix.with_name(".lengths")
        paths = files_of(self._own).bin, self._lengths, files_of(self._own).origins
        self._files, self._hash = [self.enter_context(path.open("wb")) for path in paths], hashlib.sha256()

    def finish(self) -> None:
        if not self._documents:
            return
        self.close()
        with files_of(self._own).idx.open("wb") as file:
            write_index(file, [np.memmap(self._lengths, "<i4", "r")], token_type(self._described.vocab_size))
        self._lengths.unlink()
        counts: dict[str, Any] = {"tokens": self._tokens, "documents": self._documents}
        done = finish_dataset(self._own, replace(self._described, bin_sha256=self._hash.hexdigest(), **counts))
        self.shards.append(ShardEntry(name=self._own.name, bin_sha256=done.bin_sha256, **counts))
        self._tokens = self._documents = 0
