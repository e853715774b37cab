"""The kinds of reward, what they are given, and what happens when one fails."""

import json
import math
from types import SimpleNamespace

import psutil
import pytest
import torch
import transformers

from tests.finetuning.support import TINY_T5, Job, task_of
from tests.grpo.support import PROMPTS, REWARDS, Grpo, without_times
from tests.harness.layouts import layout_keys
from tests.harness.runs import TINY, records
from trainer_core import RunError, UserError, api, score_pairs
from trainer_core.cli import main
from trainer_core.plugins.registry import Registry
from trainer_core.startup.blueprint import Blueprint
from trainer_core.startup.loading import load_whole
from trainer_core.tasks.grpo.rewards import Group

MORE = pytest.mark.exhaustive
FAULTS = {
    "raises": r"raised KeyError\('no such thing'\) at .*rewards.py, line \d+; fix it",
    "nan": "returned nan",
    "hangs": "did not return within 4 s; fix it, or raise tasks.grpo.reward_timeout",
    "dies": "ended its process, with the status 7",
    "short": "returned 3 rewards for 4 answers",
}


def reward_processes():
    children = (one for one in psutil.Process().children(recursive=True) if one.status() != psutil.STATUS_ZOMBIE)
    return [one for one in children if "function_process" in " ".join(one.cmdline())]


@pytest.mark.parametrize(
    ("fault", "ranks"),
    [("raises", 2), ("nan", 1), *(pytest.param(name, 1, marks=MORE) for name in ("hangs", "dies", "short"))],
)
def test_a_reward_that_fails_is_named_with_its_row_and_the_run_is_saved(tmp_path, fault, ranks):
    options = {"rewards": f"{REWARDS}:faulty", "reward_timeout": "4s" if fault == "hangs" else None}
    rows = [row | {"fault_file": str(tmp_path / "fault")} for row in PROMPTS[:4]]
    job = Grpo(tmp_path, rows=rows, grpo=options, data={"split": "100"}, train={"global_batch": 4})
    (tmp_path / "fault").write_text(fault)
    named = rf"on row \d+ in step 3 \(.*prompts.jsonl, line 4\), the reward .*rewards.py:faulty {FAULTS[fault]}"
    with pytest.raises(RunError, match=named):
        job.fit(ranks)
    assert [path.name for path in (job.run / "checkpoints").iterdir()] == ["step-00000002"]
    assert not reward_processes()
    if fault == "nan":
        assert job.fit(stop_at=3, train={"skip_steps": [3]}, allow_change=["train.skip_steps"])[-1]["skipped"]
    else:
        (tmp_path / "fault").write_text("")
        assert len(job.fit(tasks={"grpo": {"reward_timeout": "30s"}})) == 4


@pytest.mark.parametrize(
    ("options", "data", "message"),
    [
        ({"rewards": "nowhere.py:f"}, {}, "there is no file nowhere.py"),
        ({"rewards": f"{REWARDS}:vowel"}, {}, "did you mean vowels"),
        ({"rewards": f"{REWARDS}:needs_more"}, {}, "missing a required argument: 'difficulty'.* limit, number"),
        ({"rewards": "math"}, {}, "the math reward needs"),
        ({"rewards": "maths"}, {}, "maths is not a model's folder"),
        ({"rewards": ["math", "math"]}, {}, "two rewards are called math"),
        ({"rewards": []}, {}, "tasks.grpo.rewards"),
        ({"group": 1}, {}, "tasks.grpo.group"),
        ({"reward_timeout": "1h"}, {}, "a third of train.hang_timeout"),
        ({"max_new_tokens": 63}, {}, "no room for a prompt"),
        ({}, {"max_answer_len": 4}, "data.max_answer_len"),
        ({}, {"fields": {"prompt": "question"}}, "question"),
    ],
)
def test_bad_recipes_are_refused_before_the_run(tmp_path, options, data, message):
    job = Grpo(tmp_path, grpo=options, data=data)
    with pytest.raises(UserError, match=message):
        job.fit()
    assert not job.run.exists()


