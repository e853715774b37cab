"""Sources with their own keys or no weights, rows of token ids, and loss on prompts."""

import json
import re
from collections import Counter

import pyarrow
import pyarrow.parquet
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.finetuning.support import END, ROWS, Job, ids_of, shown, task_for, task_of, write_rows
from tests.harness.runs import TINY, records
from trainer_core import UserError

Q, A, B = b"qab"
PAIR = {"prompt": "q", "response": "a"}


def task_over(sources, task="sft", **data):
    model = {"config": TINY, "tokenizer": "bytes"}
    data = {"train": sources, "valid": sources, "seq_len": 32} | data
    return task_of({"task": task, "model": model, "data": data, "train": {"steps": 1}})


def test_a_source_has_its_own_fields_and_template(tmp_path):
    row = {"title": "t", "body": {"text": "b"}, "ask": "k", "say": "s"} | PAIR
    own = [{}, {"fields": {"prompt": "title", "response": "body.text"}}, {"fields": {}, "prompt_template": "{ask}? "}]
    sources = [{"path": write_rows(tmp_path / f"{n}.jsonl", [row])} | keys for n, keys in enumerate(own)]
    task = task_over(sources, fields={"prompt": "ask", "response": "say"}, prompt_template="Q:{prompt} ")
    assert shown(task) == ["Q:k [s$]", "Q:t [b$]", "k? [a$]"]


@pytest.mark.parametrize(
    ("task", "own", "data", "message"),
    [
        ("sft", {"fields": {"respons": "a"}}, {}, "data.train.1.fields.respons: .*response"),
        ("sft", {"fields": {"prompt": "title"}}, {}, "data.train.1: .*there is no field 'title'"),
        ("sft", {"fields": {"text": "a"}, "field": "b"}, {}, "data.train.1: has both"),
        ("sft", {"prompt_template": "Q:"}, {}, "data.train.1.prompt_template: has no place"),
        ("sft", {"weight": 0}, {}, "data.train: rows.jsonl has no weight, and others have"),
        ("pretrain", {"prompt_template": "chat"}, {}, "data.train.1.prompt_template: pretraining has no prompts"),
        ("pretrain", {"fields": {"prompt": "a"}}, {}, "data.train.1.fields.prompt: pretraining reads one field"),
        *((task, {}, {"train_on_prompt": True}, "data.train_on_prompt: ") for task in ("pretrain", "dpo", "reward")),
    ],
)
def test_keys_that_are_refused(tmp_path, task, own, data, message):
    path = write_rows(tmp_path / "rows.jsonl", [PAIR])
    with pytest.raises(UserError, match=f"(?s){message}"):
        task_over([{"path": path}, {"path": path, "name": "other"} | own], task, **data).datasets()


@pytest.mark.parametrize(("name", "pack"), [("sft", True), ("sft", False), ("dpo", False)])
def test_without_weights_each_epoch_has_each_example_once(tmp_path, name, pack):
    parts = ROWS[:1], ROWS[1:8], ROWS[8:]
    sources = [{"path": write_rows(tmp_path / f"{number}.jsonl", rows)} for number, rows in enumerate(parts)]
    task = task_over(sources, name, pack=pack, seq_len=64)
    datasets = task.datasets()
    size = datasets.rows_in(1)
    rows = datasets.train(3 * size, 0)
    for first in range(0, 3 * size, size):
        text = "".join(task.tokenizer.decode(task.show(rows[first + n])["input_ids"]) for n in range(size))
        assert Counter(map(int, re.findall(r"#(\d+)#", text))) == dict.fromkeys(range(30), 1 + (name == "dpo"))


def test_without_weights_corpora_count_by_their_tokens(tmp_path):
    sources = [
        {"path": write_rows(tmp_path / "a.jsonl", [{"text": "a" * 31}] * 30)},
        {"path": write_rows(tmp_path / "b.jsonl", [{"body": "b" * 7}] * 40), "fields": {"text": "body"}},
    ]
    rows = task_over(sources, "pretrain").datasets().train(40, 0)
    assert Counter(int(rows[number]["input_ids"].min()) for number in range(40)) == {A: 30, B: 10}


