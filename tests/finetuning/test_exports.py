"""Exports as users load them, with transformers and peft alone."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from indexed_data.tokenizer import load_tokenizer
from tests.finetuning.support import END, ROWS, Job, ids_of, merged, write_rows
from tests.harness.runs import TINY
from trainer_core import UserError, score_pairs
from trainer_core.cli import main

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MARKS = ["<|im_start|>", "<|im_end|>"]
ASK = {"role": "user", "content": "Sky?"}


def chat_job(folder, config=TINY, **model):
    (folder / "chatml.jinja").write_text(CHATML)
    job = Job(folder, "sft", config, model={"chat_template": str(folder / "chatml.jinja"), **model})
    write_rows(folder / "rows.jsonl", [{"messages": [ASK, {"role": "assistant", "content": "Blue."}]}] * 10)
    return job


def change_start(job, change):
    model = AutoModelForCausalLM.from_pretrained(job.start)
    with torch.no_grad():
        change(model.get_input_embeddings().weight, model.lm_head.weight)
    model.save_pretrained(job.start)


def give_tokenizer(job, added):
    load_tokenizer("bytes").save(job.start)
    tokenizer = AutoTokenizer.from_pretrained(job.start, split_special_tokens=False)
    tokenizer.add_tokens(added, special_tokens=True)
    tokenizer.save_pretrained(job.start)
    job.values["model"]["tokenizer"] = None


@pytest.mark.parametrize("lora", [None, {}])
def test_a_base_with_a_borrowed_template_stops(tmp_path, lora):
    job = chat_job(tmp_path, add_tokens=MARKS, lora=lora)
    job.fit(train={"steps": 40}, optimizer={"lr": 1e-2})
    assert (job.run / "merged").is_dir() == (lora is not None)
    assert main(["export", str(job.run), "--merge", "--output", str(tmp_path / "out")]) == 0
    written = transformers.pipeline("text-generation", tmp_path / "out")([ASK], do_sample=False, max_new_tokens=30)
    assert written[0]["generated_text"][-1]["content"] == "Blue."
    assert transformers.GenerationConfig.from_pretrained(job.run / "model").eos_token_id == [END, 258]


@pytest.mark.parametrize("named", [None, pytest.param("bytes", marks=pytest.mark.exhaustive)])
def test_an_adapters_tokens_and_template_follow_it_into_dpo(tmp_path, named):
    job = chat_job(tmp_path, add_tokens=[*MARKS, "<plan>"], lora={})
    load_tokenizer("bytes").save(job.start)
    job.fit(train={"steps": 2})
    pairs = [{"prompt": [ASK], "chosen": "<plan>Blue.", "rejected": "Red."}] * 10
    write_rows(tmp_path / "rows.jsonl", pairs)
    job.values["model"] = {"path": str(job.start), "tokenizer": named, "lora": {"adapter": str(job.run / "model")}}
    job.fit(task="dpo", run_dir=str(tmp_path / "dpo"), train={"steps": 2})
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "dpo" / "model")
    assert (tokenizer("<plan>").input_ids, tokenizer.chat_template) == ([259], CHATML)
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "dpo" / "model")
    assert model(torch.tensor([[259]])).logits.shape[-1] == 260


@pytest.mark.parametrize(("lora", "padding"), [({}, END), (None, END), ({}, 0)])
def test_a_reward_model_gives_our_scores_whatever_its_pad_token(tmp_path, lora, padding):
    job = Job(tmp_path, "reward", TINY | {"pad_token_id": padding}, model={"lora": lora})
    job.fit()
    kind = (
        transformers.AutoModelForSequenceClassification if lora is None else peft.AutoPeftModelForSequenceClassification
    )
    model = kind.from_pretrained(job.run / "model", num_labels=1)
    theirs = [
        model(ids_of(row["prompt"] + row[side])).logits.item() for row in ROWS[:4] for side in ("chosen", "rejected")
    ]
    assert [score for pair in score_pairs(job.run / "model", ROWS[:4]) for score in pair] == pytest.approx(
        theirs, abs=1e-5
    )


def test_added_tokens_on_zero_rows_start_as_the_mean_and_trained_rows_stay(tmp_path):
    job = chat_job(tmp_path, TINY | {"vocab_size": 320}, add_tokens=MARKS)
    change_start(job, lambda *tables: [table[258:].zero_() for table in tables])
    [record] = job.fit(train={"steps": 1}, optimizer={"lr": 1e-9})
    start, trained = (AutoModelForCausalLM.from_pretrained(folder) for folder in (job.start, job.run / "model"))
    for table in ("get_input_embeddings", "get_output_embeddings"):
        before, after = (getattr(model, table)().weight for model in (start, trained))
        torch.testing.assert_close(after[257:259], torch.stack([before[257], before[:258].mean(0)]), atol=1e-7, rtol=0)
    assert record["grad_norm"] < 50


@pytest.mark.parametrize("untrained", [lambda head: 0, lambda head: head[:257].mean(0), lambda head: head[259].clone()])
def test_a_frozen_end_of_turn_row_that_was_never_trained_is_refused(tmp_path, untrained):
    job = chat_job(tmp_path, TINY | {"vocab_size": 264}, lora={})
    give_tokenizer(job, MARKS)
    job.fit(train={"steps": 1}, run_dir=str(tmp_path / "fine"))
    change_start(job, lambda _, head: head.__setitem__(258, untrained(head)))
    with pytest.raises(UserError, match=r"model.lora.train_in_full: answers end with <\|im_end\|>.*add lm_head"):
        job.fit()
    job.fit(train={"steps": 1}, model={"lora": {"train_in_full": ["lm_head"]}})


def test_a_tokenizer_larger_than_the_model_points_to_add_tokens(tmp_path):
    job = chat_job(tmp_path)
    give_tokenizer(job, MARKS)
    for change in ({}, {"config": {"vocab_size": 259}}):
        with pytest.raises(UserError, match=r"model\.add_tokens"):
            job.fit(model=change)
    job.fit(model={"add_tokens": MARKS}, train={"steps": 1})


def test_a_run_stays_with_its_commit_when_the_hub_moves_on(tmp_path, monkeypatch):
    from huggingface_hub import constants

    job, repository = Job(tmp_path, "sft"), tmp_path / "hub" / "models--someone--tiny"
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    load_tokenizer("bytes").save(job.start)

    def push(commit):
        change_start(job, lambda table, _: table.add_(0.01))
        shutil.copytree(job.start, repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / "main").write_text(commit)

    job.values = merged(job.values, {"model": {"path": "someone/tiny", "tokenizer": None, "lora": {}}})
    push("a" * 40)
    job.fit(stop_at=4)
    push("b" * 40)
    resumed, again = job.fit(), job.fit(model={"revision": "a" * 40}, run_dir=str(tmp_path / "again"))
    assert [record["loss"] for record in resumed] == [record["loss"] for record in again]
    assert job.fit(run_dir=str(tmp_path / "newest"), stop_at=1)[0]["loss"] != resumed[0]["loss"]
    assert json.loads((job.run / "model" / "adapter_config.json").read_text())["revision"] == "a" * 40
    assert (
        main(["export", str(job.run), "--merge", "--output", str(tmp_path / "out")])
        == main(["eval", str(job.run)])
        == 0
    )
