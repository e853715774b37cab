"""Recipes read their data as it was meant: start tokens, splits and JSON columns."""

import json

import pytest

from tests.finetuning.support import shown, task_for, task_of
from tests.harness.runs import TINY
from tests.indexed_data.support import save_word_tokenizer, write_jsonl
from trainer_core import EnvTrainer, UserError
from trainer_core.cli import main
from trainer_core.run.run_folder import RunFolder

START, END, A = 0, 1, 3


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    return save_word_tokenizer(tmp_path_factory.mktemp("words"))


def pretraining(folder, tokenizer, **data):
    raw = str(write_jsonl(folder / "raw.jsonl", ["a</s>"] * 40))
    return {
        "task": "pretrain",
        "device": "cpu",
        "run_dir": str(folder / "run"),
        "model": {"config": TINY, "tokenizer": tokenizer},
        "data": {"train": raw, "seq_len": 6} | data,
        "train": {"steps": 2, "global_batch": 2},
        "observers": {"tensorboard": False},
    }


def first_row(values):
    task = task_of(values)
    return task.show(task.datasets().train(1, 0)[0])["input_ids"]


@pytest.mark.parametrize(
    ("data", "document"),
    [
        ({}, [START, A, END]),
        ({"separate_documents": True}, [START, A, END]),
        ({"bos": False}, [A, END]),
    ],
)
def test_raw_documents_follow_the_tokenizer(data, document, words, tmp_path):
    assert first_row(pretraining(tmp_path, words, **data)) == (document * 4)[:7]


def test_a_run_stores_its_choice_and_distillation_makes_the_same(words, tmp_path):
    values = pretraining(tmp_path, words)
    EnvTrainer(values).fit()
    assert RunFolder(tmp_path / "run").newest_manifest().recipe["data"]["bos"] is True
    distilling = values | {"task": "distill", "tasks": {"distill": {"teacher": str(tmp_path / "run/model")}}}
    assert task_of(distilling).defaults("fresh")["data.bos"] is True
    assert first_row(distilling)[:3] == [START, A, END]


def test_raw_files_follow_an_indexed_dataset_and_a_blend_of_both_ways_is_refused(words, tmp_path):
    raw = pretraining(tmp_path, words)["data"]["train"]
    bare, marked = str(tmp_path / "bare"), str(tmp_path / "marked")
    assert main(["index", raw, "--output", bare, "--tokenizer", words, "--no-bos"]) == 0
    assert main(["index", raw, "--output", marked, "--tokenizer", words]) == 0
    assert first_row(pretraining(tmp_path, words, valid=bare))[:2] == [A, END]
    blend = [{"path": marked}, {"path": bare}]
    for data in ({"train": blend}, {"train": marked, "valid": bare}, {"train": bare, "bos": True}):
        with pytest.raises(UserError, match="bare was indexed without a start token"):
            first_row(pretraining(tmp_path, words, **data))
    assert first_row(pretraining(tmp_path, words, train=blend, check_tokenizer=False))[0] == START


@pytest.mark.parametrize("task", ["pretrain", "sft"])
@pytest.mark.parametrize(
    ("split", "advice"),
    [
        *((split, 'write "90,10"') for split in (0.1, 10, 90, 0.9, "10%", [10])),
        (0.05, 'write "95,5"'),
        (1, 'write "99,1" to validate on 1%, or 100'),
        ("9999,1", "the valid split"),
    ],
)
def test_a_split_that_holds_nothing_out_is_refused(task, split, advice, tmp_path):
    values = pretraining(tmp_path, "bytes", split=split, seq_len=64 if task == "sft" else 6) | {"task": task}
    with pytest.raises(UserError, match=f"data.split: .*{advice}"):
        task_of(values).datasets()


def test_a_lone_share_is_refused_in_a_phase(tmp_path):
    values = pretraining(tmp_path, "bytes")
    with pytest.raises(UserError, match=r'phases.0.data.split: .*"90,10"'):
        EnvTrainer(values | {"phases": [{"after": 1, "data": {"split": 0.1}}]}).fit()


def test_json_columns_give_the_rows_that_jsonl_gives(tmp_path):
    datasets = pytest.importorskip("datasets")
    call = {"type": "function", "function": {"name": "f", "arguments": {"x": 0.3, "y": None}}}
    question, answer = {"role": "user", "content": "hi"}, {"role": "assistant", "content": "yes"}
    rows = [{"messages": [question, answer]}, {"messages": [question, answer | {"tool_calls": [call]}]}]
    saved = datasets.Dataset.from_list(rows, features=datasets.Features({"messages": datasets.List(datasets.Json())}))
    datasets.DatasetDict(train=saved).save_to_disk(tmp_path / "saved")
    saved.to_parquet(tmp_path / "a.parquet")
    template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}"
        "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )
    (tmp_path / "chat.jinja").write_text(template)
    model = {"chat_template": str(tmp_path / "chat.jinja")}
    expected = shown(task_for(tmp_path, rows, model=model))
    assert json.dumps(call["function"]["arguments"]) in expected[1]
    for path in (tmp_path / "saved/train", tmp_path / "a.parquet", f"hf:{tmp_path / 'saved'}:train"):
        assert shown(task_for(tmp_path, path, model=model)) == expected
