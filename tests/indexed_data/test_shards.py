"""The bytes do not depend on how the work is divided."""

import csv
import gzip
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

from indexed_data import DataError, IndexedDataset
from indexed_data.prefix import files_of
from tests.indexed_data.support import megatron, pair_bytes, random_texts, texts_of, write_jsonl, write_with_megatron

TEXTS = random_texts(1, 300)


@pytest.fixture
def corpus(tmp_path):
    folder = tmp_path / "corpus"
    folder.mkdir()
    lines = [json.dumps({"text": text}, ensure_ascii=False) for text in TEXTS]
    (folder / "a.jsonl").write_text("\r\n".join([*lines[:70], "bad", '{"text": ""}', *lines[70:100]]), "utf-8-sig")
    (folder / "b.jsonl").touch()
    (folder / "c.jsonl.gz").write_bytes(gzip.compress("\n".join([*lines[100:150], "bad"]).encode()))
    with (folder / "d.csv").open("w", newline="", encoding="utf-16") as file:
        csv.writer(file).writerows([text] for text in ["text", *TEXTS[150:200]])
    pyarrow.parquet.write_table(pyarrow.table({"text": TEXTS[200:250]}), folder / "e.parquet")
    (folder / "f.json").write_text(f"[{','.join(lines[250:])}]", "utf-8")
    return folder


def all_bytes(prefix):
    return [path.read_bytes() for path in files_of(prefix)]


@pytest.mark.parametrize("count", [1, 2, 7, 40])
def test_merged_shards_are_the_files_of_one_job(index, merge, corpus, tmp_path, count):
    whole = index(corpus, "--skip-bad")
    assert texts_of(whole) == TEXTS
    shards = [index(corpus, "--skip-bad", "--shard", f"{i}/{count}", output=f"part-{i}") for i in range(count)]
    assert max(len(IndexedDataset(shard)) for shard in shards) <= 300 * 5 / count
    assert all_bytes(merge(*reversed(shards))) == all_bytes(whole)
    assert all_bytes(merge(*sorted(tmp_path.glob("part-*")))) == all_bytes(whole)


def test_a_file_may_be_cut_at_any_byte(index, merge, tmp_path):
    source = tmp_path / "a.txt"
    source.write_bytes("\ufeffé\r\n\nb\rc\n\ufeffd\ne".encode())
    count = source.stat().st_size + 3
    for shard in range(count):
        index(source, "--text-unit", "line", "--shard", f"{shard}/{count}", output=f"part-{shard}")
    assert texts_of(merge(tmp_path / "part-*")) == ["é", "b", "c", "d", "e"]


def test_the_bytes_do_not_depend_on_the_workers(index, corpus, monkeypatch):
    expected = all_bytes(index(corpus, "--skip-bad"))
    monkeypatch.setattr("indexed_data.indexing.batches._BATCH_RECORDS", 7)
    for workers in (1, 3):
        assert all_bytes(index(corpus, "--skip-bad", "--workers", workers)) == expected
    with pytest.raises(DataError, match=r"a\.jsonl, line 71: not valid JSON"):
        index(corpus, "--workers", 2)


def test_a_worker_that_dies_is_reported(index, corpus, monkeypatch):
    def dying(command, start=subprocess.Popen, **options):
        return start([sys.executable, "-c", "exit(9)"], **options)

    monkeypatch.setattr("indexed_data.indexing.batches._BATCH_RECORDS", 7)
    monkeypatch.setattr(subprocess, "Popen", dying)
    with pytest.raises(DataError, match="ended with status 9"):
        index(corpus)


def test_shards_that_do_not_make_one_job_are_refused(index, merge, tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    first, second, third = (index(source, "--shard", f"{i}/3", output=f"part-{i}") for i in range(3))
    with pytest.raises(DataError, match="missing: 1/3"):
        merge(first, third)
    with pytest.raises(DataError, match="both shard 1/3"):
        merge(first, second, third, index(source, "--shard", "1/3", output="again"))
    with pytest.raises(DataError, match="different start or end tokens"):
        merge(first, second, index(source, "--shard", "2/3", "--bos", output="marked"))
    with pytest.raises(DataError, match="already holds shard 0/3"):
        index(source, "--shard", "1/3", output="part-0")
    with pytest.raises(DataError, match="is not part of"):
        merge(first, second, index(write_jsonl(source, TEXTS[1:]), "--shard", "2/3", output="changed"))
    assert not list(tmp_path.glob("*merged*"))


def test_merging_finds_damage_that_opening_does_not(index, merge, tmp_path):
    prefix = index(write_jsonl(tmp_path / "a.jsonl", ["x" * 3_000_000]))
    with Path(f"{prefix}.bin").open("r+b") as file:
        file.seek(70_000)  # between two of the blocks that opening samples
        file.write(b"y")
    with pytest.raises(DataError, match="its checksum has changed"):
        merge(prefix)


def test_foreign_datasets_merge_as_megatron_merges_them(merge, tmp_path):
    builder = megatron().indexed_dataset.IndexedDatasetBuilder
    sentences = builder(str(tmp_path / "a.bin"), dtype=np.int32)
    sentences.add_document(np.array([1, 2, 70_000]), [2, 1])
    sentences.finalize(str(tmp_path / "a.idx"))
    theirs = builder(str(tmp_path / "theirs.bin"), dtype=np.int32)
    theirs.add_index(str(write_with_megatron(tmp_path / "wide", [[4], [5, 65_535]], np.int32)))
    theirs.add_index(str(tmp_path / "a"))
    theirs.finalize(str(tmp_path / "theirs.idx"))
    narrow = write_with_megatron(tmp_path / "narrow", [[4], [5, 65_535]], np.uint16)
    assert pair_bytes(merge(narrow, tmp_path / "a")) == pair_bytes(tmp_path / "theirs")
