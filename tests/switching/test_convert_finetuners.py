"""`trainer convert` on Axolotl's and LLaMA-Factory's configs."""

import json
from pathlib import Path

import pytest
import torch
import yaml
from transformers import TrainingArguments, get_scheduler

from tests.harness.runs import records
from trainer_core import EnvTrainer, Recipe
from trainer_core.cli import main

AXOLOTL = {"base_model": "start", "learning_rate": 1e-3, "datasets": [{"path": "rows.jsonl", "type": "alpaca"}]}
LORA = {"adapter": "lora", "lora_r": 4, "lora_alpha": 8}
FACTORY = {"model_name_or_path": "start", "stage": "sft", "do_train": True, "dataset": "mine"}
INFO = {
    "mine": {"file_name": "rows.jsonl"},
    "own": {"file_name": "own.jsonl", "columns": {"prompt": "q", "response": "a", "system": "s"}},
    "hub": {"hf_hub_url": "a/b", "subset": "en", "formatting": "sharegpt", "columns": {"messages": "turns"}},
    "pairs": {"file_name": "rows.jsonl", "ranking": True}
    | {"columns": {"prompt": "instruction", "query": "input", "chosen": "output", "rejected": "worse"}},
    "pictures": {"file_name": "p.json", "columns": {"prompt": "q", "response": "a", "images": "pictures"}},
    "swapped": {"file_name": "s.json", "formatting": "sharegpt", "tags": {"user_tag": "gpt"}},
}
ROWS = [
    {"instruction": "Add.", "input": "1 2", "output": "3", "worse": "4"},
    {"instruction": "Greet.", "input": "", "output": "Hi", "worse": "Go"},
]
TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
TURNS += "{% if add_generation_prompt %}<assistant>{% endif %}"


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def converted(convert):
    Path("data").mkdir()
    Path("data/dataset_info.json").write_text(json.dumps(INFO))
    Path("turns.jinja").write_text(TURNS)
    for name in ("rows.jsonl", "data/rows.jsonl"):
        write_rows(name, ROWS)
    return lambda config, *flags: convert(yaml.safe_dump(config, sort_keys=False), *flags)


@pytest.fixture
def fed(converted, tiny, capsys):
    """The texts of a converted config's first step, with [ and ] around what carries loss."""

    def texts(config):
        converted(config)
        changes = ["model.tokenizer=bytes", "model.chat_template=turns.jinja", "train.global_batch=50"]
        assert main(["batch", "ours.yaml", "--step", "1", "train.epochs=1", *changes]) == 0
        rows = capsys.readouterr().out.translate({0x27E6: "[", 0x27E7: "]"}).split("\n--- row ")[1:]
        return {row.partition("---\n")[2].strip().replace("<eos>", "$").replace("<|endoftext|>", "$") for row in rows}

    return texts


def test_axolotls_prompts(fed):
    write_rows("chats.jsonl", [{"turns": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]}])
    write_rows("own.jsonl", [{"q": "Why?", "a": "So."}])
    write_rows("rows.jsonl", [*ROWS, {"instruction": "Nothing.", "output": ""}])
    own = {"field_instruction": "q", "field_output": "a", "system_prompt": "Be brief.", "system_format": "{system}\n"}
    own |= dict.fromkeys(("format", "no_input_format"), "Q: {instruction}\nA: ")
    more = [
        {"path": "chats.jsonl", "type": "chat_template", "field_messages": "turns", "roles": {"user": ["human"]}},
        {"path": "json", "data_files": "own.jsonl", "type": own},
    ]
    start, end = (
        "Below is an instruction that describes a task",
        "Write a response that appropriately completes the request.",
    )
    assert fed(AXOLOTL | {"datasets": AXOLOTL["datasets"] + more}) == {
        f"{start}, paired with an input that provides further context. {end}\n\n"
        "### Instruction:\nAdd.\n\n### Input:\n1 2\n\n### Response:\n[3$]",
        f"{start}. {end}\n\n### Instruction:\nGreet.\n\n### Response:\n[Hi$]",
        "<user>Hi$<assistant>[Yo$]",
        "Be brief.\nQ: Why?\nA: [So.$]",
    }
    assert fed(AXOLOTL | {"datasets": more[1:], "train_on_inputs": True}) == {"B[e brief.\nQ: Why?\nA: So.$]"}


