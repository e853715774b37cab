"""An adapter brings what its base was built with, and a merged model stands in where peft would not."""

import json
import shutil
from types import SimpleNamespace

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tests.finetuning.support import ROWS, Job, held_out, ids_of
from tests.finetuning.test_exports import CHATML, MARKS, chat_job
from tests.harness.families import FAMILIES
from tests.harness.runs import TINY, records
from trainer_core import EnvTrainer, Recipe
from trainer_core.cli import main
from trainer_core.errors import UserError
from trainer_core.model import location
from trainer_core.model.exported import load_exported
from trainer_core.recipe.model import Model

SHARP = TINY | {"initializer_range": 0.2}
CHANGED = {"config": {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "rms_norm_eps": 0.01}}
SHORT = {"steps": 2}


def go_on(job, adapter, name="next", **model):
    """A new run from the adapter, whose recipe says nothing else about the model. Returns its first held-out loss."""
    job.values["model"] = {"path": str(job.start), "tokenizer": "bytes", "lora": {"adapter": str(adapter)}} | model
    job.fit(run_dir=str(job.folder / name), eval={"at_start": True}, train={"steps": 2}, stop_at=1)
    return records(job.folder / name, "eval")[0]["loss"]


def other_weights(job):
    torch.manual_seed(1)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(job.start)).save_pretrained(job.folder / "other")
    return str(job.folder / "other")


@pytest.mark.parametrize("built", [{"quantize": "nf4"}, CHANGED], ids=["nf4", "config"])
def test_the_next_run_and_the_merged_model_have_the_trained_loss(tmp_path, built):
    job = Job(tmp_path, "sft", SHARP, model={"lora": {"train_in_full": ["norm"]}, **built}, train=SHORT)
    result = EnvTrainer(Recipe.load(job.values)).fit()
    trained = pytest.approx(records(job.run, "eval")[-1]["loss"], abs=1e-5)
    assert (
        job.loss(peft.AutoPeftModelForCausalLM.from_pretrained(job.run / "model"), None, held_out(ROWS)).item()
        != trained
    )
    assert result.model == job.run / "merged"
    assert job.loss(AutoModelForCausalLM.from_pretrained(result.model), None, held_out(ROWS)).item() == trained

    (job.run / "model" / "base_weights.json").unlink()  # as earlier releases wrote it
    assert go_on(job, job.run / "model") == trained
    job.fit(run_dir=str(tmp_path / "next"), eval={"at_start": True})
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "next" / "merged")
    last = records(tmp_path / "next", "eval")[-1]["loss"]
    assert job.loss(merged, None, held_out(ROWS)).item() == pytest.approx(last, abs=1e-5)


def test_an_adapters_template_wins_over_that_of_the_tokenizer_which_it_changed(tmp_path):
    job = chat_job(tmp_path, lora={}, add_tokens=MARKS)
    job.fit(train={"steps": 1})
    tokenizer = AutoTokenizer.from_pretrained(job.run / "model")
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    go_on(job, job.run / "model", tokenizer=str(tmp_path / "tokenizer"))
    assert next((tmp_path / "next").glob("checkpoints/*/assets/chat_template.jinja")).read_text() == CHATML


def test_our_adapter_knows_its_base_wherever_that_lies(tmp_path):
    job = Job(tmp_path, "sft", model={"lora": {}, "config": {"attention_dropout": 0.1}}, train=SHORT)
    job.fit()
    assert not (job.run / "merged").exists()
    other = other_weights(job)
    job.start.rename(tmp_path / "moved")
    shutil.copytree(other, job.start)
    with pytest.raises(UserError, match="are not those that the adapter"):
        load_exported(job.run / "model")
    alone = shutil.copytree(job.run / "model", tmp_path / "alone")
    (job.run / "model" / "base_weights.json").unlink()  # as earlier releases wrote it: its run still knows
    for adapter in (alone, job.run / "model"):
        with pytest.raises(UserError, match=r"model\.path: these are not the weights that the adapter"):
            go_on(job, adapter)
    found = go_on(job, job.run / "model", path=str(tmp_path / "moved"))
    assert found == pytest.approx(records(job.run, "eval")[-1]["loss"], abs=1e-5)


