"""The published DistilBERT and t5-small: transformers' own losses, learning, and exports that open in it alone."""

import calendar
import json
import random

import pytest
import torch
import transformers

from tests.finetuning.support import write_rows
from tests.harness.runs import hub_model, merged, records, shared_file
from trainer_core import EnvTrainer, Recipe

pytestmark = pytest.mark.exhaustive
COMPARED = 3


def fit(folder, name, task, model, rows, **changes):
    values = {"task": task, "device": "cpu", "run_dir": str(folder / name), "model": model}
    values["data"] = {"train": write_rows(folder / f"{name}.jsonl", rows[0]), "seq_len": 64, "too_long": "truncate"}
    values["data"]["valid"] = write_rows(folder / f"{name}-valid.jsonl", rows[1])
    EnvTrainer(Recipe.load(merged(values, changes))).fit()
    return folder / name


def assert_equals_plain_loop(folder, task, model, rows, kind, inputs):
    """Every step has all the rows, so their order does not matter. The start is that of a run with no learning rate."""
    keys = {"train": {"steps": COMPARED, "global_batch": len(rows), "micro_batch": 5}}
    keys |= {"optimizer": {"lr": 2e-5, "weight_decay": 0}, "schedule": {"name": "constant", "warmup": 0}}
    run = fit(folder, "compared", task, model, (rows, rows), **keys)
    keys = merged(keys, {"train": {"steps": 1}, "optimizer": {"lr": 1e-30}})
    plain = kind.from_pretrained(fit(folder, "start", task, model, (rows, rows), **keys) / "model")
    optimizer = torch.optim.AdamW(plain.parameters(), 2e-5, (0.9, 0.95), weight_decay=0)
    for record in records(run):
        (loss := plain(**inputs).loss).backward()
        assert record["loss"] == pytest.approx(loss.item(), abs=1e-5, rel=0)
        assert record["grad_norm"] == pytest.approx(
            torch.nn.utils.clip_grad_norm_(plain.parameters(), 1).item(), rel=1e-4
        )
        optimizer.step()
        optimizer.zero_grad()


def test_distilbert_tells_three_kinds_of_text_apart(tmp_path):
    name, lines = hub_model("distilbert/distilbert-base-uncased"), {}
    for label, file in {"play": "tinyshakespeare.txt", "encyclopedia": "wikitext2_valid.txt"}.items():
        lines[label] = shared_file(f"data/{file}").read_text().splitlines()
    lines["sum"] = [
        json.loads(one)["question"] for one in shared_file("data/gsm8k_train.jsonl").read_text().splitlines()
    ]
    starts = {
        label: sorted({" ".join(one.split()[:8]) for one in own if len(one.split()) >= 8})
        for label, own in lines.items()
    }
    rows = [
        {"text": text, "label": label} for label, own in starts.items() for text in random.Random(0).sample(own, 200)
    ]
    random.Random(0).shuffle(rows)
    tokenizer, kind = transformers.AutoTokenizer.from_pretrained(name), transformers.AutoModelForSequenceClassification
    labels = torch.tensor([sorted(lines).index(row["label"]) for row in rows[:12]])
    inputs = {**tokenizer([row["text"] for row in rows[:12]], padding=True, return_tensors="pt"), "labels": labels}
    still = {"path": name, "config": dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), 0.0)}
    assert_equals_plain_loop(tmp_path, "classify", still, rows[:12], kind, inputs)

    run = fit(tmp_path, "run", "classify", {"path": name}, (rows[:450], rows[450:]), train={"epochs": 2})
    before, *_, after = (one["accuracy"] for one in records(run, "eval"))
    print(f"held-out accuracy: {before:.1%} -> {after:.1%}")
    assert before < 0.5 and after > 0.9
    found = transformers.pipeline("text-classification", str(run / "model"))([row["text"] for row in rows[450:]])
    assert sum(one["label"] == row["label"] for one, row in zip(found, rows[450:], strict=True)) == round(after * 150)


def test_t5_small_learns_to_rewrite_dates(tmp_path):
    name, rng = hub_model("google-t5/t5-small"), random.Random(0)
    dates = rng.sample(
        [(year, month, day) for year in range(1900, 2030) for month in range(1, 13) for day in range(10, 29)], 1700
    )
    rows = [{"prompt": f"{calendar.month_name[m]} {d}, {y}", "response": f"{y} / {m} / {d}"} for y, m, d in dates]
    tokenizer, kind = transformers.AutoTokenizer.from_pretrained(name), transformers.AutoModelForSeq2SeqLM

    def tokenised(some):
        texts = ([row[key] for row in some] for key in ("prompt", "response"))
        inputs = tokenizer(next(texts), text_target=next(texts), padding=True, return_tensors="pt")
        return {**inputs, "labels": inputs["labels"].masked_fill(inputs["labels"] == tokenizer.pad_token_id, -100)}

    assert_equals_plain_loop(
        tmp_path, "sft", {"path": name, "config": {"dropout_rate": 0.0}}, rows[:12], kind, tokenised(rows[:12])
    )

    keys = {"train": {"epochs": 1, "global_batch": 16}, "optimizer": {"lr": 1e-3}}
    keys["eval"] = {"generate": {"max_samples": 100, "max_new_tokens": 16}}
    run = fit(tmp_path, "run", "sft", {"path": name}, (rows[:1600], rows[1600:]), **keys)
    before, *_, after = (one["exact_match"] for one in records(run, "eval"))
    print(f"held-out exact match: {before:.1%} -> {after:.1%}")
    assert before < 0.1 and after > 0.9
    inputs = {key: value for key, value in tokenised(rows[1600:]).items() if key != "labels"}
    written = kind.from_pretrained(run / "model").generate(**inputs, max_new_tokens=16)
    ours = [json.loads(line)["answer"] for line in (run / "answers.jsonl").read_text().splitlines()][-100:]
    assert (
        transformers.AutoTokenizer.from_pretrained(run / "model").batch_decode(written, skip_special_tokens=True)
        == ours
    )
