"""A user's own module, dataset, loss and optimizer, against a plain loop."""

import copy
import subprocess
import sys
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from tests.harness.runs import ROOT, TINY, records
from trainer_core import EnvTrainer, Recipe, UserError, hookimpl
from trainer_core.api import Task

STEPS, BATCH = 6, 5


def make_model():
    # Made in a function, as in a notebook: no worker can import it.
    class Guesser(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.gain = nn.Embedding(20, 12), nn.Parameter(torch.ones(12))
            self.layers = nn.ModuleList(nn.Linear(12, 12) for _ in range(2))
            self.head = nn.Linear(12, 20)
            self.head.weight = self.embed.weight

        def forward(self, ids):
            hidden = self.embed(ids) * self.gain
            for layer in self.layers:
                hidden = layer(hidden).tanh()
            return self.head(hidden)

    torch.manual_seed(0)
    return Guesser()


def make_rows(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(1, 20, (2 + row * 5 % 9,), generator=generator) for row in range(count)]


def collate(rows):
    return {"ids": pad_sequence(rows, True), "labels": pad_sequence(rows, True, -100), "note": "not a tensor"}


def loss(model, batch):
    logits = model(batch["ids"])
    return {"loss": functional.cross_entropy(logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:]), "logits": logits}


def median_logit(logits, labels):
    return logits[labels != -100].median()


def make_optimizer(kind, model):
    """One tensor is left out, and one has a rate of its own."""
    most = [p for name, p in model.named_parameters() if name not in ("gain", "head.bias")]
    groups = [{"params": most}, {"params": [model.gain], "lr": 0.002, "weight_decay": 0.0}]
    if kind == "own":

        class Momentum(torch.optim.SGD):
            pass

        return Momentum(groups, lr=0.2, momentum=0.8, weight_decay=0.05)
    return torch.optim.AdamW(groups, lr=0.01, betas=(0.8, 0.9), weight_decay=0.05)


def recipe(folder, **more):
    train = {"steps": STEPS, "global_batch": BATCH, "micro_batch": 2, "hang_timeout": "2m"}
    keys = {"run_dir": str(folder), "device": "cpu", "train": train, "schedule": {"name": "constant", "warmup": 0}}
    return keys | {"tasks": {"python": {"shuffle": False}}} | more


def train_plainly(model, optimizer, rows):
    steps, trained = [], [p for group in optimizer.param_groups for p in group["params"]]
    for step in range(STEPS):
        value = loss(model, collate([rows[(step * BATCH + row) % len(rows)] for row in range(BATCH)]))["loss"]
        value.backward()
        steps.append((value.item(), nn.utils.clip_grad_norm_(trained, 1.0).item()))
        optimizer.step()
        model.zero_grad()
    return steps


@pytest.mark.parametrize(
    ("kind", "launches"),
    [
        ("adamw", [("pytorch", 2), ("pytorch", 1)]),
        ("own", [("bmtrain", 2), ("deepspeed", 2)]),
        pytest.param("own", [("pytorch", 1), ("pytorch", 3)], marks=pytest.mark.exhaustive),
        pytest.param("adamw", [("deepspeed", 2), ("bmtrain", 2)], marks=pytest.mark.exhaustive),
    ],
)
def test_own_objects_train_as_in_a_plain_loop_across_a_change_of_engine(kind, launches, tmp_path):
    rows, valid, plain = make_rows(13), make_rows(5, seed=1), make_model()
    expected = train_plainly(plain, make_optimizer(kind, plain), rows)
    for (env, nproc), stop_at in zip(launches, (3, None), strict=True):
        model = make_model()
        objects = {"train_data": rows, "valid_data": valid, "collate": collate, "metrics": {"median": median_logit}}
        objects |= {"model": model, "loss": loss, "optimizer": make_optimizer(kind, model)}
        EnvTrainer(recipe(tmp_path, env=env), nproc=nproc, **objects).fit(stop_at=stop_at)
    for record, (value, norm) in zip(records(tmp_path), expected, strict=True):
        assert record["loss"] == pytest.approx(value, abs=1e-5, rel=0)
        assert record["grad_norm"] == pytest.approx(norm, rel=1e-4)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=1e-5, rtol=0)
    assert model.head.weight is model.embed.weight
    output, (scores,) = loss(plain, collate(valid)), records(tmp_path, "eval")
    assert scores["loss"] == pytest.approx(output["loss"].item(), abs=1e-5, rel=0)
    assert scores["median"] == pytest.approx(median_logit(output["logits"], collate(valid)["labels"]).item(), abs=1e-5)


