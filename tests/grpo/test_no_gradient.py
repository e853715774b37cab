"""A run in which no step has a gradient fails with the cause."""

import pytest

from tests.finetuning.support import ROWS, Job, write_rows
from tests.grpo import support
from tests.grpo.support import Grpo, with_lengths_by_last_byte
from tests.harness.runs import records
from trainer_core import RunError

MORE = pytest.mark.exhaustive
REWARDS = """
none = lambda completions, **_: [None] * len(completions)
one = lambda completions, **_: [1] * len(completions)
by_row = lambda number, **_: number
varied = lambda completions, **_: range(len(completions))
at_first = lambda number, trainer_state, **_: [n * (trainer_state.global_step == 0) for n in range(len(number))]
"""


def job_for(folder, name, options=None, **changes):
    (folder / "own.py").write_text(REWARDS)
    return Grpo(folder, grpo={"rewards": f"{folder}/own.py:{name}", "max_new_tokens": 2} | (options or {}), **changes)


@pytest.mark.parametrize(
    ("name", "options", "changes", "cause", "line"),
    [
        ("none", {}, {}, "every reward was None", "reward none  groups with equal rewards 100%"),
        # Decay moves the weights off the reference, so the KL term has a gradient.
        (
            "one",
            {"beta": 0.1},
            {"optimizer": {"weight_decay": 1}},
            "equal, at 1",
            "reward 1.0000  groups with equal rewards 100%",
        ),
        ("varied", {"mask_cut_off": True}, {}, "mask_cut_off left out every answer", "groups with equal rewards 0%"),
        pytest.param("by_row", {}, {"eval": {"every": 1, "patience": 1}}, "within each group", "100%", marks=MORE),
    ],
)
def test_rewards_that_teach_nothing_fail_the_run(tmp_path, capsys, name, options, changes, cause, line):
    job = job_for(tmp_path, name, options, **changes)
    with_lengths_by_last_byte(job)
    with pytest.raises(RunError, match=f"no gradient in [24] steps, .* no model is written: .*{cause}"):
        job.fit()
    assert line in capsys.readouterr().out and not (job.run / "model").exists()


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=MORE)])
def test_the_fiftieth_step_ends_it_across_resumes(tmp_path, ranks):
    job = job_for(tmp_path, "one", train={"steps": 80, "global_batch": 1})
    job.fit(stop_at=30)
    with pytest.raises(RunError, match="no gradient in 50 steps"):
        job.fit(ranks)
    assert records(job.run)[-1]["step"] == 50 and not (job.run / "model").exists()


def test_one_step_with_a_gradient_is_remembered_but_not_by_a_branch(tmp_path):
    job = job_for(tmp_path, "at_first", train={"steps": 3})
    job.fit(stop_at=1)
    assert [bool(record["grad_norm"]) for record in job.fit()] == [True, False, False]
    assert (job.run / "model").is_dir()
    with pytest.raises(RunError, match="no gradient in 2 steps"):
        job.fit(start_from=job.run, run_dir=str(tmp_path / "branch"), train={"steps": 5})


def test_any_task_with_no_gradient_fails(tmp_path):
    ties = write_rows(tmp_path / "ties.jsonl", [row | {"p_chosen": 0.5} for row in ROWS])
    job = Job(tmp_path, "dpo", data={"train": ties}, train={"steps": 2})
    with pytest.raises(RunError, match="no gradient in 2 steps"):
        job.fit()
    assert not (job.run / "model").exists()


def test_held_out_rows_with_no_reward_are_not_taken_for_divergence(tmp_path):
    valid = write_rows(tmp_path / "valid.jsonl", [{"prompt": "no limit"}])
    options = {"rewards": f"{support.REWARDS}:low_ids"}
    job = Grpo(tmp_path, grpo=options, data={"split": "100", "valid": valid}, train={"steps": 2})
    job.fit()
    assert records(job.run, "eval")[-1]["unscored"] == 1 and (job.run / "model").is_dir()


def test_a_run_goes_on_with_a_mended_reward(tmp_path, capsys):
    job = job_for(tmp_path, "one", train={"steps": 2})
    job.fit(stop_at=1)
    (tmp_path / "own.py").write_text(REWARDS + "one = varied")
    assert [record["flat_groups"] for record in job.fit()] == [1, 0]
    assert "own.py:one has changed" in capsys.readouterr().out and (job.run / "model").is_dir()
