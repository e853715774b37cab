"""Samples, splits and blends against megatron-core's, on seeded random corpora."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest

from indexed_data import DataError, IndexedDataset, build_train_valid_test_datasets, build_weighted_datasets
from indexed_data.blend_order import BlendOrder
from indexed_data.samples import SampleDataset
from indexed_data.splits import split_ranges
from tests.indexed_data.support import megatron, write_sparse, write_with_megatron


def random_corpus(prefix, random):
    lengths = random.integers(0, random.choice([8, 40, 200]), random.integers(150, 300))
    return str(write_with_megatron(prefix, [random.integers(1, 60_000, length) for length in lengths]))


def megatrons_datasets(prefixes, weights, split, samples, seq_len, seed):
    gpt = megatron().gpt_dataset
    tokenizer = SimpleNamespace(vocab_size=60_000, eod=0, pad=60_001, unique_identifiers={"class": "test"})
    config = gpt.GPTDatasetConfig(
        random_seed=seed,
        sequence_length=seq_len,
        blend=(prefixes, weights),
        split=split,
        tokenizer=tokenizer,
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    builder = megatron().blended_megatron_dataset_builder.BlendedMegatronDatasetBuilder
    return builder(gpt.GPTDataset, samples, lambda: True, config).build()


def random_settings(random):
    split = ",".join(map(str, random.integers([10, 5, 5], [60, 20, 20])))
    return split, random.integers(1, 200, 3).tolist(), int(random.integers(2, 20)), int(random.integers(2**31))


def assert_same_samples(ours, theirs, items):
    for item in items:
        sample = theirs[item]
        assert ours[item]["input_ids"].tolist() == [*sample["tokens"].tolist(), int(sample["labels"][-1])]


@pytest.mark.parametrize("seed", range(30))
def test_random_corpora_and_splits_give_megatrons_samples(tmp_path, seed, monkeypatch):
    monkeypatch.setattr("indexed_data.mappings._CHUNK", 1 + seed * 3)
    random = np.random.default_rng(seed)
    prefix, settings = random_corpus(tmp_path / "a", random), random_settings(random)
    built = build_train_valid_test_datasets(prefix, *settings, rounding="megatron")
    for ours, theirs in zip(built, megatrons_datasets([prefix], None, *settings), strict=True):
        assert np.array_equal(ours.mappings.doc_idx, theirs.document_index)
        assert np.array_equal(ours.mappings.sample_idx, theirs.sample_index)
        assert np.array_equal(ours.mappings.shuffle_idx, theirs.shuffle_index)
        assert_same_samples(ours, theirs, random.integers(len(theirs), size=20))


@pytest.mark.parametrize("seed", range(10))
def test_random_blends_give_megatrons_samples(tmp_path, seed):
    random = np.random.default_rng(seed)
    prefixes = [random_corpus(tmp_path / str(number), random) for number in range(random.integers(2, 5))]
    weights = (random.integers(1, 9, len(prefixes)) if seed % 2 else random.random(len(prefixes))).tolist()
    settings = random_settings(random)
    flat = [item for pair in zip(weights, prefixes, strict=True) for item in pair]
    built = build_weighted_datasets(flat, *settings, rounding="megatron")
    for ours, theirs in zip(built, megatrons_datasets(prefixes, weights, *settings), strict=True):
        assert_same_samples(ours, theirs, range(len(theirs)))


@pytest.mark.parametrize(
    "weights",
    [[1], [2, 1], [1, 1, 1], [7, 2, 1], [1e-5, 0.6, 0.4], [67, 15, 4.5, 4.5, 4.5, 2.5, 2], *range(4)],
    ids=str,
)
def test_a_long_blend_keeps_megatrons_order(weights, cache_dir, monkeypatch):
    monkeypatch.setattr("indexed_data.blend_order._LANES", 500)  # so that each has several blocks to run
    monkeypatch.setattr("indexed_data.blend_order._CACHE_FROM", 1)
    if isinstance(weights, int):
        weights = np.random.default_rng(weights).random(3 + 9 * weights) ** 3
    shares, size = np.array(weights) / np.sum(weights), 400_001
    corpora, items = np.zeros(size, np.int16), np.zeros(size, np.int64)
    megatron().helpers.build_blending_indices(corpora, items, shares, len(shares), size, False)
    order = BlendOrder(shares, size)
    before_each_block = np.cumsum(np.eye(len(shares), dtype=np.int8)[corpora], axis=0, dtype=np.int32)[255::256]
    assert [order.taken(end) for end in range(256, size, 256)] == before_each_block.tolist()
    assert order.taken(size) == np.bincount(corpora, minlength=len(shares)).tolist()
    for position in [*range(600), *range(size - 600, size)]:
        assert order[position] == (corpora[position], items[position])
    assert len(list(cache_dir.glob("blends/*/starts.npy"))) == 1


@pytest.fixture
def two(tmp_path):
    """Corpora of all ones and of all twos."""
    return [write_with_megatron(tmp_path / str(token), [[token] * 10] * 10) for token in (1, 2)]


def sources_of(blend):
    return [int(sample["input_ids"][0]) for sample in blend]


def test_the_weighted_builder_follows_flagai(two):
    train, valid, test = build_weighted_datasets(["2", two[0], 1, two[1]], "90,10", [33, 3], 4, 1)
    assert sources_of(train)[:9] == [1, 2, 1, 1, 2, 1, 1, 2, 1]
    # 22 and 11 samples, and the margin, which here asks for a second epoch of the first corpus.
    assert [len(member) for member in train.members] == [44, 22]
    assert (len(train), len(valid), test) == (66, 6, None)
    longer = build_weighted_datasets([2, two[0], 1, two[1]], "90,10", [33], 4, 1, train_max_samples=300)[0]
    assert sources_of(pickle.loads(pickle.dumps(longer))) == [1, 2, 1] * 100


def test_a_corpus_with_no_weight_is_never_drawn(two):
    train, _, _ = build_weighted_datasets([0, two[0], 1, two[1]], "100", [10], 4, 1)
    assert set(sources_of(train)) == {2}


@pytest.mark.parametrize("weights", [(0, 0), (-1, 2), (float("nan"), 1), ("heavy", 1)])
def test_bad_weights_are_refused(two, weights):
    with pytest.raises(DataError, match=r"are not valid|is not a list such as"):
        build_weighted_datasets([weights[0], two[0], weights[1], two[1]], "100", [10], 4, 1)


def test_the_two_roundings_of_a_split_differ_where_the_tools_do():
    assert (split_ranges("90,10", 25)[0].stop, split_ranges("90,10", 25, "megatron")[0].stop) == (23, 22)


def test_samples_beyond_2_to_the_32_tokens_are_right(tmp_path):
    lengths = np.full(3000, 1_500_001)
    prefix = write_sparse(tmp_path / "sparse", lengths)
    last = np.random.default_rng(0).integers(1, 60_000, lengths[-1], np.uint16)
    with (tmp_path / "sparse.bin").open("r+b") as file:
        file.seek(-last.nbytes, 2)
        file.write(last.data)
    assert lengths[:-1].sum() > 2**32
    samples = SampleDataset(IndexedDataset(prefix), range(3000), 0, 65_536, 0)
    doc_idx, sample_idx, shuffle_idx = samples.mappings
    theirs = megatron().helpers.build_sample_idx(lengths.astype(np.int32), doc_idx, 65_536, 1, int(lengths.sum()))
    assert np.array_equal(sample_idx, theirs)
    row = np.flatnonzero(doc_idx[theirs[:, 0]] == 2999)[0]
    item = np.flatnonzero(shuffle_idx == row)[0]
    assert np.array_equal(samples[item]["input_ids"], last[theirs[row, 1] :][:65_537])
