"""One shard, read in ranges. Nothing is opened or fetched before it is needed."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np

from indexed_data import checksums
from indexed_data.dataset import fingerprint_of
from indexed_data.description import Description, parse_description
from indexed_data.digests import sampled_spans
from indexed_data.errors import DataError
from indexed_data.idx_format import HEADER_BYTES, RECOPY, Layout, layout_of, token_type
from indexed_data.origins import ORIGIN, sources_of
from indexed_data.prefix import files_of
from trainer_core.data.shards.manifest import CorpusManifest, ShardEntry
from trainer_core.prefetch import in_threads
from trainer_core.stores import StorePath
from trainer_core.stores.bucket import Vanished

_PAGE, _PAGES = 4096, 16384
_CHECKED_AT_ONCE = 1 << 24
KEY_LENGTH = 16


@dataclass(frozen=True)
class Shard:
    prefix: StorePath
    key: str
    """It identifies the content. For a shard from `trainer index`, it is the start of the `.bin` file's SHA-256."""
    tokens: int
    documents: int
    dtype: np.dtype
    has_checksums: bool
    lines_before: int | None = None

    @classmethod
    def listed(cls, folder: StorePath, manifest: CorpusManifest, entry: ShardEntry) -> Self:
        key, dtype = entry.bin_sha256[:KEY_LENGTH], token_type(manifest.vocab_size)
        return cls(folder / entry.name, key, entry.tokens, entry.documents, dtype, True, entry.lines_before)

    @classmethod
    def at(cls, prefix: StorePath) -> tuple[Self, Description | None]:
        """Opens a shard that no manifest lists, which any tool may have written."""
        with _explaining(prefix):
            idx, tokens = _file(prefix, "idx"), _file(prefix, "bin")
            layout, size, described = _layout(idx), tokens.size(), _description(prefix)
            last = layout.documents - 1
            ends = [(layout.starts_at + 8 * last, 8), (layout.lengths_at + 4 * last, 4)] if layout.documents else []
            start, length = [int.from_bytes(idx.read_range(*end), "little") for end in ends] or (0, 0)
            if size != (expected := start + length * layout.dtype.itemsize):
                raise DataError(f"{tokens} has {size:,} bytes where its .idx needs {expected:,}. {RECOPY}")
            if described and (described.documents, described.tokens * layout.dtype.itemsize) != (
                layout.documents,
                size,
            ):
                raise DataError(f"{tokens} is not the file that {_file(prefix, 'description')} describes. {RECOPY}")
            if described is None:
                places = (max(size - _PAGE, 0) * part // 4 for part in range(5))
                samples = b"".join(tokens.read_range(place, min(size, _PAGE)) for place in places)
                key = hashlib.sha256(f"{size} {layout.documents} ".encode() + samples).hexdigest()
            else:
                key = described.bin_sha256
        has_checksums = bool(described and described.has_checksums and _file(prefix, "checksums").is_file())
        counts = size // layout.dtype.itemsize, layout.documents
        return cls(prefix, key[:KEY_LENGTH], *counts, layout.dtype, has_checksums), described

    def read(self, start: int, stop: int) -> np.ndarray:
        """Returns a range of the shard's tokens, verified if it has checksums."""
        width, file = self.dtype.itemsize, _file(self.prefix, "bin")
        with _explaining(self.prefix):
            if not self.has_checksums:
                return np.frombuffer(file.read_range(start * width, (stop - start) * width), self.dtype)
            blocks = checksums.blocks_of(start * width, stop * width)
            first = blocks.start * checksums.BLOCK
            data = file.read_range(first, min(blocks.stop * checksums.BLOCK, self.tokens * width) - first)
            checksums.verify(data, blocks, self._entries(blocks), self.key, file)
        return np.frombuffer(data, self.dtype, stop - start, start * width - first)

    def check(self, quick: bool) -> None:
        """Raises DataError if the shard is damaged. Unless the check is `quick`, it reads all of it."""
        found, described = self.at(self.prefix)
        if (found.key, found.documents, found.has_checksums) != (self.key, self.documents, self.has_checksums):
            raise DataError(f"{self.prefix} is not the shard that its corpus lists, or lacks a file. {RECOPY}")
        if quick:
            return
        for start in range(0, self.tokens, _CHECKED_AT_ONCE):
            self.read(start, min(start + _CHECKED_AT_ONCE, self.tokens))
        hashes = {"idx": described.idx_sha256} if described else {}
        hashes |= {"bin": described.bin_sha256} if described and not self.has_checksums else {}
        hashes |= {"origins": described.origins_sha256} if described and self._has_origins else {}
        for name, expected in hashes.items():
            digest = hashlib.sha256()
            for block in _file(self.prefix, name).blocks():
                digest.update(block)
            if digest.hexdigest() != expected:
                raise DataError(f"{_file(self.prefix, name)} has changed since it was written. {RECOPY}")

    def lengths(self) -> np.ndarray:
        with _explaining(self.prefix):
            return np.frombuffer(
                _file(self.prefix, "idx").read_range(self._layout.lengths_at, 4 * self.documents), "<i4"
            )

    @cached_property
    def fingerprint(self) -> str:
        """The fingerprint that this shard has when it is opened as a single dataset."""
        size, file = self.tokens * self.dtype.itemsize, _file(self.prefix, "bin")
        with _explaining(self.prefix):
            samples = in_threads(lambda span: file.read_range(span.start, span.stop - span.start), sampled_spans(size))
            return fingerprint_of(self.dtype, size, hashlib.sha256(self.lengths().data).hexdigest(), samples)

    def token_start(self, document: int) -> int:
        if document in (0, self.documents):
            return self.tokens if document else 0
        with _explaining(self.prefix):
            return int(self._byte_starts(range(document, document + 1))[0]) // self.dtype.itemsize

    def documents_in(self, start: int, stop: int) -> tuple[range, np.ndarray]:
        """Returns the documents that hold a range of tokens, and where each but the first begins in it."""
        width, near = self.dtype.itemsize, range(self.documents)
        with _explaining(self.prefix):
            if self.has_checksums:
                blocks = checksums.blocks_of(start * width, stop * width)
                hints = self._entries(range(blocks.start, blocks.stop + 1))["document"].tolist()
                near = range(hints[0], hints[-1] + 1 if len(hints) > len(blocks) else self.documents)
            first, last = (near.start + bisect_right(near, at, key=self.token_start) - 1 for at in (start, stop - 1))
            return range(first, last + 1), self._byte_starts(range(first + 1, last + 1)) // width - start

    def sources(self, documents: range) -> list[dict[str, Any]]:
        """Returns each document's file and line, or none if the shard's tool did not record them."""
        with _explaining(self.prefix):
            if (described := self._described) is None or not (described.origins_sha256 and self._has_origins):
                return []
            origins = self._array("origins", 0, ORIGIN, documents, self.documents)
        return sources_of(origins, described, self.lines_before)

    @cached_property
    def _described(self) -> Description | None:
        return _description(self.prefix)

    @cached_property
    def _has_origins(self) -> bool:
        return _file(self.prefix, "origins").is_file()

    @cached_property
    def _layout(self) -> Layout:
        if (layout := _layout(idx := _file(self.prefix, "idx"))).documents != self.documents:
            raise DataError(f"{idx} has {layout.documents:,} documents, and should have {self.documents:,}. {RECOPY}")
        return layout

    def _byte_starts(self, documents: range) -> np.ndarray:
        return self._array("idx", self._layout.starts_at, np.dtype("<i8"), documents, self.documents)

    def _entries(self, blocks: range) -> np.ndarray:
        count = len(checksums.blocks_of(0, self.tokens * self.dtype.itemsize))
        return self._array("checksums", 0, checksums.ENTRY, range(blocks.start, min(blocks.stop, count)), count)

    def _array(self, name: str, offset: int, dtype: np.dtype, items: range, count: int) -> np.ndarray:
        """Reads part of an array in a file. Neighbouring rows need the same part, so whole pages are kept."""
        each, file = _PAGE // dtype.itemsize, _file(self.prefix, name)
        firsts = range(items.start // each * each, items.stop, each) if items else ()
        pages = [
            _page(file, self.key, offset + at * dtype.itemsize, min(each, count - at) * dtype.itemsize) for at in firsts
        ]
        return np.frombuffer(b"".join(pages), dtype)[items.start % each :][: len(items)]


@lru_cache(_PAGES)
def _page(file: StorePath, _key: str, start: int, size: int) -> bytes:
    return bytes(file.read_range(start, size))


def _file(prefix: StorePath, name: str) -> StorePath:
    return prefix.parent / getattr(files_of(prefix.path), name).name


def _layout(idx: StorePath) -> Layout:
    size = idx.size()
    return layout_of(bytes(idx.read_range(0, min(size, HEADER_BYTES))), size, idx)


def _description(prefix: StorePath) -> Description | None:
    try:
        return parse_description((file := _file(prefix, "description")).read(), file)
    except FileNotFoundError:
        return None


@contextmanager
def _explaining(prefix: StorePath) -> Iterator[None]:
    try:
        yield
    except (OSError, Vanished) as error:
        raise DataError(f"Cannot read the shard {prefix} ({error}). {RECOPY}") from None
