import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from indexed_data import DataError, IndexedDataset, mappings
from indexed_data.corpus import open_corpus
from indexed_data.mappings import build_mappings, load_mappings
from indexed_data.tokenizer import load_tokenizer
from tests.indexed_data.support import texts_of, write_jsonl, write_sparse

LENGTHS = np.random.default_rng(0).integers(1, 50, 60_000)
SETTINGS = {"documents": range(50_000), "samples": 100_000, "seq_len": 16, "seed": 1}


@pytest.fixture
def dataset(tmp_path):
    return IndexedDataset(write_sparse(tmp_path / "corpus", LENGTHS))


def same(left, right):
    return all(np.array_equal(a, b) for a, b in zip(left, right, strict=True))


@pytest.mark.parametrize(
    "change", [{"documents": range(1, 50_001)}, {"samples": 200_000}, {"seq_len": 17}, {"seed": 2}]
)
def test_changed_settings_never_meet_a_stale_mapping(change, dataset, cache_dir):
    first = load_mappings(dataset, **SETTINGS, cache_dir=cache_dir)
    second = load_mappings(dataset, **SETTINGS | change, cache_dir=cache_dir)
    assert len(list(cache_dir.glob("mappings/*/doc_idx.npy"))) == 2
    assert same(second, build_mappings(LENGTHS, **SETTINGS | change))
    assert not same(first, second)


def test_other_data_at_the_same_prefix_never_meets_a_stale_mapping(dataset, cache_dir):
    load_mappings(dataset, **SETTINGS, cache_dir=cache_dir)
    other = IndexedDataset(write_sparse(dataset.prefix, LENGTHS[::-1]))
    assert same(load_mappings(other, **SETTINGS, cache_dir=cache_dir), build_mappings(LENGTHS[::-1], **SETTINGS))


def test_a_whole_mapping_is_reused_and_a_cut_one_rebuilt(dataset, cache_dir):
    load_mappings(dataset, **SETTINGS, cache_dir=cache_dir)
    [path] = cache_dir.glob("mappings/*/sample_idx.npy")
    written = path.stat().st_mtime_ns
    load_mappings(dataset, **SETTINGS, cache_dir=cache_dir)
    assert path.stat().st_mtime_ns == written
    os.truncate(path, 1000)
    assert same(load_mappings(dataset, **SETTINGS, cache_dir=cache_dir), build_mappings(LENGTHS, **SETTINGS))


def test_ranks_that_start_together_build_once_and_map_the_same_file(dataset, cache_dir, monkeypatch):
    builds = []
    monkeypatch.setattr(mappings, "build_mappings", lambda *arguments: builds.append(1) or build_mappings(*arguments))
    with ThreadPoolExecutor(4) as ranks:
        results = list(ranks.map(lambda _: load_mappings(dataset, **SETTINGS, cache_dir=cache_dir), range(4)))
    assert len(builds) == 1
    [file] = cache_dir.glob("mappings/*/doc_idx.npy")
    assert Path("/proc/self/maps").read_text().count(str(file)) == len(results)


def test_a_remembered_check_does_not_hide_later_damage(dataset, cache_dir, monkeypatch):
    monkeypatch.setattr("indexed_data.dataset._REMEMBER_CHECKS_FROM", 1)
    monkeypatch.setattr("indexed_data.dataset.time", SimpleNamespace(time=lambda: time.time() + 10))
    assert IndexedDataset(dataset.prefix).fingerprint == dataset.fingerprint
    assert len(list(cache_dir.glob("indexes/*/lengths.sha256"))) == 1
    time.sleep(0.02)  # a tick of the file system's clock
    with Path(f"{dataset.prefix}.idx").open("r+b") as file:
        file.seek(1000)
        file.write(b"\x7f")
    with pytest.raises(DataError, match="is damaged"):
        IndexedDataset(dataset.prefix)


def test_an_edited_raw_file_is_indexed_again_though_its_size_and_time_are_the_same(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["old"])
    before = path.stat()
    assert texts_of(open_corpus(str(path), lambda: load_tokenizer("bytes"))) == ["old"]
    write_jsonl(path, ["new"])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert texts_of(open_corpus(str(path), lambda: load_tokenizer("bytes"))) == ["new"]


def test_a_cache_that_cannot_be_written_names_the_way_out(dataset, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DataError, match="Set ENVTRAINER_CACHE"):
        load_mappings(dataset, **SETTINGS, cache_dir=tmp_path / "file")
