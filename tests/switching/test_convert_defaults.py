"""A key that a config leaves out takes its own trainer's default, and not ours."""

import json
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

from indexed_data.tokenizer import load_tokenizer
from tests.finetuning.support import shown, task_of
from tests.harness.runs import TINY, Tiny
from tests.switching.test_convert_finetuners import AXOLOTL, FACTORY, INFO, LORA, ROWS, write_rows
from trainer_core import EnvTrainer, Recipe, UserError
from trainer_core.plugins.registry import Registry
from trainer_core.recipe.defaults import is_left_out, open_keys
from trainer_core.run.start import Start
from trainer_core.startup.defaults import with_defaults

PRETRAINING = {"base_model": "start", "learning_rate": 1e-3, "pretraining_dataset": "rows.jsonl", "max_steps": 5000}
PAIRS = AXOLOTL | {"rl": "dpo", "datasets": [{"path": "rows.jsonl", "type": "chatml.intel"}]}
VALIDATED = AXOLOTL | {"val_set_size": 0.1}
MISTRAL = {"model_id_or_path": "start", "data": {"instruct_data": "rows.jsonl"}}
FLAGAI = {"pre_load_dir": ".", "model_name": "start"}
MORE_INFO = {
    "text": {"file_name": "rows.jsonl", "columns": {"prompt": "text"}},
    "rated": {"file_name": "rows.jsonl", "columns": {"prompt": "q", "response": "a", "kto_tag": "ok"}},
}


@pytest.fixture
def converted(convert):
    Path("data").mkdir()
    Path("data/dataset_info.json").write_text(json.dumps(INFO | MORE_INFO))
    write_rows("rows.jsonl", ROWS)
    return lambda config: convert(yaml.safe_dump(config))[0]


# The values are read from Axolotl's core/builders/base.py and utils/config/__init__.py, LLaMA-Factory's hparams/ and
# data/processor/, and mistral-finetune's tokenize.py and transformer.py.
@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (AXOLOTL, {"train.precision": "auto", "checkpoint.every": "1 epoch", "data.prompt_template": "{prompt}"}),
        (AXOLOTL | {"fp16": True}, {"train.precision": "fp16"}),
        (AXOLOTL | {"fp16": True, "bf16": "auto"}, {"train.precision": "fp16"}),
        (AXOLOTL | {"fp16": True, "bf16": True}, {"train.precision": "bf16"}),
        (AXOLOTL | {"bf16": False}, {"train.precision": "fp32"}),
        (AXOLOTL | {"save_steps": 7}, {"checkpoint.every": 7, "checkpoint.keep": 4}),
        (AXOLOTL | {"save_strategy": "steps"}, {"checkpoint.every": TrainingArguments.save_steps}),
        (VALIDATED | {"save_strategy": "best"}, {"checkpoint.every": 0, "checkpoint.keep_best": True}),
        (VALIDATED | {"eval_steps": 7}, {"eval.every": 7, "eval.max_samples": 10**9}),
        (
            VALIDATED | {"max_steps": 400, "num_epochs": 2, "evals_per_epoch": 4, "saves_per_epoch": 1},
            {"eval.every": 50, "checkpoint.every": 200, "schedule.warmup": 12, "log.every": 2},
        ),
        (AXOLOTL | {"warmup_steps": 1}, {"schedule.warmup": 2}),
        (AXOLOTL | LORA | {"lora_model_dir": "earlier"}, {"model.quantize": None}),
        (PRETRAINING, {"schedule.warmup": 100, "log.every": 10, "train.balance_loss": 0, "data.bos": None}),
        (PAIRS, {"tasks.dpo.beta": 0.1}),
        (PAIRS | {"rl_beta": 0.2, "dpo_beta": 0.3}, {"tasks.dpo.beta": 0.2}),
        (PAIRS | {"rl": "kto"}, {"tasks.kto.desirable_weight": 1, "tasks.kto.undesirable_weight": 1}),
        (FACTORY, {"checkpoint.every": TrainingArguments.save_steps, "log.every": TrainingArguments.logging_steps}),
        (FACTORY | {"val_size": 0.1, "eval_steps": 7}, {"eval.every": 0}),
        (FACTORY | {"val_size": 0.1, "eval_steps": 7, "eval_strategy": "steps"}, {"eval.every": 7}),
        (FACTORY | {"template": "qwen3"}, {"data.template_args.enable_thinking": True}),
        (FACTORY | {"stage": "dpo", "dataset": "pairs", "pref_loss": "simpo"}, {"tasks.dpo.beta": 0.1}),
        (FACTORY | {"stage": "kto", "dataset": "rated"}, {"tasks.kto.desirable_weight": 1}),
        (FACTORY | {"stage": "pt", "dataset": "text"}, {"data.bos": False, "train.balance_loss": 0}),
        (MISTRAL, {"data.pack": True, "data.too_long": "truncate"}),
        (MISTRAL | {"data": {"data": "web.jsonl"}}, {"data.bos": True, "data.separate_documents": True}),
        (FLAGAI | {"enable_sft_dataset_file": "rows.jsonl"}, {"data.too_long": "truncate", "train.balance_loss": 0}),
    ],
)
def test_the_other_trainers_default_is_written_out(config, expected, converted):
    values = converted(config)
    assert {key: values.get(key, "left out") for key in expected} == expected


