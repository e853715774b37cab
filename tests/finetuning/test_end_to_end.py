"""The shipped recipes, the shared data files, and answers from a trained model."""

import json
import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from tests.finetuning.support import END, ROWS, Job, ids_of, write_rows
from tests.harness.runs import ROOT, TINY, hub_model, records, shared_file
from trainer_core import EnvTrainer, Recipe, score_pairs
from trainer_core.cli import main
from trainer_core.evaluate.grading import is_exact_match
from trainer_core.plugins.registry import Registry

SMALL = ("llama_gsm8k", "mistral_finetune", "mistral_lora", "t5_reward", "dpo")


@pytest.mark.parametrize("name", SMALL)
def test_full_size_twins_load(name):
    (path,) = (ROOT / "recipes").glob(f"{name}_?b.yaml")
    recipe = Recipe.load(path)
    Registry().check(recipe)
    assert recipe.task == Recipe.load(ROOT / "recipes" / f"{name}.yaml").task


@pytest.mark.parametrize("as_shipped", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", [*SMALL, pytest.param("kto", marks=pytest.mark.exhaustive)])
def test_small_recipes_train_from_any_folder(tmp_path, monkeypatch, name, as_shipped):
    monkeypatch.chdir(tmp_path)
    path, cuts = ROOT / "recipes" / f"{name}.yaml", ["train.steps=2", "eval.at_start=false"]
    if source := Recipe.load(path).model.path:
        hub_model(source)
        layers = ("num_layers", "num_decoder_layers") if "t5" in name else ("num_hidden_layers",)
        cuts += [f"model.config.{key}=1" for key in layers]
        cuts += ["model.freeze=[embed_tokens]"] * (name in ("llama_gsm8k", "t5_reward"))
    assert EnvTrainer(Recipe.load(path, [] if as_shipped else cuts)).fit().finished
    losses = [record["loss"] for record in records(tmp_path / "runs" / name, "eval")]
    assert losses[-1] < (losses[0] if as_shipped else math.inf)


@pytest.mark.parametrize(
    ("file", "task", "count"),
    [
        ("gsm8k_test.jsonl", "sft", "1,319 examples"),
        ("alpaca_style.json", "sft", "252 examples"),
        ("glaive_toolcall_en_demo.json", "sft", "298 examples, 2 dropped since the template alone is over"),
        ("gsm8k_pairs.jsonl", "reward", "731 pairs"),
        pytest.param("mistral_toolcall.jsonl", "sft", "298 examples, 2 dropped", marks=pytest.mark.exhaustive),
        pytest.param("gsm8k_pairs.jsonl", "dpo", "731 pairs", marks=pytest.mark.exhaustive),
        pytest.param("gsm8k_train.jsonl", "sft", "7,473 examples", marks=pytest.mark.exhaustive),
    ],
)
def test_shared_files_train_as_they_are(tmp_path, capsys, file, task, count):
    data = {"train": str(shared_file(f"data/{file}")), "split": "100", "seq_len": 2048, "max_prompt_len": 1024}
    data["too_long"] = "truncate"
    job = Job(tmp_path, task, model={"chat_template": "plain"}, data=data, train={"steps": 2, "global_batch": 1})
    assert [record["skipped"] for record in job.fit()] == [False, False]
    assert f"{file}: {count}" in capsys.readouterr().out


def test_generated_answers_are_transformers_and_are_scored(tmp_path, capsys):
    taught = [{"prompt": "ab"[: n % 2 + 1] + "?", "response": f"#### {n % 2}"} for n in range(10)]
    asked = [taught[0], taught[1], taught[1] | {"response": "Thus #### 1"}, taught[0] | {"response": "#### 7"}]
    data = {"split": "100", "valid": write_rows(tmp_path / "valid.jsonl", asked), "seq_len": 12}
    data["too_long"] = "truncate"
    job = Job(tmp_path, "sft", data=data, train={"steps": 60, "micro_batch": 5}, optimizer={"lr": 1e-2})
    write_rows(tmp_path / "rows.jsonl", taught)
    job.fit()
    capsys.readouterr()
    assert main(["eval", str(job.run), "--json", "--max-new-tokens", "9", "--answers", str(tmp_path / "a.jsonl")]) == 0
    assert json.loads(capsys.readouterr().out)["valid"]["exact_match"] == 0.75
    model = AutoModelForCausalLM.from_pretrained(job.run / "model")
    for row, line in zip(asked, (tmp_path / "a.jsonl").read_text().splitlines(), strict=True):
        written = model.generate(ids_of(row["prompt"])[:, :-1], max_new_tokens=9)[0, len(row["prompt"]) :].tolist()
        assert written == [*json.loads(line)["answer"].encode(), END]


def test_exact_match():
    assert is_exact_match("So 1000.\n#### 1,000", "x #### 1000")
    assert is_exact_match(" Paris\n", "Paris")
    assert not any(is_exact_match(answer, "#### 18") for answer in ("18", "#### 180", "#### -18", "#### 18.5"))


def test_an_exported_reward_head_scores_in_transformers_and_trains_on(tmp_path):
    job = Job(tmp_path, "reward", TINY | {"pad_token_id": END}, train={"steps": 2})
    job.fit()
    model = AutoModelForSequenceClassification.from_pretrained(job.run / "model")
    with torch.no_grad():
        expected = model(ids_of(ROWS[1]["prompt"] + ROWS[1]["chosen"])).logits.item()
    assert score_pairs(job.run / "model", ROWS[:3])[1][0] == pytest.approx(expected, abs=1e-5)
    job.fit(run_dir=str(tmp_path / "next"), model={"path": str(job.run / "model")}, eval={"at_start": True})
    assert records(tmp_path / "next", "eval")[0]["loss"] == pytest.approx(records(job.run, "eval")[0]["loss"], abs=1e-6)
