"""Datasets and run folders that a released commit stored open and continue. `make_5a900d8.py` wrote them."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

from indexed_data import IndexedDataset
from tests.harness.runs import records
from trainer_core.cli import main


@pytest.fixture(params=["5a900d8"], autouse=True)
def _in_a_copy(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(request.param), tmp_path / "copy"))


def rows_of(capsys, recipe, steps):
    capsys.readouterr()
    for step in steps:
        assert main(["batch", *recipe, "--step", str(step), "--json"]) == 0
    return [row["text"] for line in capsys.readouterr().out.splitlines() for row in json.loads(line)["rows"]]


def test_they_open():
    assert bytes(IndexedDataset("web")[1][:-1].astype("u1")) == b"w001w001"
    for words in (["inspect", "web"], ["inspect", "runs/blend"], ["report", "runs/blend", "runs/chats"]):
        assert main(words) == 0
    assert main(["export", "runs/chats", "--output", "exported"]) == 0
    assert main(["eval", "runs/chats", "data.valid=chats.jsonl"]) == 0


@pytest.mark.parametrize("name", ["blend", "chats"])
def test_a_run_goes_on_as_that_commit_would_have(name, capsys):
    assert main(["launch", f"{name}.yaml", "--stop-at", "7"]) == main(["launch", f"{name}.yaml"]) == 0
    expected = json.loads(Path(f"{name}.json").read_text())
    assert [record["loss"] for record in records(f"runs/{name}")] == pytest.approx(expected, abs=1e-5, rel=0)
    assert capsys.readouterr().out.count("note: this run still reads its rows by data.row_version 1") == 2 * (
        name == "chats"
    )


def test_a_new_run_of_the_same_chats_reads_them_by_the_new_rules(capsys):
    assert main(["launch", "chats.yaml", "run_dir=new", "--stop-at", "1"]) == 0
    assert "6 dropped as marked not to train on" in capsys.readouterr().out
    assert main(["launch", "chats.yaml", "data.row_version=2"]) == 2
    assert main(["launch", "chats.yaml", "data.row_version=2", "--allow-change", "data.row_version"]) == 0


def test_a_changed_blend_goes_on_with_what_that_commit_had_not_read(capsys):
    before = rows_of(capsys, ["blend.yaml"], range(1, 7))
    changed = ["blend.yaml", "data.train.0.weight=1.1", "train.steps=20"]
    assert main(["launch", *changed, "--allow-change", "data.train"]) == 0

    def documents(texts):
        """Those of one word, which rows hold whole or not at all."""
        return Counter(word for text in texts for word in text.split("<|endoftext|>")[1:-1] if len(word) == 4)

    after = documents(rows_of(capsys, changed, range(7, 21)))
    assert len(after) > 10
    assert max(after.values()) == 1
    assert not after.keys() & documents(before).keys()