def test_pefts_adapter_is_held_to_the_base_that_it_names(tmp_path):
    job = Job(tmp_path, "sft")
    model = AutoModelForCausalLM.from_pretrained(job.start)
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "adapter")
    other = other_weights(job)
    with pytest.raises(UserError, match="these are not the weights"):
        go_on(job, tmp_path / "adapter", path=other)
    shutil.copytree(job.start, tmp_path / "copy")
    go_on(job, tmp_path / "adapter", path=str(tmp_path / "copy"))

    (tmp_path / "elsewhere").mkdir()
    moved = job.start.rename(tmp_path / "elsewhere" / "start")
    with pytest.raises(UserError, match="is not on this machine to compare with"):
        go_on(job, tmp_path / "adapter", "again", path=other)
    quantization = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "quant_method": "bitsandbytes"}
    config = json.loads((moved / "config.json").read_text()) | {"quantization_config": quantization}
    (tmp_path / "adapter" / "config.json").write_text(json.dumps(config))
    go_on(job, tmp_path / "adapter", "again", path=str(moved))
    assert Recipe.load(tmp_path / "again" / "recipe.yaml").model.quantize == "nf4"


def test_an_adapter_brings_its_bases_commit(tmp_path, monkeypatch):
    monkeypatch.setattr("indexed_data.tokenizer.location.hub_commit", lambda _, asked, **__: asked or "newest")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "a/b", "revision": "then"}))
    for path, known, commit in [("a/b", None, "then"), ("a/c", None, "newest"), ("a/b", {"a/b@main": "own"}, "own")]:
        model = location.pinned(Model(path=path, lora={"adapter": str(tmp_path)}), known)
        assert location.revision_of(model, path) == commit


def test_the_merged_model_follows_its_run(tmp_path, capsys):
    job = Job(tmp_path, "sft", model={"lora": {}, **CHANGED}, train=SHORT, checkpoint={"every": 1})
    job.fit()
    assert f"The model of step 2 is in {job.run / 'merged'}" in capsys.readouterr().out
    weights = job.run / "merged" / "model.safetensors"
    first = weights.read_bytes()
    assert EnvTrainer(Recipe.load(job.values)).fit().model == job.run / "merged"
    shutil.rmtree(job.run / "merged")
    job.fit()
    assert weights.read_bytes() == first

    assert main(["export", str(job.run), "--output", str(tmp_path / "both")]) == 0
    assert (tmp_path / "both" / "adapter_config.json").is_file()
    assert (tmp_path / "both" / "merged" / "model.safetensors").read_bytes() == first
    assert main(["export", str(job.run), "--no-merge", "--no-check", "--output", str(tmp_path / "alone")]) == 0
    assert not (tmp_path / "alone" / "merged").exists()

    job.fit(train={"steps": 3})
    assert weights.read_bytes() != first
    job.fit(train={"steps": 3}, start_from=job.run / "checkpoints" / "step-00000001", stop_at=2)
    assert not weights.exists() and list(job.run.glob("abandoned/*/merged"))
    job.fit(train={"steps": 3}, checkpoint={"merge": False})
    assert not weights.exists() and (job.run / "model").is_dir()


def test_the_merged_model_needs_room(tmp_path, monkeypatch):
    job = Job(tmp_path, "sft", model={"lora": {"rank": 1, "targets": ["q_proj"]}, **CHANGED}, train=SHORT)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=50_000))
    with pytest.raises(UserError, match=r"a merged model 1\d\d\.\d KiB.*checkpoint\.merge=false"):
        job.fit()
    job.fit(checkpoint={"merge": False})


def test_the_merged_model_stops_where_the_adapter_learned_to(tmp_path):
    job = chat_job(tmp_path, TINY | {"vocab_size": 264}, lora={}, add_tokens=MARKS)
    job.fit(train={"steps": 1})
    assert peft.AutoPeftModelForCausalLM.from_pretrained(job.run / "model").generation_config.eos_token_id == 256
    merged = AutoModelForCausalLM.from_pretrained(job.run / "merged")
    assert merged.generation_config.eos_token_id == [256, 258]
    assert merged(ids_of("why")).logits.shape[-1] == 264


@pytest.mark.parametrize(
    ("config", "keys", "message"),
    [
        (TINY, {"optimizer": {"name": "sgd", "betas": [0.9, 0.99]}}, r"optimizer\.betas: sgd has no such setting"),
        (TINY, {"schedule": {"name": "cosine", "decay": "20%"}}, r"schedule\.decay: the schedule cosine does not"),
        (TINY, {"schedule": {"name": "one_cycle", "min_lr": "50%"}}, r"schedule\.min_lr"),
        (FAMILIES["Mixtral"], {"model": {"lora": {"dora": True}}}, "peft has no DoRA for them"),
        (FAMILIES["GLM-4.5"], {"model": {"lora": {"targets": ["gate_proj", "down_proj"]}}}, "add gate_up_proj"),
    ],
)
def test_training_that_would_not_take_place_is_refused(tmp_path, config, keys, message):
    with pytest.raises(UserError, match=message):
        Job(tmp_path, "sft", config, **keys).fit()