def test_what_functions_log_and_sample_answers_are_kept(tmp_path, capsys):
    job = Grpo(tmp_path, grpo={"rewards": [f"{REWARDS}:noisy"], "eval_group": 2}, train={"steps": 2})
    assert [record["steps_done"] for record in job.fit()] == [0, 1]
    answers, [valid] = job.answers(), records(job.run, "eval")
    assert [one["split"] for one in answers] == ["train"] * 8 + ["valid, sampled"] * 4
    assert all(one["characters"] == str(len(one["answer"])) for one in answers)
    assert -valid["loss"] == valid["reward"] == pytest.approx(sum(one["reward"] for one in answers[8:]) / 4)
    capsys.readouterr()
    assert main(["eval", str(job.run), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["valid"]["reward"] == valid["reward"]
    assert main(["report", str(job.run), "--output", str(tmp_path / "report.html")]) == 0
    assert f"reward {answers[0]['reward']:.4g}" in (tmp_path / "report.html").read_text()


def test_answers_that_teach_nothing_are_left_out_with_no_change_to_the_run(tmp_path, monkeypatch):
    from trainer_core.tasks.grpo import task

    job, passed, collate = Grpo(tmp_path, grpo={"rewards": f"{REWARDS}:low_ids"}), [], task.Grpo.collate
    monkeypatch.setattr(task.Grpo, "collate", lambda self, rows: passed.extend(rows) or collate(self, rows))
    found = job.fit()
    assert 0 < sum(isinstance(row, task.Answer) for row in passed) < 4 * 12 * 0.8
    assert any(record.get("unscored") for record in found)
    whole = job.fit(run_dir=str(tmp_path / "whole"), tasks={"grpo": {"beta": 1e-30}})
    for ours, theirs in zip(without_times(found), whole, strict=True):
        assert ours == pytest.approx({name: theirs[name] for name in ours}, abs=1e-5)


def scored(job, prompt, texts):
    """By the task's own code, on whole models in this process."""
    task = task_of(job.values)
    blueprint = Blueprint(task, Registry().hook, continued=False)
    model = load_whole(blueprint, blueprint, "cpu", torch.float32)
    groups = [Group(0, prompt, [api.Sample([0], True, 0.0)] * len(texts), texts)]
    turn = SimpleNamespace(forward=lambda fn, batches: [fn(model, batch) for batch in batches])
    task._rewards[0].prepare(groups, turn)
    return task._rewards[0].scores(groups, turn).values


@MORE
@pytest.mark.parametrize(
    ("config", "section", "layout"),
    [
        (TINY, {}, "deepspeed3"),
        (TINY, {"lora": {"rank": 2}}, "tp"),
        (TINY, {"lora": {"rank": 2}, "quantize": "nf4"}, "fsdp"),
        (TINY_T5, {}, "bmtrain3"),
    ],
)
def test_a_reward_runs_model_scores_as_score_pairs_does(tmp_path, config, section, layout):
    (tmp_path / "judge").mkdir()
    judge = Job(tmp_path / "judge", "reward", config, data={"prompt_template": "Q: {prompt} A: "}, model=section)
    judge.fit()
    job, texts = Grpo(tmp_path, grpo={"rewards": str(judge.run / "model")}), ["yes!", "no way", "", "hm", "yes"]
    expected = score_pairs(judge.run / "model", [{"prompt": "why", "chosen": text, "rejected": "x"} for text in texts])
    found = scored(job, api.Prompt([0], "why", {}, "here"), texts)
    assert found == pytest.approx([chosen for chosen, _ in expected], abs=1e-5)
    assert all(math.isfinite(one["reward/run"]) and one["grad_norm"] for one in job.fit(2, **layout_keys(layout)))
    answers = job.answers()
    rows = [{"prompt": one["prompt"], "chosen": one["answer"], "rejected": "x"} for one in answers]
    expected = [chosen for chosen, _ in score_pairs(judge.run / "model", rows)]
    assert [one["reward"] for one in answers] == pytest.approx(expected, abs=1e-5)


def test_any_classifier_with_one_label_is_a_reward(tmp_path):
    from indexed_data.tokenizer.byte_level import ByteTokenizer

    model = transformers.AutoModelForSequenceClassification.from_config(
        transformers.AutoConfig.for_model(**TINY, num_labels=1)
    )
    model.save_pretrained(tmp_path / "judge")
    ByteTokenizer().save(tmp_path / "judge")
    job = Grpo(tmp_path, grpo={"rewards": str(tmp_path / "judge")})
    expected = [model(torch.tensor([[*f"why{text}".encode()]])).logits.item() for text in (" so", "")]
    assert scored(job, api.Prompt([0], "why", {}, "here"), [" so", ""]) == pytest.approx(expected)
    (tmp_path / "judge/chat_template.jinja").write_text("{% for turn in messages %}[{{ turn.content }}]{% endfor %}")
    prefilled = [{"role": "user", "content": "why"}, {"role": "assistant", "content": "just"}]
    expected = [model(torch.tensor([[*b"[why][just so]"]])).logits.item()]
    assert scored(job, api.Prompt([0], prefilled, {}, "here"), [" so"]) == pytest.approx(expected)
    with pytest.raises(UserError, match="does not give one score"):
        job.fit(tasks={"grpo": {"rewards": str(job.start)}})