@pytest.mark.parametrize(
    "config",
    [
        *(AXOLOTL, PRETRAINING, PAIRS, PAIRS | {"rl": "kto"}, MISTRAL, MISTRAL | {"data": {"data": "rows.jsonl"}}),
        *(FACTORY, FACTORY | {"stage": "pt", "dataset": "text"}, FACTORY | {"stage": "rm", "dataset": "pairs"}),
        *(FLAGAI, FLAGAI | {"enable_sft_dataset_file": "rows.jsonl"}),
    ],
)
def test_no_default_of_ours_is_left_to_change_the_job(config, converted):
    converted(config)
    recipe = Recipe.load("ours.yaml", ["data.train=rows.jsonl", "model.chat_template=null"])
    keys = open_keys(recipe, Registry().find("tasks", recipe.task, "task").Options)
    # These follow what the config names: an adapter, a model, and the formats of its rows.
    idle = {"model.quantize", "data.prompt_template", "data.template_args"}
    if recipe.model.quantize is None:
        idle.add("model.quantize_experts")
    if recipe.data.valid is None and recipe.data.split == "100":
        idle.add("eval.at_start")
    if recipe.task == "pretrain":
        idle |= {"data.pack", "data.too_long"}
    else:
        idle |= {"data.bos", "train.balance_loss", "train.balance_bias"} | (
            set() if recipe.task == "sft" else {"data.pack"}
        )
    assert {key for key in keys if is_left_out(recipe, key)} <= idle


@pytest.mark.parametrize("stage", ["pt", "sft"])
@pytest.mark.parametrize("coefficient", [None, 0.5])
def test_experts_are_balanced_only_where_llama_factory_would(stage, coefficient, converted, tmp_path):
    Tiny(tmp_path, TINY | {"model_type": "mixtral", "num_local_experts": 4})
    dataset = "text" if stage == "pt" else "mine"
    converted(FACTORY | {"stage": stage, "dataset": dataset, "moe_aux_loss_coef": coefficient})
    recipe = with_defaults(Recipe.load("ours.yaml", ["model.tokenizer=bytes"]), Registry(), Start())
    # transformers' term is 2, the experts for a token, where ours is 1 for each of the 2 layers.
    assert recipe.train.balance_loss == (coefficient or 0)


def test_max_samples_takes_the_first_rows_of_each_file(converted, tiny):
    write_rows("data/rows.jsonl", [{"instruction": f"{n}?", "output": "a", "text": f"{n}" * 9} for n in range(9)])
    write_rows("data/own.jsonl", [{"q": f"{n}!", "a": "b", "s": ""} for n in range(9)])

    def task(config, *changes):
        converted(FACTORY | {"max_samples": 2} | config)
        return task_of(Recipe.load("ours.yaml", ["model.tokenizer=bytes", *changes]).model_dump(exclude_unset=True))

    chats = task({"dataset": "mine,own", "eval_dataset": "mine,own"}, "model.chat_template=plain")
    assert chats.datasets().rows_in(1) == 4
    for prompt, text in zip(("0?", "0!", "1?", "1!"), shown(chats), strict=True):
        assert prompt in text
    documents = task({"stage": "pt", "dataset": "text", "cutoff_len": 4}).datasets()
    assert documents.summary[0] == "20 train tokens"


@pytest.mark.parametrize("adapter", [{}, LORA | {"lora_modules_to_save": ["embed_tokens", "lm_head"]}])
def test_special_tokens_train_and_are_exported(adapter, converted, tiny):
    load_tokenizer("bytes").save("start")
    roles = {"eos_token": "<|done|>", "pad_token": "<|pad|>"}
    converted(AXOLOTL | adapter | {"special_tokens": roles, "max_steps": 2})
    recipe = Recipe.load("ours.yaml", ["data.valid=rows.jsonl"])
    result = EnvTrainer(recipe, nproc=1).fit()
    theirs = AutoTokenizer.from_pretrained("start")
    theirs.add_special_tokens(roles)  # as Axolotl does
    ours = AutoTokenizer.from_pretrained(result.folder / "model")
    assert (ours.eos_token_id, ours.pad_token_id) == (theirs.eos_token_id, theirs.pad_token_id) == (257, 258)
    task = Registry().task(recipe)
    assert task.show(task.datasets().valid[0])["labels"][-1] == 257
    if not adapter:
        model = AutoModelForCausalLM.from_pretrained(result.folder / "model")
        assert model.config.vocab_size == 259 and 257 in torch.tensor(model.generation_config.eos_token_id)


def test_under_an_adapter_a_new_end_token_is_refused_and_a_new_pad_token_is_not(converted, tiny):
    load_tokenizer("bytes").save("start")
    converted(AXOLOTL | LORA | {"special_tokens": {"pad_token": "<|pad|>"}, "max_steps": 1})
    assert EnvTrainer("ours.yaml", nproc=1).fit().finished
    converted(AXOLOTL | LORA | {"special_tokens": {"eos_token": "<|done|>"}, "output_dir": "other"})
    with pytest.raises(UserError, match=r"model\.add_tokens"):
        EnvTrainer("ours.yaml", nproc=1).fit()
