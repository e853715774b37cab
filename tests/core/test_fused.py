"""How a tensor is stored does not decide its update: fused tensors against torch's optimizers on separate ones."""

import pytest
import torch
from torch import nn
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from tests.core.test_exact import TOUR, assert_a_tour_equals_one_rank
from tests.core.test_optimizers import toured
from tests.finetuning.support import Job
from tests.harness.families import FAMILIES, tiny_model
from tests.harness.layouts import LAYOUTS
from tests.harness.runs import TINY, Tiny
from tests.harness.shrunk import shrunk
from trainer_core import Recipe
from trainer_core.conformance.reference import ChainedOptimizer, ReferenceMuon
from trainer_core.model.fused import fused_tensors
from trainer_core.plugins.backend import Layout
from trainer_core.plugins.registry import Registry
from trainer_core.startup.loading import load_whole
from trainer_core.startup.setup import Setup

MORE = pytest.mark.exhaustive
_GPT2 = {"model_type": "gpt2", "vocab_size": 257, "n_embd": 32, "n_head": 4, "n_layer": 2, "eos_token_id": 256}
_GPT2 |= {"bos_token_id": 256, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
_NEOX = {key: value for key, value in TINY.items() if key != "num_key_value_heads"} | {"model_type": "gpt_neox"}


def _each(tensor):
    return list(tensor)


def _halves(tensor):
    return [half for expert in tensor for half in expert.chunk(2)]


def _alternate(tensor):
    return [expert[..., first::2] for expert in tensor for first in (0, 1)]


def _by_head(tensor):
    return tensor.unflatten(0, (4, 3, 8)).unbind(1)


# Each family's fused tensors, cut as its forward pass cuts their outputs.
FUSED = {
    "Mixtral": (FAMILIES["Mixtral"], {"gate_up_proj": _halves, "experts.down_proj": _each}),
    "gpt-oss": (FAMILIES["gpt-oss"], {"gate_up_proj": _alternate, "experts.down_proj": _each}),
    "Phi-3": (FAMILIES["Phi-3, Phi-4"], {"qkv_proj": lambda t: t.split([32, 16, 16]), "gate_up": lambda t: t.chunk(2)}),
    "GPT-2": (_GPT2, {"c_attn": lambda t: t.chunk(3, -1)}),
    "GPT-NeoX": (_NEOX, {"query_key_value": _by_head}),
}


class HeldApart(ChainedOptimizer):
    """torch's optimizers, on a tensor of its own for each part."""

    def __init__(self, model, cuts, name):
        self._links, hidden, groups = [], [], []
        for key, tensor in model.named_parameters():
            cut = next((cut for pattern, cut in cuts.items() if pattern in key), lambda whole: [whole])
            for number, part in enumerate(cut(tensor.detach()) if tensor.requires_grad else ()):
                is_vector = key.endswith("bias") or tensor.ndim == 1
                own = nn.Parameter((part.flatten() if is_vector else part.flatten(0, -2)).clone())
                self._links.append((tensor, cut, number, own))
                if name == "muon" and not is_vector and any(piece.isdigit() for piece in key.split(".")):
                    hidden.append(own)
                else:
                    groups.append({"params": [own], "weight_decay": 0.0 if is_vector else 0.1})
        optimizers = [ReferenceMuon(hidden, 2e-3, 0.1)] if hidden else []
        if groups and name == "adafactor":
            optimizers.append(torch.optim.Adafactor(groups, 2e-3))
        elif groups:
            optimizers.append(torch.optim.AdamW(groups, 2e-3, (0.9, 0.95)))
        super().__init__(*optimizers)

    @torch.no_grad()
    def step(self):
        for tensor, cut, number, own in self._links:
            own.grad = cut(tensor.grad)[number].reshape(own.shape).clone()
        super().step()
        for tensor, cut, number, own in self._links:
            part = cut(tensor)[number]
            part.copy_(own.view(part.shape))


def _assert_updates_are_those_apart(cuts, name, **model_keys):
    values = {"task": "pretrain", "device": "cpu", "data": {"train": "-", "seq_len": 16}, "train": {"steps": 2}}
    values["model"] = {"tokenizer": "bytes", **model_keys}
    recipe = Recipe.load(values | {"optimizer": {"name": name, "lr": 2e-3, "weight_decay": 0.1}})
    setups = [Setup(recipe, Registry(), Layout("cpu", "fp32", 1, 1), continued=False) for _ in range(2)]
    ours, theirs = (load_whole(setup.blueprint, setup.blueprint, "cpu", torch.float32) for setup in setups)
    for model in (ours, theirs):
        torch.manual_seed(0)
        for tensor in model.parameters():
            nn.init.normal_(tensor)
    optimizer = setups[0].spec.make_optimizer(lambda group: map(ours.get_parameter, group.names))
    apart = HeldApart(theirs, cuts, name)
    for _ in range(2):
        for one, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            one.grad = torch.randn_like(one) * torch.linspace(0.1, 3, one.numel()).view_as(one)
            other.grad = one.grad.clone()
        optimizer.step()
        apart.step()
    torch.testing.assert_close(dict(ours.named_parameters()), dict(theirs.named_parameters()), atol=2e-6, rtol=0)


@pytest.mark.parametrize("name", ["muon", "adafactor", "adamw"])
@pytest.mark.parametrize("family", FUSED)
def test_an_update_is_that_of_separate_tensors(family, name):
    config, cuts = FUSED[family]
    _assert_updates_are_those_apart(cuts, name, config=config)


def _second_of_experts(cut):
    return lambda tensor: [part for expert in range(4) for part in cut(tensor[:, expert::4])]


@pytest.mark.parametrize("name", ["muon", "adafactor"])
@pytest.mark.parametrize(
    ("family", "gate_and_up"),
    [("Mixtral", lambda t: t.chunk(2)), ("gpt-oss", lambda t: (t[::2], t[1::2])), ("Phi-3", None), ("GPT-2", None)],
)
def test_so_is_that_of_lora(tmp_path, family, gate_and_up, name):
    cuts = {
        "experts.base_layer.lora_B": _second_of_experts(gate_and_up),
        "experts.lora_B": _second_of_experts(lambda t: [t]),
        **dict.fromkeys(("experts.base_layer.lora_A", "experts.lora_A"), lambda t: t.chunk(4)),
        "qkv_proj.lora_B": lambda t: t.split([32, 16, 16]),
        "gate_up_proj.lora_B": lambda t: t.chunk(2),
        "c_attn.lora_B": lambda t: t.chunk(3),
    }
    tiny_model(FUSED[family][0]).save_pretrained(tmp_path)
    _assert_updates_are_those_apart(cuts, name, path=str(tmp_path), lora={"rank": 3})


def test_a_norm_for_each_head_is_no_matrix():
    config = TINY | {"model_type": "cohere", "use_qk_norm": True}
    values = {"task": "pretrain", "model": {"tokenizer": "bytes", "config": config}, "optimizer": {"name": "muon"}}
    recipe = Recipe.load(values | {"data": {"train": "-"}, "train": {"steps": 2}})
    groups = Setup(recipe, Registry(), Layout("cpu", "fp32", 1, 1), continued=False).spec.groups
    [group] = [group for group in groups if "model.layers.0.self_attn.q_norm.weight" in group.names]
    assert "model.norm.weight" in group.names and group.weight_decay == 0


@pytest.mark.parametrize(
    ("family", "name", "tour"),
    [
        ("Mixtral", "muon", ("bmtrain2", "fsdp")),
        ("gpt-oss", "adafactor", ("bmtrain3", "ddp")),
        *(
            pytest.param(
                family, name, tuple(one for one in LAYOUTS if "tp" not in one or family == "Phi-3"), marks=MORE
            )
            for family, name in (("gpt-oss", "muon"), ("Phi-3", "muon"), ("Phi-3", "adafactor"))
        ),
    ],
)
def test_a_run_through_the_layouts(tmp_path, family, name, tour):
    config, cuts = FUSED[family]
    tiny = Tiny(tmp_path, config, optimizer={"name": name}, train={"steps": max(6, len(tour)), "balance_loss": 0})
    found = toured(tiny, tour, max(1, 6 // len(tour)))
    tiny.assert_equals(tiny.plain(lambda model: HeldApart(model, cuts, name)), found)


@MORE
def test_an_exact_run_stays_exact(tmp_path):
    optimizer = {"name": "muon", "groups": [{"match": "qkv_proj", "optimizer": "adafactor"}]}
    tiny = Tiny(tmp_path, FUSED["Phi-3"][0], optimizer=optimizer)
    assert_a_tour_equals_one_rank(tiny, TOUR[:2], 3, train={"precision": "bf16"})


def test_a_run_under_way_keeps_its_tensors_whole(tmp_path):
    job = Job(tmp_path, "sft", FUSED["Phi-3"][0], optimizer={"name": "adafactor"}, train={"steps": 3})
    job.fit(stop_at=1, optimizer={"name": "adafactor", "split_fused": False})
    found, model = job.fit(), AutoModelForCausalLM.from_pretrained(job.start)
    optimizer = torch.optim.Adafactor(model.parameters(), 2e-3)
    for record, rows in zip(found, job.steps(), strict=True):
        (loss := job.loss(model, None, rows)).backward()
        assert record["loss"] == pytest.approx(loss.item(), abs=1e-5)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


_LATENT = {"num_key_value_heads": 4, "first_k_dense_replace": 1}
_MAMBA2 = {"num_heads": 8, "n_groups": 2, "state_size": 4, "chunk_size": 4}
OTHERS = [
    *((kind, {}) for kind in ("bloom", "ergo", "glm4", "gpt_bigcode", "granitemoeshared", "jetmoe", "llama4", "mpt")),
    *((kind, {}) for kind in ("minimax", "modernbert-decoder", "openai-gpt", "persimmon", "qwen3_5", "qwen3_next")),
    *(("falcon", {"multi_query": shared}) for shared in (False, True)),
    ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    ("gpt_bigcode", {"multi_query": False}),
    ("codegen", {"rotary_dim": 4}),
    ("deepseek_v3", _LATENT),
    ("lfm2", {"layer_types": ["conv", "full_attention"] * 2, "block_auto_adjust_ff_dim": False}),
    ("mamba", {"intermediate_size": 64}),
    ("mamba2", _MAMBA2),
]


@MORE
@pytest.mark.parametrize(("kind", "changes"), OTHERS)
def test_the_parts_are_those_that_the_forward_pass_uses(kind, changes):
    """With one part at zero, such as the values or the gate, whole parts get no gradient, and never some of one."""
    if kind not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    torch.manual_seed(0)
    model, ids = tiny_model(shrunk(kind, **changes)).eval(), torch.randint(256, (4, 24))
    fused, seen = fused_tensors(model), set()
    for name, tensor in model.named_parameters():
        parts = fused.get(tensor)
        if parts is None or parts.are_vectors or len(parts.rows.sizes + parts.columns.sizes) == 2:
            continue
        if (place := tuple(name.split(".")[-3:])) in seen:
            continue
        seen.add(place)
        numbers, first, silenced = torch.empty(tensor.shape), 0, 0
        for block, _ in parts.blocks(numbers):
            count = block.shape[1] * block.shape[2]
            block.copy_(torch.arange(first, first + count).view(*block.shape[1:3], 1, 1, 1, 1))
            first += count
        for bias in (one for key, one in model.named_parameters() if key.endswith("bias")):
            bias.data.zero_()
        whole = tensor.detach().clone()
        for number in range(first):
            tensor.data = whole * (numbers != number)
            [gradient] = torch.autograd.grad(model(ids, labels=ids, use_cache=False).loss, tensor)
            shares = [(gradient[numbers == other] == 0).float().mean().item() for other in range(first)]
            assert all(share == 1 or share < 0.2 for share in shares), (name, number, shares)
            silenced += 1 in shares
        tensor.data = whole
        # These parts go through a sigmoid or a norm, which has a gradient at zero.
        assert silenced or name.split(".")[-2] in ("q_proj", "in_proj_ba", "kv_a_proj_with_mqa"), name
    assert seen