def test_a_transformers_model_needs_no_loss_and_a_batch_without_labels_weighs_nothing(tiny):
    rows = [{"input_ids": row, "labels": row.clone()} for row in torch.randint(256, (BATCH, 8))]
    for row, masked in zip(rows, (8, 8, 3, 0, 6), strict=True):
        row["labels"][:masked] = -100
    model = tiny.finished_model(tiny.folder / "start")
    expected = model(**torch.utils.data.default_collate(rows)).loss.item()
    for name, section, given in (("ours", {}, {"model": model}), ("named", tiny.values["model"], {})):
        keys = recipe(tiny.folder / name, model=section | {"activation_checkpointing": True})
        EnvTrainer(keys, train_data=rows, **given).fit()
        assert records(tiny.folder / name)[0]["loss"] == pytest.approx(expected, abs=1e-5, rel=0)
    torch.testing.assert_close(tiny.finished_model(tiny.folder / "ours" / "model").state_dict(), model.state_dict())


def test_each_epoch_has_every_row_once_in_a_new_order_and_plugins_may_be_objects(tmp_path):
    seen, steps = [], []

    class Watcher:
        @hookimpl
        def trainer_step_finished(self, record):
            steps.append(record["step"])

    def noting_loss(model, batch):
        seen.extend(batch[:, 0].tolist() if torch.is_grad_enabled() else ())
        return model(batch).square().mean()

    keys = {"run_dir": str(tmp_path), "device": "cpu", "train": {"epochs": 2, "global_batch": 4}}
    data = torch.arange(9.0)[:, None]
    EnvTrainer(keys, model=nn.Linear(1, 1), train_data=data, loss=noting_loss, plugins=[Watcher()]).fit()
    assert sorted(seen[:9]) == sorted(seen[9:]) == list(range(9))
    assert seen[:9] != seen[9:]
    assert steps == [1, 2, 3, 4, 5]


