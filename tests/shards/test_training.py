"""Runs on sharded corpora. Each token of the corpus is a different id, so a row shows where it came from."""

import gzip
import json
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from indexed_data import DataError, build_train_valid_test_datasets
from indexed_data.idx_format import write_index
from tests.harness.runs import TINY, Tiny, records
from tests.shards.support import END, index, prefixes_in, write_rows
from trainer_core import UserError
from trainer_core.cli import main
from trainer_core.conformance.reference import bits_of
from trainer_core.data.shards import landmarks

SPY = """
import json
from trainer_core import hookimpl

@hookimpl
def trainer_model_built(model):
    def note(module, ids):
        with open("train.jsonl" if module.training else "valid.jsonl", "a") as file:
            file.writelines(json.dumps(row) + "\\n" for row in ids[0].tolist())

    model.get_input_embeddings().register_forward_pre_hook(note)
"""


def numbered_shard(number, folder="shards", dtype="<u2"):
    """Another tool's shard, with the ids from 400 times its number on, in 20 documents."""
    write_shard(f"{folder}/s{number}", np.arange(400 * number, 400 * number + 400).reshape(20, 20), dtype)


def write_shard(prefix, documents, dtype="<u2"):
    Path(prefix).parent.mkdir(exist_ok=True)
    documents.astype(dtype).tofile(f"{prefix}.bin")
    with Path(f"{prefix}.idx").open("wb") as file:
        write_index(file, [np.full(*documents.shape)], np.dtype(dtype))


def seen(split):
    lines = Path(f"{split}.jsonl").read_text().splitlines()
    Path(f"{split}.jsonl").unlink()
    return Counter(token for line in lines for token in json.loads(line))


def batch(tiny, step, capsys, **changes):
    capsys.readouterr()
    assert main(["batch", tiny.file(**changes), f"--step={step}", "--json"]) == 0
    return json.loads(capsys.readouterr().out)["rows"]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def numbered(tmp_path):
    for number in range(3):
        numbered_shard(number, dtype=("<u2", "<i4")[number % 2])
    Path("spy.py").write_text(SPY)
    keys = {"data": {"train": "shards", "seq_len": 10}, "train": {"steps": None, "epochs": 1, "global_batch": 8}}
    return Tiny(tmp_path, TINY | {"vocab_size": 2000}, plugins=["spy.py"], eval={"max_samples": 99}, **keys)


@pytest.fixture
def indexed(tmp_path):
    write_rows("raw/a.jsonl", 300)
    index("raw", "--output=corpus.d/", "--shard-tokens=4K", "--workers=1")
    return Tiny(tmp_path, data={"train": "corpus.d"}, train={"steps": 6, "exact": True})


def test_a_grown_corpus_keeps_its_validation_rows_and_repeats_nothing(numbered, capsys):
    numbered.fit(stop_at=3)
    numbered_shard(3)
    numbered.fit(stop_at=5)
    read = seen("train")
    assert "shards has grown by 1 shard; to read those too" in capsys.readouterr().out and max(read) < 1200
    numbered.fit(allow_change=["data.train"])
    read, held = read + seen("train"), {token for token in range(1200) if token % 400 >= 360}
    assert max(read.values()) == 1 and not held & read.keys() and len(read) == (1600 - 120 - 1) // 10 * 10
    assert len(valid := seen("valid")) == 110 and valid.keys() <= held
    assert main(["replay", str(numbered.run), "--step=2"]) == 0


def test_a_phase_with_longer_rows_reads_what_is_left_beside_a_single_dataset(numbered):
    numbered_shard(4, "single")
    blend = [{"path": ["shards/s0", "shards/s[12].*"], "weight": 3}, {"path": "single/s4", "weight": 1}]
    numbered.fit(
        data={"train": blend}, phases=[{"after": 5, "data": {"seq_len": 20}}], train={"epochs": None, "steps": 11}
    )
    read = seen("train")
    assert max(read[token] for token in range(1200)) == 1
    assert sum(token < 1200 for token in read) == 0.75 * 8 * (5 * 10 + 6 * 20)
    assert all(token % 400 < 360 for token in read) and all(token % 400 >= 360 for token in seen("valid"))


