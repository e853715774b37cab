"""The three arrays that turn a sample's number into tokens, equal to FlagAI's and megatron-core's."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from indexed_data.cache import cached_folder
from indexed_data.dataset import IndexedDataset
from indexed_data.digests import digest_of
from indexed_data.errors import DataError
from indexed_data.memory_maps import map_npy

_VERSION = 1
# Below this many entries, building is quicker than checking a cached copy.
CACHE_FROM = 100_000
# Documents at a time: their running sums then stay in the processor's cache.
_CHUNK = 1 << 15


class Mappings(NamedTuple):
    doc_idx: np.ndarray  # the documents of all epochs, in the order in which they are joined into one stream
    sample_idx: np.ndarray  # row k: the place in doc_idx, and the offset there, of the stream's token k * seq_len
    shuffle_idx: np.ndarray  # the order in which samples are served


class Epochs(NamedTuple):
    epochs: int
    samples: int
    before_last: int  # samples
    separate: bool  # a last epoch that is only partly used is shuffled apart, so that the earlier ones are seen in full


def load_mappings(
    dataset: IndexedDataset, documents: range, samples: int, seq_len: int, seed: int, cache_dir: Path | None
) -> Mappings:
    """Return `build_mappings` of the dataset's lengths, mapped from the cache unless they are tiny."""
    tokens = dataset.tokens_in(documents)
    epochs = epochs_for(tokens, samples, seq_len).epochs
    if epochs * (len(documents) + tokens // seq_len) < CACHE_FROM:
        return build_mappings(dataset.lengths, documents, samples, seq_len, seed)

    def fill(folder: Path) -> None:
        check_memory(dataset, epochs, 4 * epochs * len(documents) + 12 * epochs * tokens // seq_len)
        for name, array in build_mappings(dataset.lengths, documents, samples, seq_len, seed)._asdict().items():
            np.save(folder / f"{name}.npy", array)

    key = digest_of(_VERSION, dataset.lengths_digest, documents.start, documents.stop, samples, seq_len, seed)
    folder = cached_folder("mappings", key, fill, cache_dir)
    return Mappings(*(map_npy(folder / f"{name}.npy") for name in Mappings._fields))


def build_mappings(lengths: np.ndarray, documents: range, samples: int, seq_len: int, seed: int) -> Mappings:
    """Lay out as many whole epochs of `documents` as `samples` samples need."""
    tokens = int(lengths[documents.start : documents.stop].sum(dtype=np.int64))
    epochs, total, before_last, separate = epochs_for(tokens, samples, seq_len)
    random = np.random.RandomState(seed)
    doc_idx = np.tile(np.arange(documents.start, documents.stop, dtype=_index_type(documents.stop)), epochs)
    _shuffle(doc_idx, random, (epochs - 1) * len(documents) if separate else len(doc_idx))
    shuffle_idx = np.arange(total, dtype=np.uint32 if total < 2**32 - 2 else np.int64)
    _shuffle(shuffle_idx, random, before_last if separate else total)
    return Mappings(doc_idx, _sample_starts(_packed(lengths, documents), doc_idx, total, seq_len), shuffle_idx)


def epochs_for(tokens: int, samples: int, seq_len: int) -> Epochs:
    count = samples * seq_len // tokens + 1  # ceil((samples * seq_len + 1) / tokens), without floats
    before_last = ((count - 1) * tokens - 1) // seq_len
    separate = count > 1 and samples - before_last < int(0.8 * ((tokens - 1) // seq_len))
    return Epochs(count, (count * tokens - 1) // seq_len, before_last, separate)


def check_memory(dataset: IndexedDataset, epochs: int, needed: int) -> None:
    if needed > (memory := psutil.virtual_memory().total):
        raise DataError(
            f"Shuffling {epochs:,} epochs of {dataset.prefix} takes {needed / 2**30:,.0f} GiB, and this machine has "
            f"{memory / 2**30:,.0f}. Shorten the run, or add data."
        )


def _index_type(count: int) -> type[np.signedinteger]:
    return np.int32 if count < 2**31 else np.int64


def _shuffle(array: np.ndarray, random: np.random.RandomState, apart_from: int) -> None:
    random.shuffle(array[:apart_from])
    random.shuffle(array[apart_from:])


def _sample_starts(lengths: np.ndarray, doc_idx: np.ndarray, total: int, seq_len: int) -> np.ndarray:
    sample_idx = np.empty((total + 1, 2), _index_type(len(doc_idx)))
    before = 0  # tokens of the stream before the chunk
    for first in range(0, len(doc_idx), _CHUNK):
        edges = np.empty(min(_CHUNK, len(doc_idx) - first) + 1, np.int64)
        edges[0] = before
        edges[1:] = lengths.take(doc_idx[first : first + _CHUNK], mode="clip")  # "clip" spares a check of each
        np.cumsum(edges, out=edges)
        after = int(edges[-1])
        rows = range(-(-before // seq_len), -(-after // seq_len))
        positions = np.arange(rows.start, rows.stop, dtype=np.int64) * seq_len
        places = np.searchsorted(edges, positions, side="right") - 1
        sample_idx[rows.start : rows.stop, 0] = places + first
        sample_idx[rows.start : rows.stop, 1] = positions - edges[places]
        before = after
    sample_idx[0] = 0  # the search would skip empty documents at the start, which the other tools do not
    return sample_idx


def _packed(lengths: np.ndarray, documents: range) -> np.ndarray:
    """A copy to look up at random: an `.idx` file's own array is not aligned, and often twice as wide as it need be."""
    own = lengths[documents.start : documents.stop]
    table = np.empty(documents.stop, np.min_scalar_type(int(own.max())))
    table[documents.start :] = own
    return table