@pytest.mark.parametrize(
    ("config", "kind", "row"),
    [
        ({"reward_model": True}, "bradley_terry.chat_template", {"input": "Hi", "chosen": "Yo", "rejected": "No"}),
        ({"rl": "dpo"}, "chatml.intel", {"question": "Hi", "chosen": "Yo", "rejected": "No"}),
    ],
)
def test_axolotls_pairs(config, kind, row, fed):
    write_rows("pairs.jsonl", [row | {"system": "Be brief."}])
    [text] = fed(AXOLOTL | config | {"datasets": [{"path": "pairs.jsonl", "type": kind}]})
    sides = [side.replace("[", "").replace("]", "").rstrip("$") for side in text.split("\n- - -\n")]
    assert sides == [f"<system>Be brief.$<user>Hi$<assistant>{answer}" for answer in ("Yo", "No")]


def test_llama_factorys_other_preference_losses(fed):
    config = FACTORY | {"dataset": "pairs", "stage": "dpo", "pref_loss": "simpo", "simpo_gamma": 1.5, "pref_beta": 2}
    assert len(fed(config | {"cutoff_len": 128})) == 2
    assert Recipe.load("ours.yaml").tasks["dpo"] == {"loss": "simpo", "gamma": 1.5, "beta": 2}


def test_llama_factorys_prompts(fed):
    write_rows("data/own.jsonl", [{"q": "Why?", "a": "So.", "s": "Be brief."}])
    assert fed(FACTORY | {"dataset": "mine, own", "cutoff_len": 128}) == {
        "<user>Add.\n1 2$<assistant>[3$]",
        "<user>Greet.$<assistant>[Hi$]",
        "<system>Be brief.$<user>Why?$<assistant>[So.$]",
    }
    pairs = fed(FACTORY | {"dataset": "pairs", "stage": "dpo", "cutoff_len": 128})
    assert "<user>Add.\n1 2$<assistant>[3$]\n- - -\n<user>Add.\n1 2$<assistant>[4$]" in pairs


def test_left_out_keys_take_trainers_defaults_and_the_rates_are_its_own(converted, tiny):
    write_rows("data/rows.jsonl", ROWS * 8)
    converted(FACTORY | {"finetuning_type": "full", "warmup_ratio": 0.3, "logging_steps": 1, "cutoff_len": 64})
    recipe = Recipe.load("ours.yaml", ["model.tokenizer=bytes", "model.chat_template=turns.jinja"])
    theirs, ours = TrainingArguments, recipe.optimizer
    assert (ours.lr, ours.weight_decay, ours.clip_norm) == (
        theirs.learning_rate,
        theirs.weight_decay,
        theirs.max_grad_norm,
    )
    assert (*ours.betas, ours.eps, recipe.seed) == (
        theirs.adam_beta1,
        theirs.adam_beta2,
        theirs.adam_epsilon,
        theirs.seed,
    )
    assert (recipe.train.epochs, recipe.train.global_batch) == (
        theirs.num_train_epochs,
        theirs.per_device_train_batch_size,
    )
    EnvTrainer(recipe, nproc=1).fit()
    rates = get_scheduler(theirs.lr_scheduler_type, torch.optim.SGD([torch.zeros(1)], lr=ours.lr), 2, 6).lr_lambdas[0]
    # Trainer counts its steps from 0, so it has each rate a step later.
    assert [record["lr"] for record in records("runs/ours")] == pytest.approx([ours.lr * rates(n) for n in range(1, 7)])


