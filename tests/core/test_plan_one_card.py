"""`trainer plan` for large models on one card of 24 GiB."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from trainer_core.cli import main

GIB = 2**30
QWEN3_30B = {"model_type": "qwen3_moe", "hidden_size": 2048, "num_hidden_layers": 48, "vocab_size": 151936}
QWEN3_30B |= {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "intermediate_size": 6144}
QWEN3_30B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
LLAMA_8B = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
SMALL = LLAMA_8B | {"hidden_size": 8192, "intermediate_size": 32768, "num_hidden_layers": 2, "vocab_size": 512}


def recipe_for(folder, config, seq_len, **model):
    """Its weights are real names and shapes, over one hole in a sparse file. Its data is absent, so rows are full."""
    config = AutoConfig.for_model(**config, max_position_embeddings=2**17)
    config.save_pretrained(folder / "start")
    with torch.device("meta"):
        weights = AutoModelForCausalLM.from_config(config).state_dict()
    header = {
        name: {"dtype": "BF16", "shape": one.shape, "data_offsets": [0, 2 * one.numel()]}
        for name, one in weights.items()
    }
    with (folder / "start/model.safetensors").open("wb") as file:
        file.write(len(text := json.dumps(header).encode()).to_bytes(8, "little") + text)
        file.truncate(2 * GIB)
    values = {"task": "sft", "model": {"path": str(folder / "start"), "tokenizer": "bytes", **model}}
    values |= {"data": {"train": str(folder / "later.jsonl"), "seq_len": seq_len}, "run_dir": str(folder / "run")}
    (file := folder / "recipe.yaml").write_text(json.dumps(values | {"train": {"steps": 9, "micro_batch": 1}}))
    return str(file)


@pytest.fixture
def planned(capsys):
    def plan(recipe, memory, *words):
        capsys.readouterr()
        assert main(["plan", recipe, *words, f"--device-memory={memory}", "--json"]) == 0
        found = json.loads(capsys.readouterr().out)
        assert found["activations_guessed_because"] is None
        return found

    return plan


def test_qwen3_30b_fits_with_its_experts_in_four_bits(tmp_path, planned):
    model = {"quantize": "nf4", "lora": {"targets": ["self_attn"]}, "activation_checkpointing": True}
    plan = planned(recipe_for(tmp_path, QWEN3_30B, 2048, **model), "24G")
    assert 30.5e9 < plan["parameters"] < 30.6e9 and plan["recommended"]["bytes"] == plan["memory"]
    assert 29.9e9 * 4.5 / 8 < plan["memory"] < 24 * GIB


def test_an_8b_fits_80000_tokens_with_its_activations_offloaded(tmp_path, planned):
    model = {"quantize": "nf4", "lora": {"rank": 32}, "offload_activations": True}
    plan = planned(recipe_for(tmp_path, LLAMA_8B, 80_000, **model), "24G")
    assert plan["recommended"]["bytes"] == plan["memory"] < 24 * GIB
    assert plan["host_memory"] == 80_000 * 32 * 4096 * 2


@pytest.mark.parametrize(
    ("seq_len", "model", "memory", "named"),
    [
        (16384, {"quantize": "nf4", "lora": {}}, "11G", {"model.offload_activations"}),
        pytest.param(512, {}, "8G", {"model.lora"}, marks=pytest.mark.exhaustive),  # in 11G, ZeRO-3 with offload fits
        (512, {"lora": {}}, "5G", {"model.quantize"}),
    ],
)
def test_it_names_the_least_costly_keys_that_fit(tmp_path, planned, seq_len, model, memory, named):
    recipe = recipe_for(tmp_path, SMALL, seq_len, **model)
    plan = planned(recipe, memory)
    assert plan["memory"] > plan["device_memory"]
    keys = {word.partition("=")[0] for word in plan["arguments"]}
    assert keys & {"model.offload_activations", "optimizer.name", "model.lora", "model.quantize"} == named
    expected = plan["recommended"] or plan["saving"]["estimate"]
    assert planned(recipe, memory, *plan["arguments"][2:], *plan["arguments"][:2])["memory"] == expected["bytes"]
    assert expected["bytes"] < 0.9 * plan["device_memory"]


def test_other_layouts_keep_the_recipes_tuning_and_are_listed_only_if_it_allows_them(tmp_path, planned):
    recipe, zero = recipe_for(tmp_path, SMALL, 512), "backends.deepspeed.config.zero_optimization"
    tuning = f"{zero}.reduce_bucket_size=2000000000", f"{zero}.stage=3", "backends.deepspeed.zero_stage=3"
    listed = [one for one in planned(recipe, "11G", *tuning)["layouts"] if one["env"] == "deepspeed"]
    assert [one["options"] for one in listed] == [{"zero_stage": 3}, {"zero_stage": 3, "offload": True}]
    chosen = planned(recipe, "11G", *tuning, "backends.deepspeed.offload=true", "--env=deepspeed")
    assert listed[1]["bytes"] == chosen["memory"] and not listed[1]["fits"]


def test_it_offers_8_bit_adamw_beside_an_update_on_the_cpu(tmp_path, capsys):
    recipe = recipe_for(tmp_path, SMALL, 512)
    assert main(["plan", recipe, "--device-memory=30G"]) == 0
    printed = capsys.readouterr().out.splitlines()
    assert "offload=true" in printed[-1] and "adamw_8bit" not in printed[-1]
    words = next(line for line in printed if "optimizer.name=adamw_8bit" in line).partition("CPU: ")[2].split()
    assert main(["plan", recipe, *words, "--device-memory=30G"]) == 0
    assert capsys.readouterr().out.endswith("the recipe as written\n")
