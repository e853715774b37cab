"""`model.config` changes what it names and nothing else, whichever transformers saved the base."""

import copy
import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.finetuning.support import Job, ids_of
from tests.harness.families import FAMILIES
from tests.harness.runs import TINY
from trainer_core import Recipe
from trainer_core.errors import UserError
from trainer_core.model import config_changes
from trainer_core.model.config import build_config, causal_model, changes_in, save_config
from trainer_core.recipe.model import Model

LINEAR = {"rope_type": "linear", "factor": 2.0}
LLAMA = TINY | {"rope_theta": 1e6, "max_position_embeddings": 128}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32}
SCALED = LLAMA | {"rope_scaling": LLAMA3}
GEMMA = TINY | {"model_type": "gemma3_text", "rope_theta": 5e5, "rope_local_base_freq": 2e4, "head_dim": 8}
GEMMA |= {"num_hidden_layers": 6}
TOWERED = FAMILIES["Gemma 3"] | {"text_config": GEMMA}
QWEN = LLAMA | {"model_type": "qwen2", "max_window_layers": 1}
MROPE = {"type": "mrope", "mrope_section": [2, 1, 1]}
QWEN_VL = LLAMA | {"model_type": "qwen2_5_vl", "rope_scaling": MROPE}
WINDOW = {"use_sliding_window": True, "sliding_window": 4}
YARN = {"rope_type": "yarn", "factor": 4.0}


def ours(folder, published, saved_by, changes):
    if saved_by == 5:
        AutoConfig.for_model(**copy.deepcopy(published)).save_pretrained(folder)
    else:
        (folder / "config.json").write_text(json.dumps(published))
    model = {"path": str(folder), "config": changes}
    values = {"task": "sft", "model": model, "data": {"train": "-", "seq_len": 16}, "train": {"steps": 1}}
    return build_config(Recipe.load(values), None)


def settings(config):
    found = config.get_text_config().to_dict()
    found["rope_parameters"] = {k: v for k, v in found.get("rope_parameters", {}).items() if k != "type"}
    return {key: value for key, value in found.items() if key not in ("rope_local_base_freq", "dtype", "_name_or_path")}


# The base as transformers 4 saved it, the changes, and the same file as someone would edit it by hand.
CASES = {
    "scaling": (LLAMA, {"rope_scaling": LINEAR}, {"rope_scaling": LINEAR}),
    "its newer name": (LLAMA, {"rope_parameters": LINEAR}, {"rope_scaling": LINEAR}),
    "its older type": (LLAMA, {"rope_scaling": {"type": "linear", "factor": 2.0}}, {"rope_scaling": LINEAR}),
    "both": (LLAMA, {"rope_scaling": LINEAR, "rope_theta": 5e4}, {"rope_scaling": LINEAR, "rope_theta": 5e4}),
    "one factor": (SCALED, {"rope_scaling": {"factor": 16.0}}, {"rope_scaling": LLAMA3 | {"factor": 16.0}}),
    "theta alone": (SCALED, {"rope_parameters": {"rope_theta": 5e4}}, {"rope_theta": 5e4}),
    "another kind": (SCALED, {"rope_scaling": LINEAR}, {"rope_scaling": LINEAR}),
    "no scaling": (SCALED, {"rope_scaling": None}, {"rope_scaling": None}),
    "a longer context": (
        LLAMA,
        {"rope_scaling": YARN, "max_position_embeddings": 512},
        {"rope_scaling": YARN | {"original_max_position_embeddings": 128}, "max_position_embeddings": 512},
    ),
    "a rotary share": (
        LLAMA | {"model_type": "phi", "partial_rotary_factor": 0.5},
        {"partial_rotary_factor": 0.25},
        {"partial_rotary_factor": 0.25},
    ),
    "NeoX's own names": (
        TINY | {"model_type": "gpt_neox", "rotary_pct": 0.5, "rotary_emb_base": 500},
        {"rope_scaling": LINEAR},
        {"rope_scaling": LINEAR},
    ),
    "global layers": (GEMMA, {"rope_scaling": LINEAR}, {"rope_scaling": LINEAR}),
    "their theta": (GEMMA, {"rope_theta": 7e5}, {"rope_theta": 7e5}),
    "one kind of layer": (GEMMA, {"rope_parameters": {"full_attention": LINEAR}}, {"rope_scaling": LINEAR}),
    "within": (TOWERED, {"text_config": {"rope_scaling": LINEAR}}, {"text_config": GEMMA | {"rope_scaling": LINEAR}}),
    "from outside": (
        TOWERED,
        {"rope_scaling": LINEAR, "attention_dropout": 0.25},
        {"text_config": GEMMA | {"rope_scaling": LINEAR, "attention_dropout": 0.25}},
    ),
    "a flat file": (
        QWEN_VL,
        {"text_config": {"rope_scaling": LINEAR}},
        {"rope_scaling": LINEAR | {"mrope_section": [2, 1, 1]}},
    ),
    "windows": (QWEN, WINDOW, WINDOW),
    "fewer layers": (GEMMA, {"num_hidden_layers": 3}, {"num_hidden_layers": 3}),
    "more heads": (LLAMA, {"num_attention_heads": 8}, {"num_attention_heads": 8}),
    "an alias": (
        {"model_type": "gpt2", "max_position_embeddings": 64},
        {"n_positions": 32},
        {"max_position_embeddings": 32},
    ),
}


