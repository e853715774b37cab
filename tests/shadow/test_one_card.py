"""Offloaded activations, and the plan's estimates, on one stand-in for a GPU."""

import pytest

from tests.core.test_exact import DROPPING, weights_of
from tests.finetuning.support import Job, write_rows
from tests.harness.families import FAMILIES
from tests.harness.layouts import layout_keys
from tests.harness.runs import TINY, merged, records
from tests.harness.shadow.memory import peak_of_steps, scale_down
from tests.harness.shadow.ranks import Ranks
from trainer_core import Recipe
from trainer_core.estimate import planner
from trainer_core.plugins.backend import Layout
from trainer_core.plugins.registry import Registry

OFFLOAD, RECOMPUTE = {"offload_activations": True}, {"activation_checkpointing": True}
QLORA = {"quantize": "nf4", "lora": {"rank": 2}}
ON_ATTENTION = merged(QLORA, {"lora": {"targets": ["self_attn"]}})
# Llama 3 8B and Qwen3-30B-A3B at a sixteenth of their widths, with fewer layers and experts.
DENSE = TINY | {"hidden_size": 256, "intermediate_size": 896, "num_attention_heads": 8, "vocab_size": 2048}
DENSE |= {"num_hidden_layers": 5}
SPARSE = FAMILIES["Qwen3 MoE"] | {"hidden_size": 128, "head_dim": 32, "num_attention_heads": 8, "vocab_size": 2048}
SPARSE |= {"num_key_value_heads": 1, "num_hidden_layers": 4, "num_experts": 32, "moe_intermediate_size": 48}


@pytest.fixture(scope="module")
def card():
    yield (one := Ranks(1))
    one.close()


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def assert_offloading_changes_no_bit(job, layout, fit):
    """Returns what `fit` returned without offloading, and with it."""
    plain, offloaded = (job.folder / name for name in ("plain", "offloaded"))
    values = merged(job.values, layout_keys(layout))
    found = fit(values | {"run_dir": str(plain)}), fit(merged(values, {"model": OFFLOAD}) | {"run_dir": str(offloaded)})
    ours, theirs = ([(one["loss"], one["grad_norm"]) for one in records(run)] for run in (offloaded, plain))
    assert ours == theirs and weights_of(offloaded) == weights_of(plain)
    return found


@pytest.mark.parametrize(
    ("task", "config", "model", "layout"),
    [
        ("sft", DROPPING, {}, "bmtrain3"),
        ("sft", FAMILIES["Qwen3 MoE"], merged(QLORA, {"lora": {"dropout": 0.1}}), "ddp"),
        exhaustive("sft", DROPPING, {}, "deepspeed3"),
        exhaustive("dpo", DROPPING, {}, "fsdp"),
    ],
)
def test_offloading_changes_no_bit_and_adds_no_wait(card, tmp_path, task, config, model, layout):
    card.call(scale_down, 16)
    train = {"steps": 2, "precision": "bf16", "global_batch": 2}
    job = Job(tmp_path, task, config, device="cuda", model=model, train=train, eval={"max_samples": 1})
    before, after = assert_offloading_changes_no_bit(job, layout, card.fit)
    assert [one.own_waits.total() for one in after] == [one.own_waits.total() for one in before]
    assert all(now.kernels["copy_"] > then.kernels["copy_"] for now, then in zip(after, before, strict=True))


@pytest.mark.parametrize(
    ("config", "model", "seq_len", "optimizer"),
    [
        (DENSE | {"num_hidden_layers": 8}, QLORA | OFFLOAD, 768, "adamw"),
        (SPARSE, ON_ATTENTION | RECOMPUTE, 256, "adamw"),
        (DENSE, RECOMPUTE, 128, "adamw_8bit"),
        exhaustive(DENSE, QLORA | RECOMPUTE, 1024, "adamw"),
        exhaustive(DENSE, QLORA, 256, "adamw"),
        exhaustive(DENSE, OFFLOAD, 2048, "adamw_8bit"),
        exhaustive(SPARSE, ON_ATTENTION, 128, "adamw"),
        exhaustive(SPARSE, QLORA | RECOMPUTE, 128, "adamw"),
        exhaustive(SPARSE, ON_ATTENTION | OFFLOAD, 2048, "adamw"),
    ],
)
def test_the_plan_is_within_a_tenth_of_the_counted_bytes(
    card, tmp_path, monkeypatch, config, model, seq_len, optimizer
):
    assert_planned_within_a_tenth(card, tmp_path, monkeypatch, config, model, seq_len, optimizer, {})


def zero(stage, bucket=None):
    tuning = {"config": {"zero_optimization": {"reduce_bucket_size": bucket}}} if bucket else {}
    return {"env": "deepspeed", "backends": {"deepspeed": {"zero_stage": stage, **tuning}}}


@pytest.mark.parametrize(
    ("model", "seq_len", "engine"),
    [
        (QLORA, 256, layout_keys("bmtrain3")),
        (RECOMPUTE, 128, zero(2, bucket=20_000_000)),
        exhaustive(RECOMPUTE, 128, layout_keys("bmtrain2")),
        *(exhaustive(RECOMPUTE, 128, zero(stage)) for stage in (1, 2, 3)),
        *(exhaustive(QLORA, 256, zero(stage, bucket)) for stage in (1, 2, 3) for bucket in (400_000, 20_000_000)),
    ],
)
def test_the_plan_of_a_zero_engine_is_within_a_tenth_too(card, tmp_path, monkeypatch, model, seq_len, engine):
    assert_planned_within_a_tenth(card, tmp_path, monkeypatch, DENSE, model, seq_len, "adamw", engine)


def test_the_plan_counts_a_gradient_that_is_larger_than_the_bucket(card, tmp_path, monkeypatch):
    wide = DENSE | {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 2, "vocab_size": 260}
    engine = merged(zero(3, bucket=400_000), {"backends": {"deepspeed": {"offload": True}}})
    assert_planned_within_a_tenth(card, tmp_path, monkeypatch, wide, {}, 32, "adamw", engine)


def assert_planned_within_a_tenth(card, tmp_path, monkeypatch, config, model, seq_len, optimizer, engine):
    card.call(scale_down, 256)
    scale_down(256, monkeypatch)
    train = {"steps": 2, "global_batch": 1, "micro_batch": 1, "precision": "bf16"}
    keys = {"model": model, "optimizer": {"name": optimizer}, "data": {"seq_len": seq_len, "split": "100"}}
    job = Job(tmp_path, "sft", config, device="cuda", train=train, **keys | engine)
    write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt, "response": "b" * (seq_len - 2)} for prompt in "ab"])
    (counted,) = card.call(peak_of_steps, job.values)
    plan = planner.Planner(Recipe.load(job.values), Registry(), Layout("cuda", "bf16", 1, 1), 2**35).as_written()
    planned = plan.bytes - planner._OVERHEAD["cuda"]  # the stand-in has no CUDA context
    print(f"planned {planned / 2**20:.1f} MiB, counted {counted / 2**20:.1f} MiB")
    assert planned == pytest.approx(counted, rel=0.1)
