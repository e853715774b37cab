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


def test_a_run_goes_on_as_that_commit_would_have(capsys):
    assert main(["launch", "blend.yaml", "--stop-at", "7"]) == main(["launch", "blend.yaml"]) == 0
    expected = json.loads(Path("blend.json").read_text())
    assert [record["loss"] for record in records("runs/blend")] == pytest.approx(expected, abs=1e-5, rel=0)
    assert "earlier release" not in capsys.readouterr().out


def test_other_indexed_data_is_still_refused(capsys):
    for ending in ("bin", "idx", "description.json"):
        shutil.copy(f"code.{ending}", f"web.{ending}")
    assert main(["launch", "blend.yaml"]) == 2
    assert "--allow-change data.train" in capsys.readouterr().err


def test_turns_marked_not_to_train_stop_training_in_a_new_period(capsys):
    assert main(["launch", "chats.yaml", "--stop-at", "5"]) == main(["launch", "runs/chats/recipe.yaml"]) == 0
    assert capsys.readouterr().out.count("A new period begins after step 3") == 1
    assert main(["inspect", "runs/chats", "--json"]) == 0
    assert [one["after"] for one in json.loads(capsys.readouterr().out)["periods"]] == [0, 3]

    for step in range(4, 9):
        assert main(["batch", "chats.yaml", "--step", str(step), "--json"]) == 0
    rows = [row for line in capsys.readouterr().out.splitlines() for row in json.loads(line)["rows"]]
    trained = bytes(label for row in rows for label in row["labels"] if 0 <= label < 256)
    assert len(rows) == 10 and all("No idea." in row["text"] for row in rows)
    assert b"ha" in trained and b"idea" not in trained

    assert main(["replay", "runs/chats", "--step", "2"]) == main(["batch", "chats.yaml", "--step", "2"]) == 2
    assert capsys.readouterr().err.count("step 2 was taken by an earlier release") == 2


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
