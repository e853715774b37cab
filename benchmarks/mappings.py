"""Sample mappings and blends beside megatron-core's, which are checked to be equal.

    python benchmarks/mappings.py

The corpus is a sparse `.bin`, so only its `.idx` and the mappings take room: about 1.4 GB at the default size.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from indexed_data import IndexedDataset, mappings
from indexed_data.blend_order import BlendOrder
from indexed_data.idx_format import write_index
from indexed_data.samples import SampleDataset

with warnings.catch_warnings(action="ignore"):
    from megatron.core.datasets import gpt_dataset, helpers

SEQ_LEN, SEED = 2048, 2023
BLENDS = ([7, 2, 1], [67, 15, 4.5, 4.5, 4.5, 2.5, 2], np.random.default_rng(0).random(22) ** 2)
WARM_START = """
import sys, time
started = time.perf_counter()
from indexed_data import build_train_valid_test_datasets
train, _, _ = build_train_valid_test_datasets(sys.argv[1], "100", [0], int(sys.argv[2]), int(sys.argv[3]))
train.dataset.fingerprint, train[len(train) - 1]
print(time.perf_counter() - started)
"""


def race(label: str, ours: Callable[[], Any], theirs: Callable[[], Any], rounds: int) -> tuple[Any, Any]:
    """Print the median times of two contenders that take turns, and return what they made."""
    results: list[Any] = [None, None]
    times: list[list[tuple[float, float]]] = [[], []]
    for _ in range(rounds):
        for side, contender in enumerate((ours, theirs)):
            results[side] = None
            started, cpu_started = time.perf_counter(), time.process_time()
            results[side] = contender()
            times[side].append((time.perf_counter() - started, time.process_time() - cpu_started))
    (wall, cpu), (their_wall, their_cpu) = (map(statistics.median, zip(*own, strict=True)) for own in times)
    print(f"{label:40}{wall:8.2f}{their_wall:10.2f}{wall / their_wall:12.2f}{cpu / their_cpu:8.2f}", flush=True)
    return results[0], results[1]


def write_corpus(prefix: Path, documents: int) -> np.ndarray:
    """Zeros, but for the tokens of the last document, which are returned."""
    random = np.random.default_rng(0)
    lengths = random.integers(1, 400, documents, np.int32)
    lengths[-1] = 3 * SEQ_LEN
    last = random.integers(1, 60_000, lengths[-1], np.uint16)
    with Path(f"{prefix}.idx").open("wb") as file:
        write_index(file, [lengths], last.dtype)
    with Path(f"{prefix}.bin").open("wb") as file:
        file.seek(int(lengths[:-1].sum(dtype=np.int64)) * last.itemsize)
        file.write(last.data)
    return last


def compare_mappings(prefix: Path, documents: int, rounds: int) -> None:
    last = write_corpus(prefix, documents)
    dataset = IndexedDataset(prefix)
    everything, tokens = range(documents), len(dataset.tokens)

    def their_starts(doc_idx: np.ndarray) -> np.ndarray:
        return helpers.build_sample_idx(dataset.lengths.copy(), doc_idx, SEQ_LEN, 1, tokens)

    def theirs() -> tuple[np.ndarray, ...]:
        random = np.random.RandomState(SEED)
        doc_idx = gpt_dataset._build_document_index(np.arange(documents, dtype=np.int32), 1, random, False)
        sample_idx = their_starts(doc_idx)
        return doc_idx, sample_idx, gpt_dataset._build_shuffle_index(len(sample_idx) - 1, len(sample_idx) - 1, random)

    label = f"{documents:,} documents"
    ours, expected = race(
        label, lambda: mappings.build_mappings(dataset.lengths, everything, 0, SEQ_LEN, SEED), theirs, rounds
    )
    assert all(map(np.array_equal, ours, expected))
    doc_idx, sample_idx, shuffle_idx = expected
    race(
        "  sample_idx alone, the part in C++",
        lambda: mappings._sample_starts(
            mappings._packed(dataset.lengths, everything), doc_idx, len(shuffle_idx), SEQ_LEN
        ),
        lambda: their_starts(doc_idx),
        rounds,
    )

    samples = SampleDataset(IndexedDataset(prefix), everything, 0, SEQ_LEN, SEED)
    row = np.flatnonzero(doc_idx[sample_idx[:, 0]] == documents - 1)[0]
    sample = samples[np.flatnonzero(shuffle_idx == row)[0]]["input_ids"]
    assert np.array_equal(sample, last[sample_idx[row, 1] :][: SEQ_LEN + 1])
    command = [sys.executable, "-c", WARM_START, str(prefix), str(SEQ_LEN), str(SEED)]
    warm = statistics.median(float(subprocess.check_output(command)) for _ in range(rounds))
    print(f"  {tokens:,} tokens; a sample of the last ones is right; warm start with imports {warm:.2f} s")


def compare_blend(shares: np.ndarray, size: int, folder: Path, rounds: int) -> None:
    def theirs() -> tuple[np.ndarray, np.ndarray]:
        corpora, items = np.zeros(size, np.int16), np.zeros(size, np.int64)
        helpers.build_blending_indices(corpora, items, shares, len(shares), size, False)
        return corpora, items

    def ours() -> BlendOrder:
        return BlendOrder(shares.tolist(), size, Path(tempfile.mkdtemp(dir=folder)))

    order, (corpora, items) = race(f"blend of {size:,} from {len(shares)} corpora", ours, theirs, rounds)
    for position in [*np.random.default_rng(0).integers(size, size=1000).tolist(), *range(size - 1000, size)]:
        assert order[position] == (corpora[position], items[position])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--documents", type=int, default=50_000_000)
    parser.add_argument("--samples", type=int, default=100_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["ENVTRAINER_CACHE"] = temporary
        print(f"{'seconds':40}{'ours':>8}{'megatron':>10}{'time ratio':>12}{'by CPU':>8}")
        compare_mappings(Path(temporary, "corpus"), args.documents, args.rounds)
        for weights in BLENDS:
            compare_blend(np.array(weights) / np.sum(weights), args.samples, Path(temporary), args.rounds)


if __name__ == "__main__":
    main()
