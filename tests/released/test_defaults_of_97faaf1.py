"""A run that 97faaf1 started keeps that commit's defaults. `make_97faaf1.py` wrote the fixtures."""

import json
import shutil
from pathlib import Path

import pytest

from tests.harness.runs import records
from trainer_core.cli import main

NAMES = ["experts", "simpo", "ratings"]


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("97faaf1"), tmp_path / "copy"))


@pytest.mark.parametrize("name", NAMES)
def test_a_run_goes_on_as_that_commit_would_have(name):
    assert main(["launch", f"{name}.yaml", "--stop-at", "3"]) == main(["launch", f"{name}.yaml"]) == 0
    expected = json.loads(Path(f"{name}.json").read_text())
    assert len(expected) > 4
    assert [record["loss"] for record in records(f"runs/{name}")] == pytest.approx(expected, abs=1e-5, rel=0)


@pytest.mark.parametrize("name", NAMES)
def test_its_first_steps_replay(name, capsys):
    assert main(["replay", f"runs/{name}", "--step", "2", "--json"]) == 0
    found = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert found["compared"] == [1, 2]
    assert found["matches"]


@pytest.mark.parametrize("name", NAMES)
def test_its_stored_recipe_launches_and_its_checkpoint_exports(name):
    assert main(["launch", f"runs/{name}/recipe.yaml", "--stop-at", "3"]) == 0
    expected = json.loads(Path(f"{name}.json").read_text())[:3]
    assert [record["loss"] for record in records(f"runs/{name}")] == pytest.approx(expected, abs=1e-5, rel=0)
    assert main(["export", f"runs/{name}/checkpoints/step-00000003", "--output", "exported"]) == 0


def test_prompts_that_lost_their_form_need_a_longer_limit(capsys):
    """That commit cut into the chat template, which alone is over this run's limit."""
    assert main(["launch", "packed.yaml"]) == 2
    message = capsys.readouterr().err
    assert "data.max_prompt_len" in message and "an earlier release started this run" in message
    assert main(["launch", "packed.yaml", "data.max_prompt_len=32", "--allow-change", "data.max_prompt_len"]) == 0
