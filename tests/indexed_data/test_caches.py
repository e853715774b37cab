import os

import numpy as np
import pytest

from indexed_data import DataError
from indexed_data.corpus import open_corpus
from indexed_data.mappings import build_mappings, load_mappings
from indexed_data.tokenizer import load_tokenizer
from tests.indexed_data.support import texts_of, write_jsonl

LENGTHS = np.random.default_rng(0).integers(1, 50, 60_000).astype(np.int32)
SETTINGS = {"lengths": LENGTHS, "documents": range(50_000), "samples": 100_000, "seq_len": 16, "seed": 1}


def same(left, right):
    return all(np.array_equal(a, b) for a, b in zip(left, right, strict=True))


@pytest.mark.parametrize(
    "change",
    [
        {"lengths": LENGTHS[::-1].copy()},
        {"documents": range(1, 50_001)},
        {"samples": 200_000},
        {"seq_len": 17},
        {"seed": 2},
    ],
    ids=lambda change: next(iter(change)),
)
def test_changed_data_or_settings_never_meet_a_stale_mapping(change, cache_dir):
    first = load_mappings(**SETTINGS, cache_dir=cache_dir)
    second = load_mappings(**SETTINGS | change, cache_dir=cache_dir)
    assert len(list(cache_dir.glob("mappings/*/doc_idx.npy"))) == 2
    assert same(second, build_mappings(**SETTINGS | change))
    assert not same(first, second)


def test_a_whole_mapping_is_reused_and_a_cut_one_rebuilt(cache_dir):
    load_mappings(**SETTINGS, cache_dir=cache_dir)
    [path] = cache_dir.glob("mappings/*/sample_idx.npy")
    written = path.stat().st_mtime_ns
    load_mappings(**SETTINGS, cache_dir=cache_dir)
    assert path.stat().st_mtime_ns == written
    os.truncate(path, 1000)
    assert same(load_mappings(**SETTINGS, cache_dir=cache_dir), build_mappings(**SETTINGS))


def test_an_edited_raw_file_is_indexed_again_though_its_size_and_time_are_the_same(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["old"])
    before = path.stat()
    assert texts_of(open_corpus(str(path), lambda: load_tokenizer("bytes"))) == ["old"]
    write_jsonl(path, ["new"])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert texts_of(open_corpus(str(path), lambda: load_tokenizer("bytes"))) == ["new"]


def test_a_cache_that_cannot_be_written_names_the_way_out(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DataError, match="Set ENVTRAINER_CACHE"):
        load_mappings(**SETTINGS, cache_dir=tmp_path / "file")
