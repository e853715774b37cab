import json
import operator
from collections import Counter
from fractions import Fraction
from functools import partial, reduce
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from indexed_data.splits import parse_split
from tests.finetuning.support import END, ROWS, Job, task_for, task_of, write_rows
from tests.harness.families import FAMILIES
from tests.harness.runs import TINY
from trainer_core import UserError
from trainer_core.cli import main
from trainer_core.data.batches import micro_batches
from trainer_core.data.examples.pairs import preference_loss

pytestmark = pytest.mark.usefixtures("as_in_a_run")


def one_epoch(task, epoch=0):
    datasets = task.datasets()
    size = datasets.rows_in(1)
    rows = datasets.train(size * (epoch + 1), 0)
    return [rows[size * epoch + number] for number in range(size)]


def texts(rows):
    return [[bytes(example.sequences[0].ids[:-1].tolist()).decode() for example in row] for row in rows]


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2"])
def test_packed_and_unpacked_rows_give_the_same_loss_and_gradient(tmp_path, kind):
    torch.manual_seed(0)
    config = AutoConfig.for_model(**TINY | {"model_type": kind, "initializer_range": 0.2})
    model, results = AutoModelForCausalLM.from_config(config), []
    for pack in (True, False):
        task = task_for(tmp_path, ROWS, seq_len=64, pack=pack)
        batch = task.collate(one_epoch(task))
        loss = task.loss(model, batch).loss / task.measure(batch).weight
        results.append((loss, torch.autograd.grad(loss, list(model.parameters()))))
        assert (len(batch["labels"]) < 15) == pack
    torch.testing.assert_close(*results, atol=1e-5, rtol=0)


def test_each_epoch_holds_every_example_whole_in_a_new_order(tmp_path):
    task = task_for(tmp_path, ROWS, seq_len=64)
    first, second = (texts(one_epoch(task, epoch)) for epoch in (0, 1))
    whole = Counter(row["prompt"] + row["response"] for row in ROWS)
    for epoch in (first, second):
        assert Counter(text for row in epoch for text in row) == whole
        assert all(sum(len(text) + 1 for text in row) <= 64 for row in epoch)
    assert sorted(first) != sorted(second)
    tokens, labels = (sum(len(row["response"]) + 1 + n * len(row["prompt"]) for row in ROWS) for n in (1, 0))
    assert len(first) <= tokens / 64 + 2
    assert task.datasets().summary[-1] == (
        f"{8 * 30 / len(first):.1f} examples per step; {labels / tokens:.1%} of the tokens count toward the loss; "
        f"sequences fill {tokens / len(first) / 64:.1%} of data.seq_len"
    )


def test_the_end_token_is_learned_when_it_is_also_the_padding(tmp_path):
    task = task_for(tmp_path, ROWS[:2], model={"config": TINY | {"pad_token_id": END}}, pack=False)
    assert (task.collate(one_epoch(task))["labels"] == END).sum(1).tolist() == [1, 1]


def test_weights_are_shares_of_tokens_over_instruct_and_text(tmp_path):
    text = write_rows(tmp_path / "text.jsonl", [{"text": "x" * 200}])
    sources = [{"path": write_rows(tmp_path / "chats.jsonl", ROWS), "weight": 3}, {"path": text, "weight": 1}]
    rows = task_for(tmp_path, text, train=sources, seq_len=64, pack=False).datasets().train(2000, 0)
    tokens = Counter()
    for ids in (rows[number][0].sequences[0].ids for number in range(2000)):
        tokens[ids[0] == ord("#")] += len(ids)
    assert tokens[True] / tokens.total() == pytest.approx(0.75, abs=0.005)


def test_a_blend_is_the_same_whichever_way_python_adds(tmp_path, monkeypatch):
    paths = [write_rows(tmp_path / f"{number}.jsonl", ROWS[number:]) for number in range(6)]
    blends = [[{"path": path, "weight": first + at} for at, path in enumerate(paths)] for first in range(7, 11)]
    found = set()
    for add in (partial(reduce, operator.add), lambda values: float(sum(map(Fraction, values)))):  # 3.11, 3.12
        for module in ("trainer_core.data.examples.splits", "indexed_data.splits"):
            monkeypatch.setattr(f"{module}.sum", add, raising=False)
        fingerprints = [
            task_for(tmp_path, paths[0], train=blend, seq_len=64).datasets().fingerprint for blend in blends
        ]
        found.add((*fingerprints, parse_split("0.7,0.2,0.1")))
    assert len(found) == 1


def test_a_model_that_cannot_keep_examples_apart_is_not_packed(tmp_path):
    with pytest.raises(UserError, match=r"data\.pack: .*set it to false"):
        task_for(tmp_path, ROWS, model={"config": {"model_type": "bloom"}}, pack=True).datasets()


@pytest.mark.parametrize("exact", [False, True])
def test_unpacked_by_need_a_steps_rows_are_batched_by_length(tmp_path, exact):
    task = task_of(Job(tmp_path, "sft", FAMILIES["LFM2"], train={"exact": exact}).values)
    rows = task.datasets().train(11, 0)
    replicas = [SimpleNamespace(data_rank=rank, data_size=2, device=torch.device("cpu")) for rank in (0, 1)]
    rounds = zip(*(micro_batches(task, rows.__getitem__, range(11), world) for world in replicas), strict=True)
    lengths = [length for parts in rounds for part in parts for length in part.batch["lengths"].tolist()]
    assert lengths == sorted((len(rows[number][0].sequences[0].ids) for number in range(11)), reverse=True)


def test_each_epochs_mean_loss_is_logged_across_a_resume(tmp_path):
    job = Job(tmp_path, "sft", data={"pack": False}, train={"steps": None, "epochs": 2, "global_batch": 8})
    job.fit(stop_at=2)
    found = job.fit()
    counts = torch.tensor([0] + [record["label_tokens"] for record in found]).diff()
    sums = counts * torch.tensor([record["loss"] for record in found], dtype=torch.float64)
    means = (sums.view(2, 3).sum(1) / counts.view(2, 3).sum(1)).tolist()
    assert [record.get("epoch_loss") for record in found] == pytest.approx([None, None, means[0], None, None, means[1]])


def test_trainer_batch_highlights_the_labels(tmp_path, capsys):
    job = Job(tmp_path, "sft")
    (tmp_path / "recipe.yaml").write_text(json.dumps(job.values))
    assert main(["batch", str(tmp_path / "recipe.yaml"), "--step", "1"]) == 0
    lines = capsys.readouterr().out.splitlines()
    for row in next(job.steps()):
        assert f"{row['prompt']}\u27e6{row['response']}<|endoftext|>\u27e7" in lines


def test_accuracy_follows_the_soft_label():
    scores = torch.tensor([1.0, 0, 0, 0, 1, 1])
    assert preference_loss(scores, torch.tensor([0.9, 0.2, 0.1])).metrics["accuracy"] == 3
    assert preference_loss(scores, torch.tensor([0.1, 0.8, 0.1])).metrics["accuracy"] == 1