def test_a_dataset_that_becomes_a_shard_keeps_its_held_out_documents_and_repeats_nothing(numbered):
    numbered.fit(stop_at=1, data={"train": "shards/s0"})
    numbered.fit(stop_at=2, data={"train": "shards/s0", "seq_len": 15}, allow_change=["data.seq_len"])
    Path("shards").rename("moved")
    numbered.fit(stop_at=4, data={"train": "moved"}, allow_change=["data.train", "data.seq_len"])
    numbered.fit(data={"train": "moved", "seq_len": 20}, allow_change=["data.seq_len"])
    assert set(range(360, 400)).isdisjoint(read := seen("train")) and max(read.values()) == 1 and len(read) >= 1120
    assert seen("valid").keys() <= set(range(360, 400))
    assert main(["replay", str(numbered.run), "--step=3"]) == 0


@pytest.mark.parametrize("first", ["shards", "shards/s1"])
def test_another_tools_copy_of_held_out_documents_is_refused(numbered, first):
    documents = np.arange(1200).reshape(-1, 20)
    shuffled = np.random.RandomState(0).permutation(documents)
    write_shard("cut/a", shuffled[:25]), write_shard("cut/b", shuffled[25:])
    write_shard("started/a", np.pad(shuffled, [(0, 0), (1, 0)], constant_values=1999))
    write_shard("unrelated/a", np.r_[documents[:1], documents[:30] + 1200])
    numbered.fit(stop_at=1, data={"train": first})
    for path in ("cut", "started", ["shards", "cut"], *["started/a"] * (first == "shards")):
        with pytest.raises(UserError, match="from files that hold this run's validation documents"):
            numbered.fit(data={"train": path}, allow_change=["data.train"])
    numbered.fit(stop_at=2, data={"train": ["shards", "unrelated"]}, allow_change=["data.train"])


def test_a_dataset_that_lost_held_out_copies_cannot_become_a_shard(numbered):
    documents = np.arange(800).reshape(-1, 20)
    write_shard("copies/a", np.r_[documents[20:30], documents[19:20], documents[30:]])
    numbered.values["data"]["split"] = "50,50"  # so that one copy is a stray one
    numbered.fit(stop_at=1, data={"train": "shards/s0"})
    numbered.fit(stop_at=2, data={"train": "copies/a"}, allow_change=["data.train"])
    with pytest.raises(UserError, match="copies/a holds copies of validation documents"):
        numbered.fit(data={"train": ["copies/a", "shards/s2"]}, allow_change=["data.train"])
    numbered.fit(data={"train": [{"path": "copies/a"}, {"path": "shards/s2.id[x]"}]}, allow_change=["data.train"])
    assert set(range(200, 400)).isdisjoint(seen("train"))


def test_a_search_past_its_limit_is_refused(numbered, monkeypatch):
    monkeypatch.setattr(landmarks, "_MOST_COMPARED", 10)
    numbered.fit(stop_at=1)
    numbered_shard(3)
    with pytest.raises(UserError, match="too many to search for copies"):
        numbered.fit(allow_change=["data.train"])


def test_a_corpus_that_was_indexed_anew_is_refused(indexed):
    indexed.fit(stop_at=1)
    index("raw", "--output=again/", "--shard-tokens=3K", "--workers=1")
    Path("packed.jsonl.gz").write_bytes(gzip.compress(Path("raw/a.jsonl").read_bytes()))
    index("packed.jsonl.gz", "--output=renamed/", "--shard-tokens=6K", "--workers=1")
    for path in ("again", "raw", "renamed", "packed.jsonl.gz"):
        with pytest.raises(UserError, match="indexed anew, from files that hold this run's validation documents"):
            indexed.fit(data={"train": path}, allow_change=["data.train"])
    write_rows("other/b.jsonl", 300, 1000)
    index("other", "--output=other.d/", "--shard-tokens=4K", "--workers=1")
    indexed.fit(data={"train": "other.d"}, allow_change=["data.train"])


