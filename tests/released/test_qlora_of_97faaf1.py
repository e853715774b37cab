"""A QLoRA run of 97faaf1 keeps its unquantised experts. `make_97faaf1_qlora.py` wrote the fixture."""

import json
import shutil
from pathlib import Path

import pytest

from tests.finetuning.support import write_rows
from tests.harness.runs import records
from trainer_core.cli import main


def test_it_goes_on_with_the_base_that_it_had(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("97faaf1-qlora"), tmp_path / "copy"))
    assert main(["replay", "runs/qlora", "--step", "2"]) == 0
    assert main(["launch", "runs/qlora/recipe.yaml", "--stop-at", "3"]) == 0
    assert main(["launch", "qlora.yaml"]) == 0
    expected = json.loads(Path("qlora.json").read_text())
    assert [record["loss"] for record in records("runs/qlora")] == pytest.approx(expected, abs=1e-5, rel=0)
    assert main(["launch", "qlora.yaml", "model.quantize_experts=true"]) == 2
    write_rows(Path("text.jsonl"), [{"text": f"{number} and so on " * 9} for number in range(20)])
    capsys.readouterr()
    branch = ["task=pretrain", "data.train=text.jsonl", "train.steps=6", "run_dir=branch"]
    assert main(["launch", "qlora.yaml", *branch, "--from", "runs/qlora"]) == 0
    assert "model.quantize_experts is off" in "".join(capsys.readouterr())
