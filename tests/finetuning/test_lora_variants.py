"""DoRA, rank-stabilised LoRA and adapters on fused experts, against peft."""

import peft
import pytest
import torch
from transformers import BitsAndBytesConfig

from tests.finetuning.support import Job, ids_of
from tests.finetuning.test_families import assert_same_logits, toured
from tests.harness.families import FAMILIES
from tests.harness.layouts import layout_keys
from tests.harness.runs import TINY
from trainer_core import UserError
from trainer_core.cli import main
from trainer_core.conformance.reference import bits_of

WIDE = TINY | {"hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.1}
GPT2 = {"model_type": "gpt2", "vocab_size": 257, "n_embd": 32, "n_layer": 1, "n_head": 2}
GPT2 |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
ALONE, MORE = [("ddp", 1)], pytest.mark.exhaustive
ENGINES = [("fsdp", 2), ("bmtrain3", 2), ("deepspeed3", 2)]


@pytest.mark.parametrize(
    ("task", "config", "quantize", "tour"),
    [
        pytest.param("dpo", WIDE, None, ALONE, marks=MORE),
        ("sft", WIDE, "nf4", ALONE),
        ("sft", GPT2, None, ALONE),
        pytest.param("dpo", WIDE, "nf4", ENGINES, marks=MORE),
    ],
)
def test_rank_stabilised_dora_equals_pefts(tmp_path, task, config, quantize, tour):
    lora = {"rank": 4, "alpha": 4, "dora": True, "rslora": True}
    job = Job(tmp_path, task, config, model={"lora": lora, "quantize": quantize}, train={"steps": 4})
    job.fit(run_dir=str(tmp_path / "fresh"), train={"steps": 1}, optimizer={"lr": 1e-30})
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)

    def base():
        return job.kind.from_pretrained(job.start, **{"quantization_config": four_bits} if quantize else {}).train()

    model = peft.PeftModel.from_pretrained(base(), tmp_path / "fresh/model", is_trainable=True).train()
    assert model.peft_config["default"].use_dora and model.peft_config["default"].use_rslora
    torch.testing.assert_close(model(ids_of("why")).logits, base()(ids_of("why")).logits, atol=1e-4, rtol=0)
    job.assert_equals_plain_loop(model, toured(job, tour))
    assert main(["export", str(job.run), "--merge", "--output", str(tmp_path / "merged")]) == 0
    assert_same_logits(job.kind.from_pretrained(tmp_path / "merged"), model)
    again = {"lora": {"adapter": str(job.run / "model")}}
    job.fit(run_dir=str(tmp_path / "again"), model=again, train={"steps": 1}, optimizer={"lr": 1e-30})
    assert_same_logits(peft.PeftModel.from_pretrained(base(), tmp_path / "again/model").train(), model)


@pytest.mark.parametrize("tour", [ALONE, pytest.param(ENGINES, marks=MORE)])
def test_dpo_goes_on_from_pefts_adapter_on_experts(tmp_path, tour):
    job = Job(tmp_path, "dpo", FAMILIES["Mixtral"], train={"steps": 4})
    settings = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    config = peft.LoraConfig(r=2, lora_alpha=1, init_lora_weights=False, **settings)
    model = peft.get_peft_model(job.kind.from_pretrained(job.start), config)
    model.save_pretrained(tmp_path / "adapter")
    job.values["model"]["lora"] = {"adapter": str(tmp_path / "adapter")}
    job.assert_equals_plain_loop(model, toured(job, tour))


@MORE
def test_adapters_on_experts_are_exact_in_half_precision(tmp_path):
    train = {"exact": True, "precision": "bf16", "steps": 4}
    job = Job(tmp_path, "sft", FAMILIES["Mixtral"], model={"lora": {"rank": 8, "dropout": 0.1}}, train=train)
    job.fit(2, stop_at=2, env="bmtrain")
    assert bits_of(job.fit(3, **layout_keys("fsdp"))) == bits_of(job.fit(run_dir=str(tmp_path / "alone")))
    peft.PeftModel.from_pretrained(job.kind.from_pretrained(job.start), job.run / "model")


@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        (FAMILIES["Mixtral"], {"model": {"lora": {"dora": True, "targets": ["experts"]}}}, "no DoRA for fused experts"),
        (TINY, {"model": {"lora": {"dora": True}}, **layout_keys("tp")}, "tensor_parallel: .*lora_magnitude_vector"),
        (TINY, {"model": {"attention": "flex_attention"}}, "model.attention: flex_attention cannot train on a CPU"),
        (TINY, {"model": {"attention": "flash_attention_3"}}, "model.attention: "),
        (
            FAMILIES["Gemma 3"],
            {"model": {"config": {"text_config": {"slidingwindow": 4}}}},
            "text_config.slidingwindow",
        ),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, config, changes, message):
    with pytest.raises(UserError, match=message):
        Job(tmp_path, "sft", config).fit(2, **changes)
