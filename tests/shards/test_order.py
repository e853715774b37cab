"""The order of a sharded corpus's rows, against counts of single tokens."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from indexed_data.lanes import LaneOrder, Reads, Spans


def read(order, rows, counts):
    """Counts the tokens that the rows have as inputs."""
    for number in rows:
        counts[np.concatenate([np.arange(*span) for span in order.row(number)])[:-1]] += 1
    return counts


@pytest.mark.parametrize("tokens", [1000, 40_003, 300_001])
def test_an_epoch_reads_each_token_once(tokens):
    order, counts, rows = LaneOrder(Spans([0], [tokens]), 8, 1), np.zeros(tokens, int), tokens // 8
    assert np.bincount(read(order, range(rows), counts)).tolist() == [tokens % 8, 8 * rows]
    assert read(order, range(rows, 2 * rows), counts).max() == 2 and order.row(0) != order.row(rows)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(2, 40), st.integers(0, 700), st.sets(st.integers(0, 3), min_size=1)), max_size=5))
def test_after_any_change_the_least_read_tokens_come_first(readings):
    counts, earlier, passes = np.zeros(4 * 4000, int), [], 0
    for seed, (seq_len, rows, shards) in enumerate(readings):
        own = np.concatenate([np.arange(3000) + 4000 * shard for shard in shards])
        spans = Spans(*zip(*((4000 * shard, 4000 * shard + 3000) for shard in sorted(shards)), strict=True))
        order, before = LaneOrder(spans, seq_len, seed, Reads(earlier)), counts.copy()
        read(order, range(rows), counts)
        earlier += order.read_by(rows)
        # No token is read again while another has been read less, but for the end of each pass that fills no row.
        passes += counts.max() + 1
        most = counts[counts > before].max(initial=0)
        assert (counts[own] < most - 1).sum() <= 40 * passes and (counts - before).sum() == rows * seq_len
        assert (counts - before)[own].sum() == rows * seq_len


def test_a_change_of_length_repeats_nothing_and_keeps_rows_whole():
    spans, counts = Spans([0], [2_000_000]), np.zeros(2_000_000, int)
    short = LaneOrder(spans, 16, 0)
    long = LaneOrder(spans, 64, 0, Reads(short.read_by(30_000)))
    read(short, range(30_000), counts)
    assert np.bincount(read(long, range((2_000_000 - 480_000) // 64), counts)).tolist() == [0, 2_000_000]
    assert np.mean([len(long.row(number)) == 1 for number in range(2000)]) > 0.8


@pytest.mark.parametrize(("shards", "tokens", "batch"), [(64, 2000, 32), (2000, 10**9, 1024)])
def test_a_batch_mixes_shards_as_a_full_shuffle_does(shards, tokens, batch):
    order, luck = LaneOrder(Spans([0], [shards * tokens]), 16, 0), np.random.default_rng(0)
    ours = [len({order.row(step * batch + row)[0][0] // tokens for row in range(batch)}) for step in range(0, 200, 10)]
    shuffled = [len(set(luck.choice(shards * tokens // 16, batch, replace=False) * 16 // tokens)) for _ in range(20)]
    assert np.mean(ours) >= 0.97 * np.mean(shuffled)


def test_the_order_is_the_one_that_stored_runs_have():
    spans = Spans([0, 10**6], [50_000, 10**6 + 70_000])
    first = LaneOrder(spans, 16, 2023)
    second = LaneOrder(spans, 32, 2023, Reads(first.read_by(1500)))
    assert [first.row(0), first.row(9000), second.row(0)] == [
        [(1009154, 1009171)],
        [(1053334, 1053351)],
        [(1029028, 1029061)],
    ]
