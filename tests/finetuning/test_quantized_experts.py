"""Fused experts in four bits, against the same model with those weights expanded by bitsandbytes."""

import json

import peft
import pytest
import torch
from torch import nn

from tests.core.test_exact import assert_a_tour_equals_one_rank
from tests.finetuning.support import Job, ids_of, round_to_nf4, task_of
from tests.harness.families import FAMILIES
from tests.harness.layouts import layout_keys
from tests.harness.runs import merged, records
from trainer_core import api
from trainer_core.cli import main
from trainer_core.model.adapters import nf4_experts
from trainer_core.model.fused import fused_tensors
from trainer_core.model.quiet import import_bitsandbytes
from trainer_core.plugins.registry import Registry
from trainer_core.startup.blueprint import Blueprint
from trainer_core.startup.loading import load_whole

# An expert's down_proj has seven and a half blocks, so blocks of the whole stack would span two experts.
QWEN = FAMILIES["Qwen3 MoE"] | {"hidden_size": 40, "moe_intermediate_size": 12}
ATTENTION, EXPERTS = ["q_proj", "v_proj"], ["gate_up_proj", "down_proj"]


def expanded_by_bitsandbytes(job, with_experts=True):
    import_bitsandbytes(is_used=True)
    model = job.kind.from_pretrained(job.start).train()
    for weight in model.parameters():
        weight.data = weight.data.clone()  # in the mapped file they are not aligned, which changes a product's rounding
    linear = [one.weight for one in model.modules() if type(one) is nn.Linear and one is not model.lm_head]
    stacks = [one for name, one in model.named_parameters() if one.ndim == 3 and "experts" in name and with_experts]
    for matrix in (*(one.data for one in linear), *(expert for stack in stacks for expert in stack.data)):
        round_to_nf4(matrix)
    return model


def adapted(job, on_experts):
    """Makes the job start from the adapter of the peft model that is returned."""
    torch.manual_seed(1)
    settings = peft.LoraConfig(r=4, target_modules=ATTENTION, target_parameters=EXPERTS if on_experts else None)
    model = peft.get_peft_model(expanded_by_bitsandbytes(job), settings)
    model.save_pretrained(job.folder / "adapter")
    job.values["model"] |= {"quantize": "nf4", "lora": {"adapter": str(job.folder / "adapter")}}
    return model


def built(values):
    blueprint = Blueprint(task_of(values), Registry().hook, continued=False)
    return load_whole(blueprint, blueprint, "cpu", torch.float32).eval()


@pytest.mark.parametrize(
    ("on_experts", "tour"),
    [
        (True, [("bmtrain3", 2), ("deepspeed3", 2), ("ep", 2), ("ddp", 1)]),
        pytest.param(False, [("fsdp", 3), ("deepspeed2", 2), ("bmtrain2", 3), ("ep", 2)], marks=pytest.mark.exhaustive),
    ],
)
def test_a_run_across_engines_and_its_exports_equal_the_expanded_model(tmp_path, on_experts, tour):
    job = Job(tmp_path, "sft", QWEN)
    model = adapted(job, on_experts)
    for number, (layout, ranks) in enumerate(tour, 1):
        found = job.fit(ranks, stop_at=2 * number, **layout_keys(layout))
    job.assert_equals_plain_loop(model, found)
    for name, flag in (("merged", "--merge"), ("apart", "--no-merge")):
        assert main(["export", str(job.run), flag, "--output", str(tmp_path / name)]) == 0
    ids = ids_of("#3# why so")
    for exported in (job.kind.from_pretrained(tmp_path / "merged"), api.load_exported(tmp_path / "apart")):
        torch.testing.assert_close(exported(ids).logits, model(ids).logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["Qwen3 MoE", "Mixtral", "gpt-oss", "GLM-4.5", "Gemma 4 MoE"])
def test_each_family_has_the_bits_of_its_expanded_model_in_a_seventh_of_the_bytes(tmp_path, family):
    job = Job(tmp_path, "sft", FAMILIES[family], model={"quantize": "nf4", "lora": {}})
    ours, theirs = built(job.values), expanded_by_bitsandbytes(job).eval()
    with torch.no_grad():
        for ids in (ids_of("#3# why so"), ids_of("")):
            assert torch.equal(ours(ids).logits, theirs(ids).logits)
    held, whole = (sum(one.nbytes for one in model.parameters() if one.ndim == 3) for model in (ours, theirs))
    assert held == whole * 4.5 / 32
    plain = built(merged(job.values, {"model": {"quantize": None}}))
    assert parts_of_adapters(ours) == parts_of_adapters(plain) != []


def parts_of_adapters(model):
    return [parts for tensor, parts in fused_tensors(model).items() if tensor.requires_grad]


def test_decoding_expands_only_the_experts_in_use(tmp_path, monkeypatch):
    job = Job(tmp_path, "sft", QWEN)
    theirs = adapted(job, on_experts=True).eval()
    for name, weight in theirs.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(weight, std=0.1)
    theirs.save_pretrained(tmp_path / "adapter")
    ours, counts, expanded = built(job.values), [], nf4_experts.expanded
    monkeypatch.setattr(nf4_experts, "expanded", lambda one, *more: counts.append(len(one)) or expanded(one, *more))
    with torch.no_grad():
        torch.testing.assert_close(ours(ids_of("aa")).logits, theirs(ids_of("aa")).logits, atol=1e-5, rtol=0)
    assert set(counts) == {3 * 2}  # three tokens each choose two of the twelve


def test_it_is_exact(tmp_path):
    model = {"quantize": "nf4", "lora": {"rank": 2}}
    job = Job(tmp_path, "sft", FAMILIES["Qwen3 MoE"], model=model, train={"precision": "bf16"})
    assert_a_tour_equals_one_rank(job, [("bmtrain3", 2), ("fsdp", 3)], 1)


def test_an_adapter_keeps_the_unquantised_experts_that_it_was_trained_with(tmp_path):
    model = {"quantize": "nf4", "quantize_experts": False, "lora": {"targets": ATTENTION}}
    job = Job(tmp_path, "sft", QWEN, model=model, train={"steps": 2})
    job.fit()
    assert main(["export", str(job.run), "--no-merge", "--output", str(tmp_path / "apart")]) == 0
    assert "experts" not in str(json.loads((tmp_path / "apart/base_in_nf4.json").read_text()))
    job.values["model"] = {"path": str(job.start), "tokenizer": "bytes", "lora": {"adapter": str(tmp_path / "apart")}}
    job.fit(run_dir=str(tmp_path / "next"), train={"steps": 1}, eval={"at_start": True})
    assert records(tmp_path / "next", "eval")[0]["loss"] == pytest.approx(
        records(job.run, "eval")[-1]["loss"], abs=1e-6
    )
