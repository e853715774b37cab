import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.finetuning.support import Job, ids_of, task_of, write_rows
from tests.harness.runs import TINY
from trainer_core import UserError
from trainer_core.cli import main
from trainer_core.plugins.registry import Registry
from trainer_core.run.checkpoints.finding import named_checkpoint
from trainer_core.run.checkpoints.manifest import Manifest
from trainer_core.startup.blueprint import Blueprint

GPT2 = {"model_type": "gpt2", "vocab_size": 257, "n_embd": 32, "n_layer": 2, "n_head": 4, "eos_token_id": 256}
LORA = {"lora": {"rank": 4}}


def logits(model, ids=None):
    return model.eval()(ids_of("#3# why so") if ids is None else ids).logits.detach()


def merged_model(job, *more):
    assert main(["export", str(job.run), "--merge", "--output", str(job.folder / "merged"), *more]) == 0
    model, report = AutoModelForCausalLM.from_pretrained(job.folder / "merged", output_loading_info=True)
    assert not any(report.values()), report
    return model


def peft_adapter(job, **settings):
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(
        AutoModelForCausalLM.from_pretrained(job.start), peft.LoraConfig(**config.to_dict() | settings)
    )
    for name, parameter in model.named_parameters():
        if "modules_to_save" in name:
            parameter.data *= 1.5
    model.save_pretrained(job.folder / "adapter")
    job.values["model"]["lora"] = {"adapter": str(job.folder / "adapter")}
    return model.get_base_model()


@pytest.mark.parametrize("config", [TINY, GPT2], ids=["llama", "gpt2"])
def test_checkpoints_hold_the_adapter_alone_and_merging_keeps_its_logits(tmp_path, config):
    job = Job(tmp_path, "sft", config, model=LORA, train={"steps": 3})
    job.fit()
    assert all(".lora_" in name for name in Manifest.read(named_checkpoint(job.run)).tensors)
    base = AutoModelForCausalLM.from_pretrained(job.start)
    before, adapted = logits(base), logits(peft.PeftModel.from_pretrained(base, job.run / "model"))
    assert (adapted - before).abs().max() > 0.01
    torch.testing.assert_close(logits(merged_model(job)), adapted, atol=1e-5, rtol=0)


def test_a_base_may_move_and_may_not_change(tmp_path, capsys):
    job = Job(tmp_path, "sft", model=LORA)
    job.fit(stop_at=2)
    moved = shutil.copytree(job.start, tmp_path / "moved")
    weights = load_file(moved / "model.safetensors")
    save_file(weights | {"model.norm.weight": weights["model.norm.weight"] * 2}, job.start / "model.safetensors")
    with pytest.raises(UserError, match=r"model\.path: these weights are not those"):
        job.fit()
    assert main(["export", str(job.run), "--merge", "--output", str(tmp_path / "merged")]) == 2
    assert "--base" in capsys.readouterr().err
    merged_model(job, "--base", str(moved))
    assert len(job.fit(model={"path": str(moved)}, allow_change=["model.path"])) == 8


def test_a_resume_with_dropout_is_exact(tmp_path):
    job = Job(tmp_path, "dpo", model={"lora": {"rank": 4, "dropout": 0.3}}, train={"steps": 4})
    whole, plain = job.fit(), job.fit(run_dir=str(tmp_path / "plain"), model={"lora": {"dropout": 0}})
    job.fit(stop_at=2, run_dir=str(tmp_path / "cut"))
    assert [r["loss"] for r in job.fit(run_dir=str(tmp_path / "cut"))] == [r["loss"] for r in whole]
    assert whole[-1]["loss"] != plain[-1]["loss"]


@pytest.mark.parametrize("task", ["sft", "dpo"])
def test_an_existing_adapter_is_the_start_and_the_reference(tmp_path, task):
    job = Job(tmp_path, task, train={"steps": 4})
    model = peft_adapter(job, modules_to_save=["lm_head"], use_rslora=True)
    job.fit(stop_at=2)
    job.assert_equals_plain_loop(model, job.fit())
    torch.testing.assert_close(logits(merged_model(job)), logits(model), atol=1e-3, rtol=0)


def test_dpo_under_lora_holds_one_base(tmp_path):
    job = Job(tmp_path, "dpo", model=LORA)
    names = Blueprint(task_of(job.values), Registry().hook, continued=False).shapes
    assert sum(".lora_" not in name for name in names) == len(load_file(job.start / "model.safetensors"))


def test_dpo_does_not_branch_from_a_run_whose_start_it_cannot_have(tmp_path):
    job = Job(tmp_path, "sft")
    job.fit(stop_at=1)
    with pytest.raises(UserError, match="trainer export"):
        job.fit(task="dpo", start_from=job.run, run_dir=str(tmp_path / "branch"))


@pytest.mark.parametrize(("lora", "tied"), [(None, False), ({}, False), ({}, True)])
def test_added_tokens_grow_train_and_are_exported(tmp_path, lora, tied):
    section = {"add_tokens": ["<think>"], "lora": lora}
    job = Job(tmp_path, "sft", TINY | {"tie_word_embeddings": tied}, model=section, train={"steps": 3})
    write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "response": "<think>b"}] * 10)
    job.fit(stop_at=1)
    job.fit()
    ids = AutoTokenizer.from_pretrained(job.run / "model")("a<think>b", return_tensors="pt").input_ids
    assert ids.tolist() == [[97, 257, 98]]
    model, start = merged_model(job), AutoModelForCausalLM.from_pretrained(job.start)
    for table in ("get_input_embeddings", "get_output_embeddings"):
        moved = getattr(model, table)().weight[257] - getattr(start, table)().weight.mean(0)
        assert 1e-3 < moved.abs().max() < 3 * 2.1e-3
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    if lora is not None:
        adapted = peft.AutoPeftModelForCausalLM.from_pretrained(job.run / "model")
        torch.testing.assert_close(logits(adapted, ids), logits(model, ids), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ({"targets": ["q_prog"]}, "targets: q_prog matches no parameter; did you mean q_proj"),
        ({"targets": ["lm_head"]}, "go in model.lora.train_in_full"),
        ({"train_in_full": ["nrm"]}, "train_in_full: nrm matches no parameter"),
        ({"adapter": "./nowhere"}, "adapter: there is no folder"),
    ],
)
def test_bad_settings_are_refused(tmp_path, lora, message):
    with pytest.raises(UserError, match=message):
        Job(tmp_path, "sft", model={"lora": lora}).fit()


def test_adapters_that_would_compute_something_else_are_refused(tmp_path):
    job = Job(tmp_path, "sft")
    peft_adapter(job)
    with pytest.raises(UserError, match=r"model\.lora\.rank: the adapter"):
        job.fit(model={"lora": {"rank": 8}})
    file = tmp_path / "adapter" / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"rank_pattern": {"q_proj": 2}}))
    with pytest.raises(UserError, match="not plain LoRA"):
        job.fit()