def test_rows_of_ids(tmp_path):
    ids = {"input_ids": [Q, A, B, END]}
    padded = {"input_ids": [END, Q, A, END, END], "attention_mask": [0, 1, 1, 1, 0]}
    cases = [
        (ids, "q[ab$]"),
        (ids | {"labels": [-100, -100, B, END], "position_ids": [0, 1, 2, 3]}, "qa[b$]"),
        (ids | {"completion_mask": [0, 0, 1, 1]}, "qa[b$]"),
        (ids | {"completion_mask": [0, 1, 1, 1], "assistant_masks": [1, 1, 0, 1]}, "q[a]b[$]"),
        (padded | {"labels": padded["input_ids"]}, "q[a$]"),
        (PAIR | {"input_ids": [B, B]}, "b[b]"),
        (PAIR, "q[a$]"),
    ]
    rows = [*(row for row, _ in cases), ids | {"labels": [-100] * 4}]
    columns = {name: [row.get(name) for row in rows] for row in rows for name in row}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "rows.parquet")
    for source in (rows, tmp_path / "rows.parquet"):
        task = task_for(tmp_path, source)
        assert shown(task) == [text for _, text in cases]
    summary = "\n".join(task.datasets().summary)
    for part in ("1 dropped with no label", "1 with labels on padding", "1 with no end", "not used: prompt, response"):
        assert part in summary


def test_ids_in_a_table_under_another_name_or_through_a_transform(tmp_path):
    (table := tmp_path / "t.csv").write_text(f'id,tokens\n1,"[{Q}, {A}]"\n')
    assert shown(task_for(tmp_path, table, fields={"input_ids": "tokens"})) == ["q[a]"]
    (file := tmp_path / "f.py").write_text("def f(row):\n    return row if len(row['input_ids']) > 2 else None\n")
    assert shown(task_for(tmp_path, [{"input_ids": [Q, A]}, {"input_ids": [Q, A, B]}], transform=f"{file}:f")) == [
        "q[ab]"
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [Q, 257]}, "holds 257, and the tokenizer's ids go from 0 to 256"),
        ({"input_ids": [Q, -100]}, "holds -100"),
        ({"input_ids": [Q, 2**70]}, "too large"),
        ({"input_ids": [Q, 1.5]}, "holds 1.5"),
        ({"input_ids": [[Q, A]]}, "flat list"),
        ({"input_ids": []}, "is empty"),
        ({"labels": [Q, A]}, "`labels` has 2 values, and `input_ids` has 3"),
        ({"labels": [-100, B, -100]}, "`labels` has 98 at index 1, where `input_ids` has 97"),
        ({"attention_mask": [1, 0, 1]}, "not one run of ones"),
        ({"attention_mask": [1, 2, 2]}, "`attention_mask` holds 2"),
        ({"position_ids": [0, 1, 0]}, "several examples"),
        ({"seq_lengths": [2, 1]}, "several examples"),
        ({"loss_mask": [0, 1, 1]}, "`loss_mask`"),
    ],
)
def test_bad_ids_are_named_with_their_line(tmp_path, row, message):
    with pytest.raises(UserError, match=f"line 2: .*{message}"):
        task_for(tmp_path, [PAIR, {"input_ids": [Q, A, B]} | row]).datasets()


@pytest.mark.parametrize("on_prompt", [False, True])
def test_the_loss_is_that_of_transformers(tmp_path, on_prompt):
    """Of ids with labels, and of text with loss on its prompts."""
    ids = [ids_of(row["prompt"] + row["response"]) for row in ROWS[:6]]
    labels = [one.clone() for one in ids]
    for own, row in zip(labels, ROWS, strict=False):
        own[0, : 1 if on_prompt else len(row["prompt"])] = -100
    given = [{"input_ids": x[0].tolist(), "labels": y[0].tolist()} for x, y in zip(ids, labels, strict=True)]
    path = write_rows(tmp_path / "own.jsonl", ROWS[:6] if on_prompt else given)
    data = {"train": path, "valid": path, "split": "100", "seq_len": 256, "train_on_prompt": on_prompt}
    job = Job(tmp_path, "sft", data=data, train={"steps": 1, "global_batch": 1}, eval={"at_start": True})
    model, counts = AutoModelForCausalLM.from_pretrained(job.start), [int((y >= 0).sum()) for y in labels]
    with torch.no_grad():
        total = sum(model(x, labels=y).loss.item() * n for x, y, n in zip(ids, labels, counts, strict=True))
    found = [job.fit()[0]["loss"], records(job.run, "eval")[0]["loss"]]
    assert found == pytest.approx([total / sum(counts)] * 2, abs=1e-5, rel=0)


def test_a_reward_model_keeps_its_sources_template(tmp_path):
    source = {"path": str(tmp_path / "rows.jsonl"), "prompt_template": "Q: {prompt}"}
    job = Job(tmp_path, "reward", data={"train": [source]}, train={"steps": 1})
    job.fit()
    assert json.loads((job.run / "model" / "reward.json").read_text())["prompt_template"] == "Q: {prompt}"