@pytest.mark.parametrize(
    ("config", "expected", "dropped"),
    [
        (
            AXOLOTL,
            {"data.seq_len": 512, "data.pack": False, "data.too_long": "drop", "train.epochs": 1, "seed": 42}
            | {"schedule.name": "cosine", "schedule.min_lr": 0, "optimizer.weight_decay": 0, "train.global_batch": 4},
            "",
        ),
        (
            AXOLOTL
            | LORA
            | {"peft_use_dora": True, "peft_use_rslora": True, "attn_implementation": "eager", "loraplus_lr_ratio": 16}
            | {"lora_target_linear": True, "lora_target_parameters": ["experts.down_proj"], "lora_dropuot": 0.1},
            {"model.lora.dora": True, "model.lora.rslora": True, "model.attention": "eager"}
            | {"model.lora.targets": ["all-linear", "experts.down_proj"]}
            | {"optimizer.groups": [{"match": "lora_B", "lr": "1600%"}]},
            "lora_dropuot",
        ),
        (
            AXOLOTL
            | {"micro_batch_size": 3, "gradient_accumulation_steps": 5, "tensor_parallel_size": 2, "max_steps": 200}
            | {"num_epochs": 2, "val_set_size": 0.005, "eval_steps": 0.1, "save_steps": 0.25, "warmup_steps": 0.1}
            | {"early_stopping_patience": 3, "cosine_min_lr_ratio": 0.2, "bf16": False, "fp16": True},
            {"train.global_batch": 30, "train.steps": 200, "data.split": "99.5,0.5", "eval.every": 20}
            | {"checkpoint.every": 50, "schedule.warmup": "10%", "eval.patience": 3, "checkpoint.ship": "best"}
            | {"schedule.min_lr": "20%", "train.precision": "fp16"},
            "tensor_parallel_size num_epochs",
        ),
        (
            AXOLOTL
            | {"datasets": [{"path": "a/b", "name": "en", "split": "train[:5%]"}], "test_datasets": [{"path": "a/c"}]}
            | {"deepspeed": {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}},
            {"data.train": "hf:a/b:en:train[:5%]", "data.valid": "hf:a/c:test", "env": "deepspeed"}
            | {"backends.deepspeed.zero_stage": 2, "backends.deepspeed.offload": True},
            "",
        ),
        (
            FACTORY | {"dataset": "hub", "max_samples": 9, "lora_rank": 4, "lora_target": "q_proj, v_proj"},
            {"data.train": "hf:a/b:en:train", "data.fields.messages": "turns", "model.lora.alpha": 8}
            | {"model.lora.targets": ["q_proj", "v_proj"], "model.activation_checkpointing": True, "data.max_rows": 9},
            "",
        ),
        (
            FACTORY
            | {"lr_scheduler_type": "constant", "warmup_ratio": 0.1, "max_samples": 9, "quantization_bit": 8}
            | {"neat_packing": True, "train_on_prompt": True, "val_size": 0.1, "eval_strategy": "epoch"},
            {"schedule.warmup": 0, "data.pack": True, "data.train_on_prompt": True, "eval.every": "1 epoch"},
            "quantization_bit warmup_ratio",
        ),
        (
            FACTORY | {"stage": "dpo", "dataset": "pairs", "pref_beta": 0.3, "lora_dropout": 0.1},
            {"tasks.dpo.beta": 0.3},
            "lora_dropout",
        ),
        (
            FACTORY | {"dataset": "pictures", "media_dir": "media", "freeze_vision_tower": False},
            {"data.fields.images": "pictures", "data.image_dir": "media", "model.vision.train": True}
            | {"model.vision.max_pixels": 589824},
            "",
        ),
        (
            AXOLOTL | {"processor_type": "AutoProcessor", "image_size": 512, "image_resize_algorithm": "bilinear"},
            {"model.vision.max_pixels": 262144, "model.vision.train": True, "data.image_dir": "."},
            "image_resize_algorithm",
        ),
    ],
)
def test_keys_are_carried_or_named(config, expected, dropped, converted):
    values, left = converted(config, "--ranks", "4")
    assert ({key: values[key] for key in expected}, left) == (expected, dropped.split())
    Recipe.load("ours.yaml")


def chat(**keys):
    return {"datasets": [{"path": "a/b", "type": "chat_template"} | keys]}


