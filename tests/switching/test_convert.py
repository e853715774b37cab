"""`trainer convert`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from tests.harness.runs import records, shared_file
from trainer_core import EnvTrainer, Recipe, UserError
from trainer_core.cli import main


@pytest.mark.parametrize(
    ("name", "expected", "dropped"),
    [
        (
            "flagai_llama_pretrain",
            {"task": "pretrain", "train.global_batch": 2, "train.loss_scale": 1, "schedule.warmup": "1%"},
            "save_optim save_rng",
        ),
        (
            "flagai_chat_lora",
            {"task": "sft", "train.global_batch": 8, "schedule.warmup": 200, "data.train": "data/convo_samples.jsonl"}
            | {"model.lora.alpha": 32, "model.lora.targets": ["q_proj", "v_proj"], "optimizer.lr": 4e-5},
            "warm_up bmt_pre_load save_optim save_rng enable_flash_attn_models",
        ),
        (
            "mistral_finetune_7B",
            {"task": "sft", "train.steps": 300, "model.lora.alpha": 128, "data.seq_len": 32768, "optimizer.lr": 6e-5},
            "wandb.offline wandb.project wandb.run_name save_adapters",
        ),
    ],
)
def test_real_configs_convert_and_train_once_their_paths_are_filled_in(name, expected, dropped, convert, tiny):
    values, left = convert(shared_file(f"data/configs/{name}.yaml"), "--ranks", "2")
    assert ({key: values[key] for key in expected}, left) == (expected, dropped.split())
    with pytest.raises(UserError, match=r"model\.path"):
        Recipe.load("ours.yaml")
    settings = json.loads((tiny.folder / "start" / "config.json").read_text()) | {"max_position_embeddings": 32768}
    (tiny.folder / "start" / "config.json").write_text(json.dumps(settings))
    chats = (
        [{"role": "user", "content": f"{n} + 1?"}, {"role": "assistant", "content": str(n + 1)}] for n in range(40)
    )
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    paths = ["model.path=start", "model.tokenizer=bytes", "train.compile=false"]
    paths += (
        ["data.train=corpus"]
        if values["task"] == "pretrain"
        else ["data.train=chats.jsonl", "model.chat_template=plain"]
    )
    EnvTrainer(Recipe.load("ours.yaml", paths), nproc=1).fit(stop_at=10 if "chat" in name else 2)
    found = records("runs/ours")
    assert found and all(5 < record["loss"] < 6 and record["grad_norm"] > 0 for record in found)
    if name.startswith("mistral"):
        optimizer = torch.optim.SGD([torch.zeros(1)])
        torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=6e-5, total_steps=300, pct_start=0.05)
        assert found[0]["lr"] == pytest.approx(optimizer.param_groups[0]["lr"])


def test_flagai_sizes_become_global_and_intervals_become_steps(convert):
    config = "batch_size: 3\nnum_gpus: 4\ngradient_accumulation_steps: 5\n---\nsave_interval: 100\nwarm_up_iters: 12\n"
    config += "lr: 1e-4\nbmt_loss_scale: 1000\nwandb_key: hush\nweight_decai: 1\nenv_type: deepspeed+mpu\n"
    values, dropped = convert(config.replace("\n", "\r\n").encode("utf-16"))
    keys = ("train.global_batch", "train.micro_batch", "checkpoint.every", "schedule.warmup", "optimizer.lr", "env")
    assert [values[key] for key in keys] == [60, 3, 20, 3, 1e-4, "deepspeed"]
    assert set(dropped) == {"bmt_loss_scale", "deepspeed_config", "num_gpus", "wandb_key", "weight_decai"}
    assert "hush" not in Path("ours.yaml").read_text()
    assert "did you mean weight_decay?" in Path("ours.yaml").read_text()


def test_mistral_sources_and_trackers(convert):
    config = {
        "model_id_or_path": "my models/7B #2",
        "data": {"instruct_data": "a/x.jsonl:2., b/x.jsonl", "data": "web:0.5", "shuffle": True},
        "num_microbatches": 4,
        "lora": {"enable": False},
        "wandb": {"project": "tuning", "key": "hush"},
        "mlflow": {"tracking_uri": "https://me:hush@localhost"},
    }
    _, dropped = convert(yaml.safe_dump(config), "--ranks", "8")
    recipe = Recipe.load("ours.yaml")
    assert [(*one.path, one.weight) for one in recipe.data.train] == [("a/x.jsonl", 2), ("b/x.jsonl", 1), ("web", 0.5)]
    assert (recipe.train.global_batch, recipe.model.lora, recipe.model.path) == (32, None, "my models/7B #2")
    assert recipe.observers["wandb"]["project"] == "tuning"
    assert {"wandb.key", "data.shuffle"} <= set(dropped)
    assert "hush" not in Path("ours.yaml").read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 1e-4\nbatch_size: 0\n", "theirs.yaml:2: batch_size: should be greater than or equal to 1"),
        ("optim:\n  lr: fast\n", "theirs.yaml:2: optim.lr: should be a valid number"),
        ("max_steps: 1\ndata:\n  data: a:b\n", "theirs.yaml:3: data.data: cannot read 'a:b'"),
        ("lr: [1\n", "theirs.yaml:2: not valid YAML"),
        ("", "has no key of Axolotl's, LLaMA-Factory's, FlagAI's or mistral-finetune's"),
        ("task: sft\nmodel: {}\n", "is a recipe already"),
    ],
)
def test_a_bad_config_is_refused_by_line(text, message, tmp_path, capsys):
    (tmp_path / "theirs.yaml").write_text(text)
    assert main(["convert", str(tmp_path / "theirs.yaml")]) == 2
    assert message in capsys.readouterr().err


def test_mistrals_dropped_keys_are_listed_in_a_fixed_order(convert):
    lora = "{enable: false, rank: 4, scaling: 2, dropout: 0}"
    _, dropped = convert(f"model_id_or_path: m\nlora: {lora}\nsave_adapters: true\nckpt_only_lora: true\n")
    assert dropped == ["lora.dropout", "lora.rank", "lora.scaling", "ckpt_only_lora", "save_adapters"]


def test_converting_needs_no_torch(tmp_path):
    (tmp_path / "theirs.yaml").write_text("batch_size: 2\n")
    code = "import sys; from trainer_core.cli import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, "convert", tmp_path / "theirs.yaml"], check=True, capture_output=True)
