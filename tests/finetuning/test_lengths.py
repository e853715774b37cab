"""A `seq_len` that the data does not fit."""

import pytest

from tests.finetuning.support import TINY_T5, Job, task_for, task_of, write_rows
from tests.grpo.support import REWARDS, Grpo
from trainer_core import UserError


def rows_of(short, long):
    """With the end token, 3 tokens; then 21, 22 and so on."""
    answers = ["a"] * short + ["a" * (19 + number) for number in range(long)]
    return [{"prompt": "q", "response": answer, "chosen": "b", "rejected": answer, "label": True} for answer in answers]


@pytest.mark.parametrize("task", ["sft", "dpo", "kto", "reward"])
def test_over_a_twentieth_cut_is_refused_with_the_length_that_fits(tmp_path, task):
    message = "data.seq_len: 8 is too short for 3 of the 40 rows .* set it to 21, which fits 95% .* or to 23 for all"
    with pytest.raises(UserError, match=message):
        task_for(tmp_path, rows_of(37, 3), task, seq_len=8).datasets()
    for data, counted in (
        ({"seq_len": 21}, "2 truncated"),
        ({"seq_len": 8, "too_long": "truncate"}, "3 truncated"),
        ({"seq_len": 8, "too_long": "drop"}, "3 dropped as too long"),
        ({"seq_len": 8, "max_answer_len": 7}, "3 truncated"),
    ):
        assert counted in task_for(tmp_path, rows_of(37, 3), task, **data).datasets().summary[1]


def test_rows_that_are_lost_whole_count_and_so_do_an_encoder_decoders(tmp_path):
    with pytest.raises(UserError, match=r"1 of the 1 rows .* set it to 22, which fits them all"):
        task_for(tmp_path, [{"prompt": "q" * 20, "response": "a"}], seq_len=8).datasets()
    with pytest.raises(UserError, match="set it to 20, which"):
        task_for(tmp_path, rows_of(1, 1), "reward", {"config": TINY_T5}, seq_len=8).datasets()


def test_each_source_and_phase_is_held_to_it(tmp_path):
    many, few = write_rows(tmp_path / "many.jsonl", rows_of(99, 0)), write_rows(tmp_path / "few.jsonl", rows_of(1, 1))
    for data in ({"train": [{"path": many}, {"path": few}]}, {"valid": few}):
        with pytest.raises(UserError, match=r"1 of the 2 rows of few.jsonl"):
            task_for(tmp_path, many, seq_len=8, **data).datasets()
    job = Job(tmp_path, "sft", phases=[{"after": 2, "data": {"seq_len": 20}}])
    with pytest.raises(UserError, match=r"phases.0.data.seq_len: 20 is too short"):
        job.fit()
    distilling = {"task": "distill", "tasks": {"distill": {"teacher": str(job.start)}}, "phases": []}
    with pytest.raises(UserError, match="20 is too short"):
        task_of(job.values | distilling | {"data": job.values["data"] | {"seq_len": 20}}).datasets()


def test_a_prompt_needs_room_for_its_answer(tmp_path):
    job = Grpo(tmp_path, grpo={"rewards": f"{REWARDS}:vowels"}, data={"seq_len": 20})
    with pytest.raises(
        UserError, match=r"4 of the 10 rows .* with room for 12 new tokens; set it to 28, which fits them all"
    ):
        task_of(job.values).datasets()
    task_of(job.values | {"data": job.values["data"] | {"max_prompt_len": 8}}).datasets()
