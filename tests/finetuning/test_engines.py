"""Each job against a plain loop, in one run that moves from engine to engine."""

import peft
import pytest
import torch
import transformers

from tests.finetuning.support import ROWS, TINY_T5, Job, ids_of, task_of
from tests.harness.layouts import layout_keys
from tests.harness.runs import TINY
from trainer_core import score_pairs
from trainer_core.model.weights.slices import Box
from trainer_core.plugins.registry import Registry
from trainer_core.startup.blueprint import Blueprint

LORA = {"lora": {"rank": 4, "alpha": 8, "train_in_full": ["model.norm"]}, "activation_checkpointing": True}
JOBS = {
    "sft": ("sft", TINY | {"tie_word_embeddings": True}, {}),
    "sft-lora": ("sft", TINY, LORA),
    "reward": ("reward", TINY, {}),
    "reward-t5": ("reward", TINY_T5, {}),
    "dpo": ("dpo", TINY, {}),
    "dpo-lora": ("dpo", TINY, LORA),
    "reward-lora": ("reward", TINY, LORA),
    "reward-t5-lora": ("reward", TINY_T5, {"lora": {"rank": 4, "alpha": 8}}),
}
TOUR = ("bmtrain3", "deepspeed3", "ddp")
OTHER_TOUR = ("tp", "deepspeed2", "bmtrain2", "fsdp")


def made(tmp_path, name, **changes):
    """The job, and the same starting model made with transformers and peft."""
    task, config, section = JOBS[name]
    job = Job(tmp_path, task, config, model=section, **changes)
    return job, starting_model(job, section, has_head=task == "reward" and config is not TINY_T5)


def starting_model(job, section, has_head=False):
    kind, more = (transformers.AutoModelForSequenceClassification, {"num_labels": 1}) if has_head else (job.kind, {})
    model = kind.from_pretrained(job.start, **more)
    if "lora" in section:
        whole = [*section["lora"].get("train_in_full", []), *["score"] * has_head]
        lora = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", modules_to_save=whole)
        model = peft.get_peft_model(model, lora).get_base_model()
    # Only what starts at random is taken from the product.
    ours = Blueprint(task_of(job.values), Registry().hook, continued=False)
    for key, parameter in model.named_parameters():
        if "lora_A" in key or "score" in key:
            own = "score.weight" if "score" in key else key
            parameter.data = ours.read(own, "weight", Box.whole(tuple(parameter.shape))).view(parameter.shape).clone()
    return model


def cases():
    for name in JOBS:
        slow = pytest.mark.exhaustive
        yield pytest.param(name, TOUR, id=name, marks=[slow] * (name in ("reward", "reward-lora", "reward-t5-lora")))
        yield pytest.param(name, OTHER_TOUR, id=f"{name}:other-layouts", marks=slow)
    yield pytest.param("reward-t5", ("tp",), id="reward-t5:tp")


@pytest.mark.parametrize(("name", "tour"), list(cases()))
def test_a_run_across_engines_equals_a_plain_loop(tmp_path, name, tour):
    job, model = made(tmp_path, name)
    for number, layout in enumerate(tour, 1):
        found = job.fit(2, stop_at=8 * number // len(tour), **layout_keys(layout))
    job.assert_equals_plain_loop(model, found)
    assert_export_equals(job, name, model)


def assert_export_equals(job, name, model):
    with torch.no_grad():
        if job.task == "reward":
            expected = [[job.score(model, None, row, side) for side in ("chosen", "rejected")] for row in ROWS[:5]]
            ours, theirs = torch.tensor(score_pairs(job.run / "model", ROWS[:5], batch_size=3)), torch.tensor(expected)
        else:
            kind = peft.AutoPeftModelForCausalLM if "lora" in name else transformers.AutoModelForCausalLM
            ours, theirs = (one(ids_of("#3# why")).logits for one in (kind.from_pretrained(job.run / "model"), model))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "precision"), [("sft-lora", "fp16"), ("dpo-lora", "bf16"), ("dpo", "bf16")])
def test_half_precision_with_frozen_weights(tmp_path, name, precision):
    job, model = made(tmp_path, name, train={"precision": precision, "loss_scale": 64})
    for number, layout in enumerate((*TOUR, "fsdp"), 1):
        found = job.fit(2, stop_at=2 * number, **layout_keys(layout))
    job.assert_equals_plain_loop(model, found, precision)


@pytest.mark.exhaustive
def test_t5_on_two_by_two_ranks(tmp_path):
    job, model = made(tmp_path, "reward-t5")
    job.assert_equals_plain_loop(model, job.fit(4, **layout_keys("fsdp+tp")))


@pytest.mark.exhaustive
def test_each_rank_opens_a_dataset(tmp_path):
    datasets = pytest.importorskip("datasets")
    job, model = made(tmp_path, "sft", data={"train": f"hf:{tmp_path}/saved:train"})
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk(tmp_path / "saved")
    job.assert_equals_plain_loop(model, job.fit(2, env="deepspeed"))