def ignoring_zeros(model, batch):
    return functional.cross_entropy(model(batch["ids"]).transpose(1, 2), batch["ids"] // 8, ignore_index=0)


def test_a_mean_over_something_else_needs_its_weight(tmp_path):
    model, rows = make_model(), make_rows(13)
    expected = ignoring_zeros(model, collate(rows[:BATCH])).item()
    objects = {"model": model, "train_data": rows, "collate": collate, "loss": ignoring_zeros}
    with pytest.raises(UserError, match=r"is not the mean of their own losses.*pass weight="):
        EnvTrainer(recipe(tmp_path), **objects)
    EnvTrainer(recipe(tmp_path), **objects, weight=lambda batch: (batch["ids"] >= 8).sum()).fit(stop_at=1)
    assert records(tmp_path)[0]["loss"] == pytest.approx(expected, abs=1e-5, rel=0)


def test_what_would_go_wrong_silently_is_refused(tmp_path):
    model, rows = make_model(), make_rows(13)
    sound = {"model": model, "train_data": rows, "collate": collate, "loss": loss}
    lock = threading.Lock()

    def refused(message, keys=None, **changes):
        with pytest.raises(UserError, match=message):
            EnvTrainer(recipe(tmp_path, **keys or {}), **sound | changes).fit()

    refused("calls your model itself", loss=lambda _, batch: loss(model, batch))
    refused("is not the mean", loss=lambda own, batch: own(batch["ids"]).sum())
    refused(r"returned a tensor of shape \[", loss=lambda own, batch: own(batch["ids"]))
    refused("is a DataLoader", train_data=DataLoader(rows))
    refused("pass a collate function", collate=None)
    refused("not the model's", optimizer=make_optimizer("adamw", copy.deepcopy(model)))
    refused("optimizer.lr: is decided by", {"optimizer": {"lr": 0.1}}, optimizer=make_optimizer("adamw", model))
    refused("data: is decided by the train_data", {"data": {"train": "corpus"}})
    refused("cannot be sent to the other ranks", collate=lambda batch: lock and collate(batch), nproc=2)
    EnvTrainer(recipe(tmp_path), **sound).fit(stop_at=1)
    refused("the data is not what the run", train_data=[row.flip(0) for row in rows])


@pytest.mark.exhaustive
def test_under_torchrun_ranks_whose_models_differ_are_refused(tmp_path):
    (tmp_path / "script.py").write_text(
        f"import os, sys; sys.path.append({str(ROOT)!r})\n"
        "from tests.switching.test_own_objects import *\n"
        "model = make_model()\n"
        "model.gain.data += int(os.environ['RANK'])\n"
        "EnvTrainer(recipe('run'), model=model, train_data=make_rows(13), collate=collate, loss=loss).fit()\n"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    done = subprocess.run([*torchrun, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and "the ranks' models have different weights" in done.stderr


def test_a_weight_that_is_not_what_the_loss_is_a_mean_over_is_refused(tmp_path):
    objects = {"model": make_model(), "train_data": make_rows(13), "collate": collate, "loss": loss}
    with pytest.raises(UserError, match="by your weight, but it is a mean over labels after the first"):
        EnvTrainer(recipe(tmp_path), weight=lambda batch: len(batch["ids"]), **objects)


def test_a_rows_rotary_frequencies_do_not_follow_its_neighbours_length(tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    factors = {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "original_max_position_embeddings": 6}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 4.0} | factors
    config = AutoConfig.for_model(**TINY, rope_parameters=rope, max_position_embeddings=24, initializer_range=0.3)
    model, rows = AutoModelForCausalLM.from_config(config), [torch.arange(1, 1 + size) for size in (5, 9, 4, 10, 3)]
    total = sum(model(row[None], labels=row[None]).loss.item() * (len(row) - 1) for row in rows)

    def padded(rows):
        ids = pad_sequence(rows, True)
        return {"input_ids": ids, "attention_mask": ids.sign(), "labels": pad_sequence(rows, True, -100)}

    EnvTrainer(recipe(tmp_path), model=model, train_data=rows, collate=padded).fit(stop_at=1)
    assert records(tmp_path)[0]["loss"] == pytest.approx(total / sum(len(row) - 1 for row in rows), abs=1e-5, rel=0)


def test_a_trained_model_gets_the_defaults_for_trained_weights(tiny):
    import peft

    rows = [{"input_ids": row, "labels": row} for row in torch.randint(256, (BATCH, 8))]

    def chosen(name, model):
        EnvTrainer(recipe(tiny.folder / name), model=model, train_data=rows).fit(stop_at=1)
        optimizer = Recipe.load(tiny.folder / name / "recipe.yaml").optimizer
        return optimizer.lr, optimizer.weight_decay

    tuned = tiny.finished_model(tiny.folder / "start")
    tuned_rate, tuned_decay = chosen("tuned", tuned)
    tuned.name_or_path = ""
    fresh_rate, fresh_decay = chosen("fresh", tuned)
    assert (tuned_decay, fresh_decay) == (0, 0.1)
    assert tuned_rate < fresh_rate / 5
    adapted = peft.get_peft_model(tuned, peft.LoraConfig(task_type="CAUSAL_LM"))
    assert chosen("adapted", adapted) == (Task.learning_rates["adapted"], 0)
