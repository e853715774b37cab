"""A SmolVLM run of 97faaf1 keeps its unpacked rows. `make_97faaf1_smolvlm.py` wrote the fixture."""

import json
import shutil
from pathlib import Path

import pytest

from tests.harness.runs import records
from trainer_core.cli import main


def test_it_goes_on_with_the_rows_that_it_had(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("97faaf1-smolvlm"), tmp_path / "copy"))
    assert main(["launch", "smolvlm.yaml"]) == 0
    expected = json.loads(Path("smolvlm.json").read_text())
    assert [record["loss"] for record in records("runs/smolvlm")] == pytest.approx(expected, abs=1e-5, rel=0)
