"""Validating by epochs, ending when that stops improving, and shipping the best step."""

import pytest
from transformers import AutoModelForCausalLM

from tests.finetuning.support import ROWS, Job, write_rows
from tests.harness.runs import records
from trainer_core import UserError
from trainer_core.cli import main


@pytest.fixture
def job(tmp_path):
    """It soon overfits: the held-out answers share little with the others."""
    held_out = [{"prompt": row["prompt"], "response": "so zq"} for row in ROWS[:5]]
    data = {"split": "100", "pack": False, "valid": write_rows(tmp_path / "valid.jsonl", held_out)}
    keys = {"train": {"steps": 200, "global_batch": 8}, "optimizer": {"lr": 1e-2}, "checkpoint": {"keep": 1}}
    job = Job(tmp_path, "sft", data=data, eval={"every": "1 epoch", "patience": 2}, **keys)
    job.held_out = held_out
    return job


def loss_of(job, folder):
    return job.loss(AutoModelForCausalLM.from_pretrained(folder), None, job.held_out).item()


def test_patience_finishes_the_run_and_the_best_step_is_shipped(job, capsys):
    ships = {"checkpoint": {"ship": "best"}}
    job.fit(2, stop_at=9, **ships)
    last = job.fit(**ships)[-1]["step"]
    found = {record["step"]: record["loss"] for record in records(job.run, "eval")}
    assert list(found) == [-(-30 * epoch // 8) for epoch in range(1, len(found) + 1)]
    best = min(found, key=found.get)
    assert (best, last) == (list(found)[-3], list(found)[-1])
    assert f"The model of step {best} is in" in capsys.readouterr().out
    assert loss_of(job, job.run / "model") == pytest.approx(found[best], abs=1e-5)
    assert job.fit(**ships)[-1]["step"] == last

    assert (
        main(["export", str(job.run), "--best", "--output", str(job.folder / "best")])
        == main(["inspect", str(job.run)])
        == 0
    )
    assert loss_of(job, job.folder / "best") == pytest.approx(found[best], abs=1e-5)
    assert f"at step {best}: {job.run}/checkpoints/" in capsys.readouterr().out
    assert job.fit(eval={"patience": 3}, checkpoint={"ship": "last"})[-1]["step"] > last


def test_a_best_step_that_was_not_kept_is_said_to_be_gone(job, capsys):
    job.fit()
    assert "which was not kept" in capsys.readouterr().out
    assert main(["export", str(job.run), "--best", "--output", str(job.folder / "best")]) == 2
    with pytest.raises(UserError, match=r"checkpoint\.ship: the best step so far"):
        job.fit(checkpoint={"ship": "best"})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": {"valid": None}}, "eval.patience: needs a validation"),
        ({"eval": {"every": "soon"}}, "not a valid interval"),
    ],
)
def test_bad_settings(job, changes, message):
    with pytest.raises(UserError, match=message):
        job.fit(**changes)


def test_checkpoints_by_epochs(tmp_path):
    train = {"steps": None, "epochs": 2, "global_batch": 5}
    job = Job(tmp_path, "sft", data={"pack": False}, train=train, checkpoint={"every": "0.5 epochs", "keep": "all"})
    job.fit()
    assert sorted(int(path.name[5:]) for path in (job.run / "checkpoints").iterdir()) == [3, 5, 8, 10]  # of 24 rows
