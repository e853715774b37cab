"""A fine-tuning run validates before its first step, and ends with its scores and the commands to try next."""

import io
import re
import shlex

import pytest

from tests.finetuning.support import ROWS, Job, held_out, write_rows
from tests.grpo.support import Grpo
from tests.harness.runs import TINY, records
from trainer_core.cli import main


def by_default(job):
    del job.values["eval"]["at_start"]
    job.values["train"]["steps"] = 3
    return job


def steps_of(run):
    return [record["step"] for record in records(run, "eval")]


def table_in(output):
    return {name: pair for name, *pair in re.findall(r"(?m)^  (\w+) +(-?[\d.]+) +(-?[\d.]+)$", output)}


def commands_in(output):
    return [shlex.split(line, comments=True)[1:] for line in output.partition("\nNext:\n")[2].splitlines()]


def test_a_resumed_run_ends_with_the_loss_before_and_after_and_commands_that_work(tmp_path, capsys, monkeypatch):
    (folder := tmp_path / "it's a $run").mkdir()
    monkeypatch.chdir(tmp_path)
    job = by_default(Job(folder, "sft", model={"lora": {"rank": 2}}))
    job.values["run_dir"] = str(run := tmp_path / "my 'run'; x")
    job.fit(stop_at=1)
    assert "validate before the first step and after the last step" in capsys.readouterr().out
    job.fit()
    output = capsys.readouterr().out
    assert steps_of(run) == [0, 3] and "worse" not in output
    before = job.loss(job.kind.from_pretrained(job.start), None, held_out(ROWS)).item()
    assert table_in(output)["loss"] == [f"{before:.4f}", f"{records(run, 'eval')[-1]['loss']:.4f}"]
    commands = commands_in(output)
    assert [words[:3] for words in commands] == [
        ["chat", str(run)],
        ["report", str(run)],
        ["export", str(run), "--merge"],
    ]
    monkeypatch.setattr("sys.stdin", io.StringIO())
    assert [main(words) for words in commands] == [0, 0, 0]


@pytest.mark.parametrize("task", ["sft", "grpo"])
def test_the_default_changes_no_weight(task, tmp_path, capsys):
    job = Grpo(tmp_path) if task == "grpo" else Job(tmp_path, task, TINY | {"attention_dropout": 0.3})
    by_default(job).fit()
    assert [*table_in(capsys.readouterr().out)][:1] == ["reward" if task == "grpo" else "loss"]
    job.fit(run_dir=str(tmp_path / "off"), eval={"at_start": False})
    assert not table_in(capsys.readouterr().out)
    assert (steps_of(job.run), steps_of(tmp_path / "off")) == ([0, 3], [3])
    assert len({(run / "model/model.safetensors").read_bytes() for run in (job.run, tmp_path / "off")}) == 1


def test_a_run_that_only_gets_worse_says_so_and_ships_and_stops_as_before(tmp_path, capsys):
    job = by_default(Job(tmp_path, "sft", optimizer={"lr": 3.0}, checkpoint={"ship": "best"}))
    job.values["eval"] |= {"every": 1, "patience": 1}
    with_start = job.fit()
    output = capsys.readouterr().out
    first, *later = (record["loss"] for record in records(job.run, "eval"))
    assert first < min(later) and "does worse" in output and "lower optimizer.lr (it was 3)" in output
    assert table_in(output)["loss"][1] == f"{min(later):.4f}"
    assert len(with_start) == len(job.fit(run_dir=str(tmp_path / "off"), eval={"at_start": False}))
    assert len({(run / "model/model.safetensors").read_bytes() for run in (job.run, tmp_path / "off")}) == 1


def test_fresh_weights_and_a_run_that_began_without_it_do_not_validate_first(tmp_path):
    job = by_default(Job(tmp_path, "sft"))
    job.fit(run_dir=str(tmp_path / "fresh"), model={"path": None, "config": TINY})
    job.fit(stop_at=1, eval={"at_start": False})
    job.fit()
    assert steps_of(tmp_path / "fresh") == steps_of(job.run) == [3]


def test_a_branch_validates_first_once_and_that_step_is_not_its_best(tmp_path, capsys):
    job = by_default(Job(tmp_path, "sft"))
    job.fit()
    branch = tmp_path / "branch"
    keys = {"run_dir": str(branch), "train": {"steps": 4}, "optimizer": {"lr": 3.0}, "checkpoint": {"ship": "best"}}
    job.fit(start_from=job.run, stop_at=3, **keys)
    job.fit(start_from=job.run, **keys)
    assert steps_of(branch) == [3, 4]
    assert records(branch, "eval")[0]["loss"] == records(job.run, "eval")[-1]["loss"]
    output = capsys.readouterr().out
    assert "before (step 3)" in output and "The model of step 4 is in" in output


def test_scores_of_other_rows_are_not_compared(tmp_path, capsys):
    job = by_default(Job(tmp_path, "sft"))
    job.fit(stop_at=1)
    other = {"valid": write_rows(tmp_path / "other.jsonl", [{"prompt": "a", "response": "b"}]), "split": "100"}
    job.fit(data=other, allow_change=["data.valid"])
    assert "cannot be compared" in (output := capsys.readouterr().out) and not table_in(output)


def test_a_reward_model_without_validation_is_told_so_and_offered_no_chat(tmp_path, capsys):
    by_default(Job(tmp_path, "reward", data={"split": "100"})).fit()
    output = capsys.readouterr().out
    assert "had no validation data" in output and [words[0] for words in commands_in(output)] == ["report"]
