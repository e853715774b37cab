"""Ten of Axolotl's example configs and ten of LLaMA-Factory's, through `trainer convert` and `trainer plan`."""

import json
from pathlib import Path

import pytest
import yaml
from transformers import AutoConfig, AutoModelForCausalLM

from tests.harness.runs import TINY, shared_file
from trainer_core import Recipe
from trainer_core.cli import main

CONVERTED = {
    "axolotl/examples/llama-3/fft-8b.yaml": {"task": "sft", "train.global_batch": 16, "data.split": "95,5"},
    "axolotl/examples/llama-3/lora-1b.yml": {"model.lora.rank": 16, "eval.every": "0.25 epochs", "data.pack": True},
    "axolotl/examples/llama-3/instruct-lora-8b.yml": {"model.lora.alpha": 16, "data.pack": False},
    "axolotl/examples/llama-3/qlora-fsdp-70b.yaml": {"model.quantize": "nf4", "backends.pytorch.strategy": "fsdp"},
    "axolotl/examples/llama-3/instruct-dpo-lora-8b.yml": {"task": "dpo", "data.fields.messages": "conversation"},
    "axolotl/examples/qwen2/adamw-pretrain-fsdp2.yaml": {"task": "pretrain", "train.steps": 305},
    "axolotl/examples/gpt-oss/gpt-oss-20b-fft-deepspeed-zero3.yaml": {"backends.deepspeed.zero_stage": 3},
    "axolotl/examples/llama-3/qlora-1b-kto.yaml": {"tasks.kto.desirable_weight": 0.2, "train.global_batch": 2},
    "llama_factory/examples/train_lora/qwen3_lora_kto.yaml": {"tasks.kto.group": 2, "train.global_batch": 8},
    "llama_factory/examples/train_full/qwen3_full_sft.yaml": {"env": "deepspeed", "train.global_batch": 4},
    "llama_factory/examples/train_lora/qwen3_lora_sft.yaml": {"model.lora.rank": 8, "model.lora.alpha": 16},
    "llama_factory/examples/train_lora/qwen3_lora_dpo.yaml": {"task": "dpo", "optimizer.lr": 5e-6},
    "llama_factory/examples/train_lora/qwen3_lora_reward.yaml": {"task": "reward"},
    "llama_factory/examples/train_lora/qwen3_lora_pretrain.yaml": {"task": "pretrain", "train.epochs": 3},
    "llama_factory/examples/train_qlora/qwen3_lora_sft_otfq.yaml": {"model.quantize": "nf4"},
    "llama_factory/examples/extras/fsdp_qlora/llama3_lora_sft.yaml": {"model.quantize": "nf4"},
}
REFUSED = {
    "axolotl/examples/qwen3/reward-model.yaml": "center_rewards_coefficient: a recipe has no loss term",
    "llama_factory/examples/extras/galore/llama3_full_sft.yaml": "use_galore: a recipe has no GaLore",
}


def rows_in_place_of_the_hubs(values):
    rows = json.loads(shared_file("data/alpaca_style.json").read_text())
    for row in (row for row in rows if len(str(row)) < 300):  # as bytes, they fit the shortest sequence_len
        question, answer = (
            {"role": "user", "content": row["instruction"]},
            {"role": "assistant", "content": row["output"]},
        )
        if values["task"] == "pretrain":
            yield {"text": row["output"] * 4}
        elif values["task"] == "kto":
            yield {"prompt": row["instruction"], "completion": row["output"], "label": len(row["output"]) % 2 == 0}
        elif values["task"] == "dpo":
            yield {"conversation": [question], "chosen": answer, "rejected": answer | {"content": "No."}}
        else:
            yield row if "data.transform" in values else {"messages": [question, answer]}


@pytest.mark.parametrize("name", CONVERTED)
def test_it_converts_and_plans_with_a_tiny_model(name, convert, capsys):
    values, _ = convert(shared_file(f"data/configs/{name}"), "--ranks", "2")
    assert {key: values[key] for key in CONVERTED[name]} == CONVERTED[name]
    config = TINY | {"max_position_embeddings": 8192}
    changes = ["model.tokenizer=bytes", "model.trust_remote_code=false"]
    if "model.path" in values:
        AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)).save_pretrained("tiny")
        changes += ["model.path=tiny"]
    else:
        changes += [f"model.config={json.dumps(config)}"]
    changes += ["model.chat_template=plain"] * (values["task"] != "pretrain")
    if end := values.get("model.special_tokens.eos_token"):
        changes += [f"model.add_tokens={end}"]  # which the real tokenizer has
    if name.startswith("axolotl"):
        Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows_in_place_of_the_hubs(values)))
        changes += ["data.train=rows.jsonl"]
    capsys.readouterr()  # saving a model imports DeepSpeed, which prints
    assert main(["plan", "ours.yaml", *changes, "--nproc", "2", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["steps"] > 0
    assert (plan["trained_parameters"] < plan["parameters"]) == bool(Recipe.load("ours.yaml", changes).model.lora)


@pytest.mark.parametrize(
    ("name", "max_pixels"),
    [
        ("axolotl/examples/llama-3-vision/lora-11b.yaml", 2**26),
        ("llama_factory/examples/train_lora/qwen3vl_lora_sft.yaml", 262144),
    ],
)
def test_a_config_for_images_converts(name, max_pixels, convert):
    values, _ = convert(shared_file(f"data/configs/{name}"))
    assert (values["model.vision.max_pixels"], values["model.vision.train"]) == (max_pixels, False)


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_for_what_we_lack(name, capsys):
    assert main(["convert", str(shared_file(f"data/configs/{name}"))]) == 2
    printed = capsys.readouterr()
    assert REFUSED[name] in printed.err and not printed.out


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CONVERTED)
def test_no_key_goes_in_silence(name, convert, capsys, monkeypatch, tmp_path):
    """Without any one of its keys the output is another, unless that key only restates a default."""
    file = shared_file(f"data/configs/{name}")
    monkeypatch.chdir(shared_file(f"data/configs/{name.partition('/')[0]}"))
    config = {key: value for key, value in yaml.safe_load(file.read_text()).items() if value}

    def output(values):
        (tmp_path / "theirs.yaml").write_text(yaml.safe_dump(values))
        main(["convert", str(tmp_path / "theirs.yaml")])
        return capsys.readouterr()

    whole = output(config)
    idle = {key: config[key] for key in config if output({k: v for k, v in config.items() if k != key}) == whole}
    defaults = {
        "lr_scheduler": "cosine",
        "bf16": "auto",
        "finetuning_type": "lora",
        "stage": "sft",
        "lora_target": "all",
    }
    defaults |= {
        "report_to": "none",
        "pref_loss": "sigmoid",
        "quantization_method": "bnb",
        "optimizer": "adamw_torch_fused",
    }
    defaults |= {"gradient_accumulation_steps": 1, "micro_batch_size": 1, "fsdp": ["full_shard", "auto_wrap"]}
    assert idle.pop("model_type", "ForCausalLM").endswith("ForCausalLM")
    assert idle.items() <= defaults.items()
