"""Runs that released commits stored go on with the validation rows and the history that they had.

`make_histories.py` wrote the fixtures.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.harness.runs import records
from trainer_core.cli import main

RUNS = {"corpus": "5a900d8", "examples": "5a900d8", "phases": "97faaf1", "qlora": "97faaf1", "grpo": "97faaf1"}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    def enter(name):
        source = Path(__file__).with_name("histories") / RUNS.get(name, "97faaf1")
        monkeypatch.chdir(shutil.copytree(source, tmp_path / "copy"))
        return ["launch", f"{name}.yaml", *json.loads(Path(f"{name}.json").read_text())["arguments"]]

    return enter


def assert_as_that_commit_ended(name, folder):
    expected = json.loads(Path(f"{name}.json").read_text())["records"]
    found = list(map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()))
    assert [[one["kind"], one["step"]] for one in found] == [one[:2] for one in expected]
    assert [one["loss"] or 0 for one in found] == pytest.approx([one[2] or 0 for one in expected], abs=1e-5, rel=0)
    assert all(theirs[3] in (None, ours.get("data")) for ours, theirs in zip(found, expected, strict=True))


def periods_of(run, capsys):
    capsys.readouterr()
    assert main(["inspect", run, "--json"]) == 0
    return [(one["after"], one["cause"], one["changes"]) for one in json.loads(capsys.readouterr().out)["periods"]]


@pytest.mark.parametrize("name", RUNS)
def test_a_run_goes_on_as_its_commit_would_have(stored, name, capsys):
    launch = stored(name)
    assert main([*launch, "--stop-at", "19" if name == "phases" else "5"]) == main(launch) == 0
    assert_as_that_commit_ended(name, f"runs/{name}")
    assert "eval.patience are reset" not in capsys.readouterr().out
    assert main(["eval", f"runs/{name}", "--json"]) == main(launch) == 0
    scores = json.loads(capsys.readouterr().out.splitlines()[0])["valid"]
    assert scores["loss"] == pytest.approx(records(f"runs/{name}", "eval")[-1]["loss"], abs=1e-5)


def test_phases_a_change_and_a_roll_back_become_its_history(stored, capsys):
    launch = stored("phases")
    expected = [(0, "start", {}), (3, "phase", {"train.global_batch": 4}), (9, "change", {"optimizer.lr": 0.02})]
    assert periods_of("runs/phases", capsys) == expected
    assert main(launch) == 0
    for step in ("11", "16", "22"):
        assert main(["replay", "runs/phases", "--step", step]) == 0
    assert main(["batch", "phases.yaml", "--step", "2"]) == main(["report", "runs/phases"]) == 0


def test_its_first_steps_are_taken_again_with_the_rate_that_they_had(stored):
    launch = stored("phases")
    assert main(["replay", "runs/phases", "--step", "12"]) == 0
    assert main([*launch, "--stop-at", "18"]) == 0
    for later in sorted(Path("runs/phases/checkpoints").glob("step-*"))[1:]:
        (later / "rank-00000.safetensors").write_bytes(b"")
    assert main(launch) == 0
    assert_as_that_commit_ended("phases", "runs/phases")


@pytest.mark.parametrize("name", ["corpus", "examples"])
def test_its_validation_rows_stay_held_out_when_the_data_grows(stored, name, capsys):
    launch, file = stored(name), Path("text.jsonl" if name == "corpus" else "rows.jsonl")
    assert main([*launch, "--stop-at", "4"]) == 0
    lines = file.read_text().splitlines(keepends=True)
    file.write_text("".join([*lines, *(line.replace("w", "v").replace("Say", "Tell") for line in lines)]))
    assert main([*launch, "train.steps=150", "--allow-change", "data.train", "--stop-at", "6"]) == 0
    assert len({one["data"] for one in records(f"runs/{name}", "eval")[1:]}) == 1
    capsys.readouterr()
    for step in range(5, 45):
        assert main(["batch", f"runs/{name}/recipe.yaml", "--step", str(step)]) == 0
    held_out, new = (("w12", "w13", "w14"), "v14") if name == "corpus" else (("Say 24", "Say 31"), "Tell 31")
    text = capsys.readouterr().out
    assert new in text and not any(word in text for word in held_out)


def test_a_run_in_a_bucket_goes_on_and_does_not_go_back_again(stored, store, capsys):
    launch = stored("bucket")
    store.put("runs/bucket/", "runs/bucket", recursive=True)
    assert main(launch) == 0
    assert "continuing after step 5" in capsys.readouterr().out
    store.get("runs/bucket/", "ended", recursive=True)
    assert_as_that_commit_ended("bucket", "ended")
    assert main(["inspect", "ended/abandoned/after-step-00000002/checkpoints/step-00000004"]) == 0
