"""Published files that differ from the model in memory: experts one by one, and quantised weights."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, FineGrainedFP8Config, Mxfp4Config

from tests.finetuning.support import Job, ids_of, task_of
from tests.harness.families import FAMILIES
from tests.harness.runs import TINY
from trainer_core import UserError
from trainer_core.cli import main
from trainer_core.export.safetensors import Weights
from trainer_core.model.weights.slices import Box, Flat
from trainer_core.model.weights.tensor_files import StoredTensor
from trainer_core.plugins.registry import Registry
from trainer_core.startup.blueprint import Blueprint

WIDE = TINY | {"hidden_size": 64, "intermediate_size": 192, "initializer_range": 0.1}


def blueprint_of(job):
    return Blueprint(task_of(job.values), Registry().hook, continued=False)


def assert_reads_as(job, model):
    blueprint = blueprint_of(job)
    for name, weight in model.named_parameters():
        ends = 0, weight.numel() // 3 + 1, weight.numel()
        parts = [blueprint.read(name, "weight", Flat(*ends[at : at + 2])).float() for at in (0, 1)]
        assert torch.equal(torch.cat(parts), weight.flatten().float()), name


def rewrite(job, tensors, **settings):
    save_file(tensors, job.start / "model.safetensors", {"format": "pt"})
    config = json.loads((job.start / "config.json").read_text())
    (job.start / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def test_a_rank_reads_only_its_own_experts(tmp_path, monkeypatch):
    job, counts, read = Job(tmp_path, "sft", FAMILIES["Qwen3 MoE"]), [], StoredTensor.read
    name = "model.layers.1.mlp.experts.gate_up_proj"
    expected = job.kind.from_pretrained(job.start).get_parameter(name)[9:]
    monkeypatch.setattr(StoredTensor, "read", lambda self, at, count: counts.append(count) or read(self, at, count))
    found = blueprint_of(job).read(name, "weight", Box((9, 0, 0), tuple(expected.shape)))
    assert torch.equal(found, expected.flatten()) and sum(counts) == expected.numel()


def test_experts_are_exported_a_file_at_a_time(tmp_path, monkeypatch):
    job, held, read = Job(tmp_path, "sft", FAMILIES["Mixtral"], train={"steps": 1}), [], Weights.read
    job.fit()

    def noting(self, name, dtype):
        held.append(len(list(tmp_path.glob(".*/model-*.safetensors"))))
        return read(self, name, dtype)

    monkeypatch.setattr(Weights, "read", noting)
    assert main(["export", str(job.run), "--output", str(tmp_path / "out"), "--shard-size", "40KB"]) == 0
    assert max(map(held.count, held)) <= 8 < len(held) / 2
    exported, finished = (job.kind.from_pretrained(path).state_dict() for path in (tmp_path / "out", job.run / "model"))
    torch.testing.assert_close(exported, finished, rtol=0, atol=0)


def test_fp8_is_expanded_as_transformers_expands_it(tmp_path):
    job, tensors = Job(tmp_path, "sft", FAMILIES["Qwen3 MoE"], train={"steps": 1}), {}
    for name, weight in load_file(job.start / "model.safetensors").items():
        if "_proj" in name:
            tensors[f"{name}_scale_inv"] = torch.rand(weight.shape[0] // 8, weight.shape[1] // 16) / 100
            weight = (weight * 500).to(torch.float8_e4m3fn)
        tensors[name] = weight
    rewrite(job, tensors, quant_method="fp8", weight_block_size=[8, 16], activation_scheme="dynamic")
    settings = FineGrainedFP8Config(dequantize=True)
    assert_reads_as(job, job.kind.from_pretrained(job.start, quantization_config=settings, dtype=torch.float32))
    job.fit()
    assert "quantization_config" not in (job.run / "model/config.json").read_text()
    del tensors["model.layers.0.self_attn.q_proj.weight_scale_inv"]
    rewrite(job, tensors, quant_method="fp8", weight_block_size=[8, 16])
    with pytest.raises(UserError, match=r"q_proj\.weight in .* is in fp8, with no scale"):
        blueprint_of(job)


def test_mxfp4_is_expanded_as_transformers_expands_it(tmp_path):
    job, tensors = Job(tmp_path, "sft", FAMILIES["gpt-oss"]), {}
    for name, weight in load_file(job.start / "model.safetensors").items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            groups = weight.shape[0], weight.shape[2], weight.shape[1] // 32
            tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(118, 124, groups, dtype=torch.uint8)
        else:
            tensors[name] = weight
    rewrite(job, tensors, quant_method="mxfp4")
    settings = Mxfp4Config(dequantize=True)
    assert_reads_as(job, job.kind.from_pretrained(job.start, quantization_config=settings, dtype=torch.float32))


def test_nf4_loads_as_it_is(tmp_path):
    job = Job(tmp_path, "sft", WIDE, train={"steps": 3})
    keys = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": torch.float32}
    settings = BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=["lm_head", "down_proj"], **keys)
    AutoModelForCausalLM.from_pretrained(job.start, quantization_config=settings).save_pretrained(tmp_path / "nf4")
    shutil.rmtree(job.start)
    (tmp_path / "nf4").rename(job.start)
    with pytest.raises(UserError, match=r"model\.path: its weights are in nf4 .* add model\.lora"):
        job.fit()
    base = AutoModelForCausalLM.from_pretrained(job.start).train()
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=32, target_modules="all-linear"))
    model.save_pretrained(tmp_path / "adapter")
    job.values["model"]["lora"] = {"adapter": str(tmp_path / "adapter")}
    assert len(blueprint_of(job).quantized) == 12
    job.assert_equals_plain_loop(model, job.fit())
    assert main(["export", str(job.run), "--merge", "--output", str(tmp_path / "merged")]) == 0
    merged, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), ids_of("#3# why so")
    torch.testing.assert_close(merged(ids).logits, model(ids).logits, atol=1e-3, rtol=0)


def test_another_quantisation_is_refused_by_name(tmp_path):
    job = Job(tmp_path, "sft")
    rewrite(job, load_file(job.start / "model.safetensors"), quant_method="awq")
    with pytest.raises(UserError, match=r"model\.path: its weights are quantised with awq"):
        job.fit()
