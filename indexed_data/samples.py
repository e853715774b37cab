"""Training samples of one length, cut from the shuffled documents of a corpus."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from indexed_data.dataset import IndexedDataset
from indexed_data.errors import DataError
from indexed_data.mappings import load_mappings
from indexed_data.splits import SPLIT_NAMES, Rounding, split_ranges


class SampleDataset:
    """At least `samples` samples, in whole epochs of `documents`. Item i is `{"input_ids": int64[seq_len + 1]}`.

    `name` is what messages call these documents, as in "the valid split".
    """

    def __init__(
        self,
        dataset: IndexedDataset,
        documents: range,
        samples: int,
        seq_len: int,
        seed: int,
        cache_dir: Path | None = None,
        *,
        name: str = "the split",
    ) -> None:
        if documents.step != 1 or not 0 <= documents.start <= documents.stop <= len(dataset):
            raise ValueError(f"{documents} is not a run of the {len(dataset)} documents in {dataset.prefix}.")
        samples, seq_len, seed = int(samples), int(seq_len), int(seed)  # numpy's integers could overflow
        if samples < 0 or seq_len < 1 or not 0 <= seed < 2**32:
            raise DataError(
                f"Cannot draw {samples} samples of length {seq_len} with seed {seed}. "
                f"Give 0 or more samples, a length of 1 or more, and a seed from 0 to {2**32 - 1}."
            )
        self.tokens_per_epoch = dataset.tokens_in(documents)
        # Fewer tokens than one sample holds are repeated, as in FlagAI, whose own demo relies on it.
        if not self.tokens_per_epoch:
            raise DataError(
                f"In {dataset.prefix}, {name} has no tokens: it got {len(documents):,} of {len(dataset):,} documents. "
                "Give it a larger share, or add data."
            )
        self.dataset = dataset
        self.seq_len = seq_len
        self.mappings = load_mappings(dataset, documents, samples, seq_len, seed, cache_dir)
        self._arguments = (dataset, documents, samples, seq_len, seed, cache_dir)

    def __len__(self) -> int:
        return len(self.mappings.shuffle_idx)

    def __getitem__(self, item: int) -> dict[str, np.ndarray]:
        return {"input_ids": np.concatenate(self.pieces(item), dtype=np.int64)}

    def pieces(self, item: int) -> list[np.ndarray]:
        """The sample's tokens, in one array for each document that it takes from."""
        self.dataset.check_unchanged()
        doc_idx, sample_idx, shuffle_idx = self.mappings
        sample = int(shuffle_idx[item])
        (first, start), (last, end) = sample_idx[sample : sample + 2].tolist()
        pieces = [self.dataset[document] for document in doc_idx[first : last + 1].tolist()]
        pieces[-1] = pieces[-1][: end + 1]  # a sample ends on the token with which the next one starts
        pieces[0] = pieces[0][start:]
        if sum(map(len, pieces)) != self.seq_len + 1:
            raise DataError(
                f"The cached sample mappings of {self.dataset.prefix} are damaged. "
                "Delete the folder `mappings` in the cache, and they will be rebuilt."
            )
        return self.dataset.verified(pieces)

    def origin(self, item: int) -> dict[str, Any]:
        """Return the non-empty documents that the sample takes tokens from, and their files and lines."""
        doc_idx, sample_idx, shuffle_idx = self.mappings
        sample = int(shuffle_idx[item])
        numbers = doc_idx[sample_idx[sample, 0] : sample_idx[sample + 1, 0] + 1]
        documents = numbers[self.dataset.lengths[numbers] > 0].tolist()
        return {"documents": documents, "sources": self.dataset.sources(documents)}

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        # A loader's worker process shares the cached mappings, instead of being sent a copy.
        return type(self), self._arguments


def build_train_valid_test_datasets(
    prefix: str | Path,
    split: str,
    samples: Sequence[int],
    seq_len: int,
    seed: int,
    *,
    rounding: Rounding = "flagai",
    cache_dir: Path | None = None,
) -> tuple[SampleDataset | None, SampleDataset | None, SampleDataset | None]:
    """Split the indexed dataset at `prefix` by document, and return its train, validation and test samples.

    `split` gives the shares, as in `"90,10"` or `"98,1,1"`. A split with no documents is None. `samples` gives the
    minimum number of samples for each split, where zero or a missing number means one epoch. Each sample is a dict
    whose `input_ids` has `seq_len + 1` tokens, and `seed` sets their order. `rounding` chooses whether the split is
    rounded as in FlagAI or as in megatron-core.
    """
    if len(samples) > len(SPLIT_NAMES):
        raise DataError(f"Got {len(samples)} sample counts. Give at most three: train, valid and test.")
    dataset = IndexedDataset(prefix)
    ranges = split_ranges(split, len(dataset), rounding)
    train, valid, test = (
        SampleDataset(dataset, documents, count, seq_len, seed, cache_dir, name=f"the {name} split")
        if documents
        else None
        for name, documents, count in zip(SPLIT_NAMES, ranges, [*samples, 0, 0, 0], strict=False)
    )
    return train, valid, test