@pytest.mark.parametrize(
    ("config", "key"),
    [
        (AXOLOTL | chat() | {"chat_template": "chatml"}, "model.chat_template"),
        (FACTORY | {"template": "llama3", "model_name_or_path": "a/Llama-2-7b"}, "model.chat_template"),
        (AXOLOTL | LORA | {"lora_target_modules": "layers.[0-3].*"}, "model.lora.targets"),
        (AXOLOTL | {"val_set_size": 100}, "data.split"),
        (AXOLOTL | {"excess_length_strategy": "raise"}, "data.too_long"),
        (AXOLOTL | {"deepspeed": "absent/zero3.json"}, "backends.deepspeed.zero_stage"),
        (AXOLOTL | {"test_datasets": [{"path": "s3://a/b", "type": "alpaca"}]}, "data.valid"),
        (FACTORY | {"finetuning_type": "freeze"}, "model.freeze"),
        (FACTORY | {"finetuning_type": "full", "dataset": "pictures", "freeze_vision_tower": False}, "model.freeze"),
        (FACTORY | {"dataset_dir": "absent", "dataset": "a,b"}, "data.train"),
    ],
)
def test_what_cannot_be_known_must_be_filled_in(config, key, converted, tiny, capsys):
    converted(config)
    assert f"Fill in {key}," in Path("ours.yaml").read_text()
    assert main(["plan", "ours.yaml"]) == 2
    assert key in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (AXOLOTL | {"rl": "orpo"}, "rl: orpo is not converted; write a recipe with `tasks.dpo.loss: orpo`"),
        (AXOLOTL | {"neftune_noise_alpha": 5}, "neftune_noise_alpha: a recipe has no noise"),
        (AXOLOTL | {"noisy_embedding_alpha": 5}, "noisy_embedding_alpha: a recipe has no noise"),
        (AXOLOTL | {"dataset_exact_deduplication": True}, "dataset_exact_deduplication: a recipe has no way"),
        (AXOLOTL | {"min_sample_len": 9}, "min_sample_len: a recipe has no way"),
        (AXOLOTL | chat(revision="abc"), "datasets.0.revision: a recipe has no way"),
        (AXOLOTL | {"plugins": ["mine.Plugin"]}, "plugins: a recipe has no counterpart of mine.Plugin"),
        (AXOLOTL | {"optimizer": "schedule_free_adamw"}, "optimizer: a recipe has no optimizer"),
        (AXOLOTL | {"micro_batch_size": 0}, "micro_batch_size: should be greater than or equal to 1"),
        (AXOLOTL | {"deepspeed": {"scheduler": {"type": "WarmupLR"}}}, "deepspeed.scheduler: a recipe has no"),
        (AXOLOTL | {"deepspeed": "rows.jsonl"}, "deepspeed: cannot read rows.jsonl"),
        (AXOLOTL | LORA | {"lora_target_modules": ["lm_head"]}, "lora_target_modules: a recipe has no adapter on"),
        (AXOLOTL | chat(type="jeopardy"), "datasets.0.type: a recipe has no prompt format jeopardy"),
        (AXOLOTL | chat(roles_to_train=["user"]), "datasets.0.roles_to_train: a recipe has no"),
        (AXOLOTL | chat(type={"format": "{input}", "no_input_format": "-"}), "datasets.0.type.format: a recipe has no"),
        (
            AXOLOTL | {"datasets": AXOLOTL["datasets"] + chat(type={"no_input_format": "{instruction}"})["datasets"]},
            "datasets: a recipe has no way to tell Alpaca rows from others",
        ),
        (FACTORY | {"do_train": False}, "do_train: is not true"),
        (FACTORY | {"stage": "dpo", "dataset": "pairs", "pref_loss": "hinge"}, "pref_loss: a recipe has no hinge"),
        (FACTORY | {"stage": "rm", "dataset": "own"}, "dataset.own.ranking: must be true"),
        (FACTORY | {"dataset": "pictures", "freeze_language_model": True}, "freeze_language_model: a recipe has no"),
        (FACTORY | {"dataset": "swapped"}, "dataset.swapped.tags.user_tag: a recipe has no way to read `gpt`"),
        (FACTORY | {"dataset": "mime"}, "dataset: data/dataset_info.json has no mime; did you mean mine?"),
    ],
)
def test_another_job_is_refused_by_line_and_name(config, message, converted, capsys):
    key = message.partition(":")[0].partition(".")[0]
    Path("theirs.yaml").write_text(
        yaml.safe_dump({key: config[key]} | config, sort_keys=False, default_flow_style=None)
    )
    assert main(["convert", "theirs.yaml"]) == 2
    printed = capsys.readouterr()
    assert f"theirs.yaml:{1 + ('scheduler' in message)}: {message}" in printed.err and not printed.out


def test_secrets_are_never_written(converted):
    secrets = {"hf_hub_token": "hush", "swanlab_api_key": "hush", "comet_api_key": "hush", "other": "hush"}
    tracker = {"mlflow_experiment_name": "x", "mlflow_tracking_uri": "https://me:hush@localhost"}
    address = {"datasets": [{"path": "https://localhost/rows.jsonl?token=hush"}]}
    for config in (AXOLOTL | tracker | address, FACTORY):
        _, dropped = converted(config | secrets)
        assert secrets.keys() <= set(dropped)
        assert "hush" not in Path("ours.yaml").read_text()


def test_a_value_of_any_type_gets_a_recipe_or_a_message(converted, capsys):
    axolotl = (
        "adapter lora_r lora_target_modules datasets pretraining_dataset special_tokens fsdp fsdp_config deepspeed"
    )
    axolotl += " attn_implementation rl bf16 warmup_steps eval_steps save_steps lr_scheduler_kwargs chat_template"
    factory = "stage dataset dataset_dir template lora_rank lora_target flash_attn report_to quantization_bit max_steps"
    for config, keys in ((AXOLOTL | LORA | {"val_set_size": 0.1}, axolotl), (FACTORY, factory)):
        for key in keys.split():
            for value in (True, -1, 0.5, "a\nb\0", [1], [{1: 2}], {"a": [None]}):
                Path("theirs.yaml").write_text(yaml.safe_dump(config | {key: value}))
                if main(["convert", "theirs.yaml"]) == 0:
                    assert yaml.safe_load(capsys.readouterr().out)["task"]
