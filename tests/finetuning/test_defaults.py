"""What a recipe gets for the keys that it leaves out, and what a continued run keeps."""

import json
import math
import re

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.finetuning.support import ROWS, Job, log_probability, write_rows
from tests.harness.families import FAMILIES
from tests.harness.runs import ROOT, TINY, Tiny, hub_model, records
from trainer_core import EnvTrainer, UserError
from trainer_core.cli import main

RATED = [{"prompt": row["prompt"], "completion": row["chosen"], "label": n % 6 > 0} for n, row in enumerate(ROWS)]


def bare(folder, task="sft", rows=None, **changes):
    """A job whose recipe has no optimizer, schedule or batch size."""
    job = Job(folder, task)
    job.values = {key: value for key, value in job.values.items() if key not in ("optimizer", "schedule")}
    job.values["data"] = {"train": write_rows(folder / "own.jsonl", rows or ROWS)}
    job.values["train"] = {"epochs": 1}
    job.values |= {key: job.values.get(key, {}) | value for key, value in changes.items()}
    return job


def resolved(run):
    return yaml.safe_load((run / "recipe.yaml").read_text())


@pytest.mark.parametrize(
    ("task", "lora", "rate"),
    [
        # The tiny model is 32 wide, so full weights take 11.3 times the rate of a model that is 4,096 wide.
        ("sft", None, 2.3e-4),
        ("sft", {}, 2e-4),
        ("dpo", None, 1.1e-5),
        ("reward", None, 1.1e-4),
    ],
)
def test_the_rate_goes_by_the_task_and_the_weights(tmp_path, capsys, task, lora, rate):
    job = bare(tmp_path, task, model={"lora": lora})
    assert job.fit(stop_at=1)[0]["lr"] == rate
    assert f"optimizer.lr={rate}, optimizer.weight_decay=0.0" in capsys.readouterr().out


def test_pretraining_keeps_its_decay_and_fresh_weights_take_a_larger_rate(tmp_path):
    tiny, found = Tiny(tmp_path), {}
    del tiny.values["optimizer"]
    for name, model in {"tuned": {}, "fresh": {"path": None, "config": TINY}}.items():
        tiny.fit(stop_at=1, model=model, run_dir=str(tmp_path / name))
        found[name] = [resolved(tmp_path / name)["optimizer"][key] for key in ("lr", "weight_decay")]
    assert found == {"tuned": [2.3e-4, 0.1], "fresh": [3.4e-3, 0.1]}


@pytest.mark.parametrize("name", ["sgd", "adafactor", "torch.optim.Rprop"])
def test_an_optimizer_of_another_scale_needs_a_rate(tmp_path, name):
    with pytest.raises(
        UserError, match=f"optimizer.lr: the default learning rates are for AdamW and Muon, and would not suit {name}"
    ):
        bare(tmp_path, optimizer={"name": name}).fit()


def test_a_final_rate_is_checked_against_the_chosen_one(tmp_path):
    with pytest.raises(UserError, match=r"min_lr 5e-05 is above optimizer.lr, which is 1.1e-05"):
        bare(tmp_path, "dpo", schedule={"min_lr": 5e-5}).fit()


def test_simpo_has_its_own_beta(tmp_path):
    job = bare(tmp_path, "dpo", rows=[ROWS[0]], tasks={"dpo": {"loss": "simpo"}})
    model, row = AutoModelForCausalLM.from_pretrained(job.start), ROWS[0]
    chosen, rejected = (
        log_probability(model, row["prompt"], row[k]) / (len(row[k]) + 1) for k in ("chosen", "rejected")
    )
    expected = -torch.nn.functional.logsigmoid(2 * (chosen - rejected) - 0.5).item()
    assert job.fit()[0]["loss"] == pytest.approx(expected, abs=1e-5)


def test_another_loss_or_optimizer_gets_its_own_defaults(tmp_path):
    job = bare(tmp_path, "dpo")
    job.fit(stop_at=1)
    job.fit(stop_at=2, allow_change=["tasks.dpo.loss"], tasks={"dpo": {"loss": "simpo"}})
    assert resolved(job.run)["tasks"]["dpo"]["beta"] == 2
    with pytest.raises(UserError, match="would not suit sgd"):
        job.fit(allow_change=["optimizer.name"], tasks={"dpo": {"loss": "simpo"}}, optimizer={"name": "sgd"})


def test_kto_evens_the_ratings(tmp_path):
    """Before any update each answer's loss is half its weight. 25 are desirable, and the 5 others weigh 5 each."""
    job = bare(tmp_path, "kto", rows=RATED, tasks={"kto": {"group": 2}}, train={"global_batch": 15})
    assert job.fit()[0]["loss"] == pytest.approx((25 + 5 * 5) / 2 / 30, abs=1e-6)
    job.values["run_dir"] += "-set"
    assert job.fit(tasks={"kto": {"desirable_weight": 2}})[0]["loss"] == pytest.approx((50 + 5) / 2 / 30, abs=1e-6)


def test_kto_refuses_one_rating(tmp_path):
    with pytest.raises(UserError, match="every answer is rated desirable, and KTO needs both"):
        bare(tmp_path, "kto", rows=[row | {"label": True} for row in RATED]).fit()


