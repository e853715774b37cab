"""Mistakes that a newcomer is likely to make, and that would otherwise give a wrong result in silence."""

import json
from pathlib import Path

import pytest

from tests.finetuning.support import ROWS, Job, task_for
from tests.grpo.support import Grpo
from tests.harness.runs import TINY, Tiny
from trainer_core import UserError
from trainer_core.cli import main
from trainer_core.run.answers import read_answers


def test_a_new_model_needs_the_tokenizer_of_its_indexed_data(tmp_path):
    config = {key: value for key, value in TINY.items() if key != "vocab_size"}
    tiny = Tiny(tmp_path, model={"path": None, "tokenizer": None, "config": config}, train={"steps": 1})
    with pytest.raises(UserError, match=r"model\.tokenizer: is not set.*set it to bytes"):
        tiny.fit()
    assert len(tiny.fit(model={"config": {"vocab_size": 257}})) == 1


def test_batch_says_when_it_shows_the_run_and_not_the_edited_recipe(tmp_path, capsys):
    job = Job(tmp_path, "sft", train={"steps": 1})
    job.fit()
    (file := Path(tmp_path, "recipe.yaml")).write_text(json.dumps(job.values))

    def shown(*words):
        capsys.readouterr()
        assert main(["batch", str(file), "--step=1", *words]) == 0
        return capsys.readouterr()

    edit = 'data.prompt_template="NEW {prompt}"'
    unchanged, past, fresh = shown(), shown(edit), shown(edit, "--fresh")
    assert past.out == unchanged.out and "NEW " not in past.out and "NEW " in fresh.out
    assert "other values for data.prompt_template" in past.err and "note" not in unchanged.err + fresh.err


@pytest.mark.parametrize(
    ("template", "is_noted"), [("{prompt}\\nA:", True), ("{prompt}\nA:", False), ("{prompt} \\neq", False)]
)
def test_a_backslash_n_in_a_template_is_pointed_out(tmp_path, template, is_noted):
    notices = task_for(tmp_path, ROWS, prompt_template=template).notices()
    assert any("backslash" in line for line in notices) == is_noted


def test_an_answer_is_not_called_wrong_when_none_is_expected(tmp_path):
    job = Grpo(tmp_path, train={"steps": 1})
    job.fit()
    assert {one["correct"] for one in job.answers()} == {None}
    assert list(read_answers(job.run)) == job.answers()