@pytest.mark.parametrize("saved_by", [4, 5])
@pytest.mark.parametrize("case", CASES)
def test_a_change_equals_editing_the_file(tmp_path, case, saved_by):
    published, changes, edited = CASES[case]
    expected = AutoConfig.for_model(**copy.deepcopy(published | edited))
    config = ours(tmp_path, published, saved_by, changes)
    assert settings(config) == settings(expected)
    config.save_pretrained(tmp_path / "again")
    assert settings(AutoConfig.from_pretrained(tmp_path / "again")) == settings(expected)


@pytest.mark.parametrize(
    ("published", "changes", "message"),
    [
        (LLAMA, {"rope_scaling": {"factor": 2.0}}, "give a rope_type too"),
        (LLAMA, {"rope_scaling": YARN | {"beta_fsat": 16}}, "did you mean beta_fast"),
        (LLAMA, {"partial_rotary_factor": 0.5}, "ignores partial_rotary_factor"),
        ({"model_type": "gpt2"}, {"rope_theta": 1e5}, "no rotary embeddings"),
        (QWEN, {"sliding_window": 4}, r"set model\.config\.use_sliding_window too"),
        (QWEN, {"use_sliding_window": True}, r"model\.config\.sliding_window: .* set it too"),
        (QWEN, {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 99}, "no layer would use"),
        (LLAMA, {"n_layers": 2}, "did you mean num_hidden_layers"),
        (LLAMA, {"n_heads": 2}, "did you mean num_attention_heads"),
        (LLAMA, {"dtype": "bfloat16"}, "set train.precision"),
        (TOWERED, {"vision_config": {"patch_sise": 4}}, "did you mean patch_size"),
    ],
)
def test_a_change_that_would_do_nothing_is_refused(tmp_path, published, changes, message):
    with pytest.raises(UserError, match=message):
        ours(tmp_path, published, 5, changes)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_keeps_all_else(tmp_path, family):
    before = settings(AutoConfig.for_model(**copy.deepcopy(FAMILIES[family])))
    change = {"max_position_embeddings": 999}
    config = ours(tmp_path, FAMILIES[family], 5, change)
    assert settings(config) == before | change
    with torch.device("meta"):
        save_config(causal_model(config), section := Model(path=str(tmp_path)), tmp_path / "saved")
    assert changes_in(section, tmp_path / "saved" / "config.json") in (change, {"text_config": change})


def test_training_and_the_export_keep_theta(tmp_path):
    job = Job(tmp_path, "sft", LLAMA, model={"config": {"rope_scaling": LINEAR}}, train={"steps": 3})
    rope = LINEAR | {"rope_theta": 1e6}
    model = AutoModelForCausalLM.from_pretrained(job.start, rope_parameters=dict(rope))
    job.fit(stop_at=1)
    job.assert_equals_plain_loop(model, job.fit())
    exported = AutoModelForCausalLM.from_pretrained(job.run / "model")
    assert exported.config.rope_parameters == rope
    torch.testing.assert_close(exported(ids_of("why")).logits, model(ids_of("why")).logits, atol=1e-3, rtol=0)


def test_a_run_under_way_keeps_the_config_that_it_has_trained_with(tmp_path, monkeypatch):
    job = Job(tmp_path, "sft", LLAMA, model={"config": {"rope_scaling": LINEAR}}, train={"steps": 3})
    with monkeypatch.context() as earlier:  # the rule of earlier releases
        earlier.setattr(config_changes, "with_changes", lambda _, published, changes: published | changes)
        job.fit(stop_at=1)
    job.fit(stop_at=2)
    rope = LINEAR | {"rope_theta": 1e4}
    job.assert_equals_plain_loop(AutoModelForCausalLM.from_pretrained(job.start, rope_parameters=dict(rope)), job.fit())
    assert AutoConfig.from_pretrained(job.run / "model").rope_parameters == rope