@pytest.mark.parametrize(
    ("task", "count", "changes", "steps", "batch", "is_packed"),
    [
        ("sft", 100, {"train": {"epochs": 2}}, 25, 8, False),
        ("sft", 100, {}, 20, 5, False),
        ("sft", 7, {}, 7, 1, False),
        ("sft", 100, {"train": {"global_batch": 50}}, 2, 50, False),
        ("sft", 100, {"data": {"pack": True}}, 25, 1, True),
        ("sft", 640, {}, 20, 8, True),
        ("sft", 20, {"train": {"epochs": None, "steps": 30}}, 30, 8, False),
        ("sft", 40, {"train": {"epochs": None, "steps": 30}}, 30, 8, True),
        ("dpo", 100, {}, 20, 5, False),
        ("reward", 50, {}, 25, 2, False),
        ("kto", 100, {}, 25, 1, False),
    ],
)
def test_a_small_set_gets_at_least_twenty_steps(tmp_path, capsys, task, count, changes, steps, batch, is_packed):
    """Four examples fill a row. `plan` and `batch` tell of the run that `launch` makes."""
    columns = {"sft": {"response": "yes"}, "kto": {"completion": "yes"}}.get(task, {"chosen": "yes", "rejected": "no"})
    rows = [{"prompt": f"{number:03d} ", **columns} for number in range(count)]
    rows = [row | {"label": n % 2 > 0} for n, row in enumerate(rows)] if task == "kto" else rows
    job = bare(tmp_path, task, rows, **changes)
    job.values["data"]["seq_len"] = 32
    (file := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(job.values))
    capsys.readouterr()
    assert main(["batch", str(file), "--step=1", "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)["rows"]
    assert len(shown) == batch
    assert task != "sft" or len(shown[0]["input_ids"]) == (32 if is_packed else 8)
    assert main(["plan", str(file), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["steps"] == steps
    job.fit(stop_at=1)
    assert re.search(rf"^length   {steps} steps? \(.*\), each with {batch} ", capsys.readouterr().out, re.MULTILINE)


def test_a_small_corpus_gets_twenty_steps_too(tmp_path):
    tiny = Tiny(tmp_path)
    tiny.values["train"] = {"tokens": 1000}
    assert len(tiny.fit()) == math.ceil(1000 / 16 / 3)


def test_a_continued_run_keeps_what_was_chosen(tmp_path, capsys):
    job = bare(tmp_path, optimizer={"lr": 1e-3})
    job.fit(stop_at=2)
    del job.values["optimizer"]
    job.fit(stop_at=3, train={"epochs": 20})  # which a new run would give a batch of 8
    assert "train.global_batch=1, optimizer.lr=0.001" in capsys.readouterr().out
    job.fit(stop_at=4, train={"epochs": 20}, run_dir=str(tmp_path / "branch"), start_from=job.run)
    for run in (job.run, tmp_path / "branch"):
        kept = resolved(run)
        assert (kept["train"]["global_batch"], kept["data"]["pack"], kept["optimizer"]["lr"]) == (1, False, 1e-3)
    job.fit(stop_at=4, train={"epochs": 20}, allow_change=["optimizer.lr"])
    assert resolved(job.run)["optimizer"]["lr"] == 2.3e-4


def test_a_branch_with_another_task_takes_that_tasks_rate(tmp_path):
    job = bare(tmp_path)
    job.fit(stop_at=1)
    job.fit(stop_at=2, task="dpo", tasks={"dpo": {"loss": "orpo"}}, run_dir=str(tmp_path / "b"), start_from=job.run)
    assert resolved(tmp_path / "b")["optimizer"]["lr"] == 1.1e-5


@pytest.mark.exhaustive
def test_dpo_of_all_weights_leaves_the_chosen_answers_likely(tmp_path):
    name, pairs = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct"), ROOT / "recipes/data/pairs.jsonl"
    rows, tokenizer = list(map(json.loads, pairs.read_text().splitlines())), AutoTokenizer.from_pretrained(name)
    data = {"train": write_rows(tmp_path / "train.jsonl", rows[:16]), "prompt_template": "chat"}
    recipe = {"task": "dpo", "model": {"path": name}, "data": data, "train": {"steps": 8}, "run_dir": tmp_path / "run"}
    EnvTrainer(recipe).fit()

    @torch.no_grad()
    def perplexity(path):
        model, losses = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32), []
        for row in rows[16:]:
            asked = [{"role": "user", "content": row["prompt"]}]
            prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_dict=False)
            answer = tokenizer(row["chosen"] + tokenizer.eos_token).input_ids
            losses.append(
                model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss
            )
        return torch.stack(losses).mean().exp().item()

    assert records(tmp_path / "run")[-1]["loss"] < 0.6
    assert perplexity(tmp_path / "run/model") < 1.05 * perplexity(name)


def test_what_the_defaults_cannot_suit_is_refused(tmp_path):
    job = Job(tmp_path, "sft", FAMILIES["Mixtral"])
    del job.values["optimizer"]
    with pytest.raises(UserError, match=r"optimizer\.groups\.0\.lr: .*would not suit sgd"):
        job.fit(optimizer={"groups": [{"match": "embed_tokens", "optimizer": "sgd"}]})
    with pytest.raises(UserError, match="router_aux_loss_coef: this run has no balance loss"):
        job.fit(model={"config": {"router_aux_loss_coef": 0.5}})