def test_an_epoch_is_whole_after_growth_and_a_longer_row_at_once(numbered):
    numbered.fit(stop_at=5)
    numbered_shard(3)
    numbered.fit(data={"seq_len": 20}, allow_change=["data.train", "data.seq_len"])
    assert max((read := seen("train")).values()) == 1 and len(read) >= 1600 - 120 - 20


def test_a_bucket_two_ranks_and_a_resume_give_the_same_bits(indexed, store, tmp_path, monkeypatch):
    expected = indexed.fit(run_dir=str(tmp_path / "alone"))
    store.put("corpus.d/", "runs/corpus", recursive=True)
    monkeypatch.setenv("ENVTRAINER_CACHE", str(tmp_path / "cache"))
    indexed.values["data"]["train"] = "s3://runs/corpus"
    indexed.fit(2, stop_at=3, env="bmtrain")
    assert bits_of(indexed.fit()) == bits_of(expected)
    assert records(indexed.run, "eval")[-1]["loss"] == records(tmp_path / "alone", "eval")[-1]["loss"]
    assert not list((tmp_path / "cache").rglob("*.bin"))


@pytest.mark.parametrize("train", ["corpus.d", "prefix", "raw"])
def test_each_row_names_its_documents_files_and_lines(indexed, capsys, train):
    index("raw", "--output=prefix")
    lines = Path("raw/a.jsonl").read_text().splitlines()
    for row in batch(indexed, 2, capsys, data={"train": train, "seq_len": 100, "separate_documents": True}):
        starts = [at for at, position in enumerate(row["position_ids"]) if not position]
        pieces = np.split(row["input_ids"], starts[1:])
        assert {source["file"] for source in row["sources"]} == {"raw/a.jsonl"}
        for piece, source in zip(pieces, row["sources"], strict=True):
            assert END not in piece[:-1]
            assert bytes(piece[piece != END].tolist()).decode() in json.loads(lines[source["line"] - 1])["text"]


def test_a_replay_names_the_lines_of_its_worst_rows(indexed, capsys):
    indexed.fit(stop_at=2)
    assert main(["replay", str(indexed.run), "--step=2"]) == 0
    assert re.search(r"from raw/a.jsonl, lines? \d", capsys.readouterr().out)


def test_one_changed_byte_stops_the_run_before_it_is_trained_on(indexed, capsys):
    with (file := prefixes_in("corpus.d")[1].with_suffix(".bin")).open("r+b") as opened:
        opened.seek(file.stat().st_size - 2)
        opened.write(b"x\0")
    with pytest.raises(UserError, match=f"{file} is damaged or has been edited"):
        indexed.fit(train={"steps": 100})
    assert main(["inspect", "corpus.d"]) == 2 and f"Damaged: {file}" in capsys.readouterr().out


def test_an_edit_between_the_samples_of_a_large_prefix_is_seen():
    Path("large.txt").write_text("a line of text to index\n" * 200_000)
    index("large.txt", "--output=large", "--workers=1")
    with Path("large.bin").open("r+b") as opened:
        opened.seek(100_000)
        opened.write(b"x\0")
    train, _, _ = build_train_valid_test_datasets("large", "100", [0], 65536, 0)
    with pytest.raises(DataError, match=r"large\.bin is damaged or has been edited, near byte 98,304"):
        list(map(train.__getitem__, range(len(train))))


def test_shards_that_cannot_be_one_corpus_are_refused(indexed):
    index("raw", "--output=other", "--no-eos")
    shutil.copytree("corpus.d", "cut")
    shutil.copytree("corpus.d", "part", ignore=shutil.ignore_patterns("manifest.json"))
    next(Path("cut").glob("*.bin")).write_bytes(b"ab")
    for train, message in [
        (["corpus.d", "other"], "different start or end tokens"),
        (["corpus.d", "raw"], "corpus.d is indexed, and is listed with raw"),
        ("cut/*.idx", "has 2 bytes where its .idx needs"),
        ("cut", "Cannot read the shard"),
        ("part", "no manifest.json, so some may be missing"),
    ]:
        with pytest.raises(UserError, match=message):
            indexed.fit(data={"train": train})
