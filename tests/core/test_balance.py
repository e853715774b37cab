"""The balance that an expert model's config asks for, against transformers' own term."""

import sys

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig

from tests.finetuning.support import Job
from tests.harness.families import FAMILIES, tiny_model
from tests.harness.runs import Tiny
from tests.harness.shrunk import shrunk
from trainer_core import UserError, api
from trainer_core.model.losses import auxiliary, balance

OLMOE = shrunk("olmoe", num_hidden_layers=2, router_aux_loss_coef=0.03)
_DBRX = {"model_type": "dbrx", "vocab_size": 257, "d_model": 32, "n_heads": 4, "n_layers": 3}
_DBRX |= {"attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4}}
_DBRX |= {"ffn_config": {"hidden_size": 32, "ffn_hidden_size": 16, "moe_num_experts": 4, "moe_top_k": 2}}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 8, "budget": 16, "compress_ratio": 2}
_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 32, "num_heads": 2}
CHANGES = {
    "granitemoehybrid": {"layer_types": ["attention"] * 4, "mamba_n_heads": 8, "mamba_d_head": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "phimoe": {"router_jitter_noise": 0.0},
    "glm4v_moe": {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}, "head_dim": 8},
    "ernie4_5_vl_moe": {"rope_parameters": _ROPE | {"mrope_section": [1, 1, 2]}, "moe_intermediate_size": [16, 16]},
    "glm5_next": {"num_key_value_heads": 4, "qk_rope_head_dim": 0},
    "qwen4_exp": {f"indexer_{key}": value for key, value in _INDEXER.items()},
}
WITH_TOWERS = ("ernie4_5_vl_moe", "glm4v_moe", "glm5_next", "qwen3_omni_moe_thinker")
KINDS = (
    *("dbrx", "deepseek_v4", "ernie4_5_moe", "flex_olmo", "flint", "gpt_oss", "granitemoe", "granitemoe_swa"),
    *("granitemoehybrid", "granitemoeshared", "jamba", "jetmoe", "laguna", "lara_mini", "mellum", "minimax"),
    *("minimax_m2", "minimax_m3_vl", "mixtral", "olmoe", "phimoe", "qwen2_moe", "qwen3_5_moe", "qwen3_moe"),
    *("qwen3_next", "qwen3_vl_moe", "qwen4_exp", "qwen4_moe", *WITH_TOWERS),
)


def config_of(kind):
    if kind in ("dbrx", "qwen3_vl_moe"):
        return _DBRX if kind == "dbrx" else FAMILIES["Qwen3-VL MoE"]
    text = shrunk(kind, **CHANGES.get(kind, {}))
    if kind not in WITH_TOWERS:
        return text
    del text["model_type"]
    audio = {"audio_config": {"encoder_layers": 1, "d_model": 40}} if "omni" in kind else {}
    return {"model_type": kind, "text_config": text, "vision_config": _TOWER, **audio}


def their_term(model, ids):
    """transformers' function and coefficient, for each row and router alone, so that no batching is in it."""
    function, text = sys.modules[type(model).__module__].load_balancing_loss_func, model.config.get_text_config()
    if text.model_type == "dbrx":
        coefficient, top_k = text.ffn_config.moe_loss_weight, text.ffn_config.moe_top_k
    else:
        coefficient = text.aux_loss_coef if text.model_type == "jetmoe" else text.router_aux_loss_coef
        top_k = text.num_experts_per_tok
    routed = [one for row in ids for one in model(row[None], output_router_logits=True, use_cache=False).router_logits]
    return coefficient * torch.stack([function((one.flatten(0, -2),), one.shape[-1], top_k) for one in routed]).mean()


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.exhaustive] * (kind == "glm5_next")) for kind in KINDS]
)
def test_the_default_is_transformers_term(kind):
    if kind not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    torch.manual_seed(0)
    model, ids = tiny_model(config_of(kind)).eval(), torch.randint(256, (2, 12))
    for name, tensor in model.named_parameters():
        if name.endswith(".weight") and len(tensor) <= 6 and {"gate", "router"} & set(name.split(".")):
            torch.nn.init.normal_(tensor, std=0.3)
    expected = their_term(model, ids)
    balance.watch_routers(model)
    with auxiliary.collecting(0.0, balance.defaults(model.config, True)["train.balance_loss"]) as found:
        api.next_token_loss(model, api.with_places({"input_ids": ids, "labels": ids}))
    ours = found.added[0] / ids.numel()
    assert ours.item() == pytest.approx(expected.item(), rel=1e-4)
    weight = model.get_input_embeddings().weight
    gradients = [torch.autograd.grad(term, weight)[0] for term in (ours, expected)]
    assert (gradients[0] - gradients[1]).norm() <= 1e-3 * gradients[1].norm()


def test_a_config_with_no_routers_or_no_coefficient_asks_for_none():
    for config in (shrunk("doge"), FAMILIES["GLM-4.5"], OLMOE | {"router_aux_loss_coef": 0.0}):
        assert balance.defaults(AutoConfig.for_model(**config), True) == {}


def test_pretraining_has_it_unless_the_recipe_or_the_run_has_none(tmp_path):
    tiny = Tiny(tmp_path, OLMOE, train={"steps": 2})
    ids = torch.stack([torch.tensor(tiny.rows()[row]["input_ids"][:-1]) for row in range(7)])
    expected = their_term(tiny.finished_model(tmp_path / "start"), ids).item()
    assert tiny.fit(stop_at=1)[0]["balance_loss"] == pytest.approx(expected, rel=1e-5)
    tiny.fit(stop_at=1, fresh=True, train={"balance_loss": 0})
    assert ["balance_loss" in record for record in tiny.fit()] == [False, False]


@pytest.mark.parametrize("is_asked", [False, True])
def test_fine_tuning_has_it_where_transformers_would(tmp_path, is_asked):
    [record] = Job(tmp_path, "sft", OLMOE | {"output_router_logits": is_asked}, train={"steps": 1}).fit()
    assert ("balance_loss" in record) == is_asked and "expert_load/1" in record


def test_a_task_that_cannot_train_it_refuses_the_key(tmp_path):
    with pytest.raises(UserError, match=r"model.config.output_router_logits: .*dpo does not train"):
        Job(tmp_path, "dpo", OLMOE, model={"config": {"output_router_logits": True}}).fit()
