"""Experts that are divided among ranks, against plain transformers and peft loops."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.finetuning.support import Job
from tests.finetuning.test_families import in_full, with_lora
from tests.harness.families import FAMILIES
from tests.harness.layouts import layout_keys
from tests.harness.runs import TINY, TOLERANCES, Tiny, records
from tests.harness.shrunk import shrunk
from trainer_core import UserError
from trainer_core.cli import main

MODELS = {name: FAMILIES[name] for name in ("Mixtral", "Qwen3 MoE", "gpt-oss")}
MODELS["DeepSeek-V3"] = shrunk(
    "deepseek_v3", n_routed_experts=4, first_k_dense_replace=1, num_hidden_layers=3, num_key_value_heads=4
)
# 2 ranks, 4 ranks, 2 x 2 as shards and as copies, and then another engine.
TOUR = [("ep", 2), ("ep4", 4), ("ep", 4), ("hybrid+ep", 4), ("bmtrain3", 2)]
BIASES = ("e_score_correction_bias", "router.bias")
SHORT_TOUR = [("ep", 2), ("ddp", 1)]


def only(first, cases):
    return [pytest.param(case, marks=[pytest.mark.exhaustive] * (case != first)) for case in cases]


def assert_same_steps(found, expected):
    loss_gap, norm_gap = TOLERANCES["fp32"]
    for one, other in zip(found, expected, strict=True):
        assert one["loss"] == pytest.approx(other["loss"], abs=loss_gap, rel=0)
        assert one["grad_norm"] == pytest.approx(other["grad_norm"], rel=norm_gap)


@pytest.mark.parametrize("family", only("DeepSeek-V3", MODELS))
def test_a_run_equals_a_plain_loop_on_every_layout(tmp_path, family):
    job = Job(tmp_path, "sft", MODELS[family], train={"steps": 6}, checkpoint={"keep": 9})
    weights = load_file(file := job.start / "model.safetensors")
    has_bias = any(name.endswith(BIASES) for name in weights)
    for name, tensor in weights.items():  # so that expert 1 gets no token, and with it one of four ranks
        if name.endswith(BIASES):
            tensor[1] = -9
        elif not has_bias and name.endswith("embed_tokens.weight"):
            tensor[:, 0] = 3
        elif not has_bias and name.endswith("gate.weight"):
            tensor[1, 0] = -9
    save_file(weights, file, {"format": "pt"})
    if not has_bias:
        # The gradient of an unchosen expert's router is only rounding. With an eps of 1e-8, Adam magnifies that until
        # the plain loop itself routes a token differently in fp32 and in fp64.
        job.values["optimizer"]["eps"] = 1e-6
    plain, chosen = job.kind.from_pretrained(job.start), []
    for router in (module for module in plain.modules() if type(module).__name__.endswith("Router")):
        router.register_forward_hook(lambda _, __, output: chosen.append(output[2]))
    job.loss(plain, None, next(job.steps()))
    assert chosen and not any((one == 1).any() for one in chosen)
    in_full(job, TOUR)
    stored = json.loads((job.run / "checkpoints/step-00000002/manifest.json").read_text())["tensors"]
    name = next(name for name in stored if name.endswith("experts.down_proj"))
    count, *matrix = stored[name]["weight"]["shape"]
    for file in (job.run / "checkpoints/step-00000002").glob("rank-*"):
        with safe_open(file, "pt") as opened:
            assert opened.get_slice(f"{name}:exp_avg:0").get_shape() == [count // 4, *matrix]


@pytest.mark.parametrize("family", only("gpt-oss", MODELS))
def test_an_adapter_equals_pefts(tmp_path, family):
    assert with_lora(Job(tmp_path, "sft", MODELS[family], train={"steps": 3}), SHORT_TOUR) == "yes, experts too"


@pytest.mark.parametrize("check", only(in_full, [in_full, with_lora]))
def test_it_combines_with_tensor_and_context_parallelism(tmp_path, check):
    check(Job(tmp_path, "sft", MODELS["Qwen3 MoE"], train={"steps": 3}), [("tp+ep", 2), ("tp+cp+ep", 4)])


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", ["fsdp", "tp+cp"])
def test_fewer_experts_than_ranks_and_split_heads(tmp_path, layout):
    config = MODELS["Mixtral"] | {"num_local_experts": 2} if layout == "fsdp" else TINY
    in_full(Job(tmp_path, "sft", config, train={"steps": 3}), [(layout, 4), ("ddp", 1)])


def test_muon_and_the_balance_loss_take_the_steps_of_one_process(tmp_path):
    tiny = Tiny(tmp_path, MODELS["Mixtral"], optimizer={"name": "muon"}, train={"steps": 3, "balance_loss": 0.05})
    expected = tiny.fit(run_dir=str(tmp_path / "alone"))
    assert_same_steps(found := tiny.fit(2, **layout_keys("ep")), expected)
    assert found[-1]["balance_loss"] == pytest.approx(expected[-1]["balance_loss"], rel=1e-5)
    assert found[-1]["expert_load/1"] == expected[-1]["expert_load/1"]


@pytest.mark.exhaustive
def test_a_reference_model_and_generation(tmp_path):
    job = Job(tmp_path, "dpo", MODELS["Mixtral"], train={"steps": 3})
    job.assert_equals_plain_loop(job.kind.from_pretrained(job.start), job.fit(2, **layout_keys("ep")))
    keys = {"task": "sft", "eval": {"generate": {"max_new_tokens": 6}}}
    for name, ranks in (("ddp", 1), ("ep", 2)):
        job.fit(ranks, run_dir=str(tmp_path / name), **keys, **layout_keys(name))
    alone, divided = (records(tmp_path / name, "eval")[-1] for name in ("ddp", "ep"))
    assert divided == pytest.approx(alone | {key: divided[key] for key in divided if "time" in key}, abs=1e-5)


@pytest.mark.parametrize(
    ("config", "options", "train", "message"),
    [
        (TINY, {}, {}, "LlamaForCausalLM has no experts"),
        (MODELS["Mixtral"], {"strategy": "ddp"}, {}, "needs FSDP"),
        (MODELS["Mixtral"], {"expert_parallel": 3}, {}, "3 does not divide the model's 4 experts; the nearest .* is 2"),
        (MODELS["Mixtral"], {"expert_parallel": 4}, {}, "does not divide the number of ranks that shard the model, 2"),
        (MODELS["Mixtral"], {}, {"exact": True}, "train.exact: expert_parallel adds up several ranks' tokens"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, config, options, train, message):
    backends = {"pytorch": layout_keys("ep")["backends"]["pytorch"] | options}
    with pytest.raises(UserError, match=message):
        Job(tmp_path, "sft", config, backends=backends, train=train).fit(2)


def test_eval_verify_and_a_half_precision_export(tmp_path, capsys):
    job = Job(tmp_path, "sft", MODELS["DeepSeek-V3"], train={"steps": 1}, **layout_keys("ep"))
    weights = load_file(file := job.start / "model.safetensors")
    biases = {name: 7 + torch.arange(4) / 1000 for name in weights if "e_score" in name}
    save_file(weights | biases, file, {"format": "pt"})
    job.fit(2, checkpoint={"precision": "bf16"})
    found = load_file(job.run / "model/model.safetensors")
    assert all(torch.equal(found[name], bias) for name, bias in biases.items())
    assert found["lm_head.weight"].dtype == torch.bfloat16
    capsys.readouterr()
    assert main(["eval", str(job.run), "--json"]) == 0
    expected = records(job.run, "eval")[-1]["loss"]
    assert json.loads(capsys.readouterr().out)["valid"]["loss"] == pytest.approx(expected, abs=1e-5)
    assert main(["eval", str(job.run), "backends.pytorch.expert_parallel=4"]) == 2
    (file := tmp_path / "recipe.yaml").write_text(json.dumps(job.values))
    assert main(["verify", str(file), "--steps=2", "--env=pytorch"]) == 0


def plain_loop_with_a_bias(tiny, steps, rate):
    model = tiny.finished_model(tiny.folder / "start").train()
    routers = [module for module in model.modules() if hasattr(module, "e_score_correction_bias")]
    for router in routers:
        router.register_forward_hook(lambda module, _, output: setattr(module, "chosen", output[2]))
    optimizer, rows, losses = torch.optim.AdamW(model.parameters(), 2e-3, (0.9, 0.95), weight_decay=0), tiny.rows(), []
    for step in range(steps):
        ids = torch.stack([torch.tensor(rows[row]["input_ids"]) for row in range(7 * step, 7 * step + 7)])
        loss = torch.nn.functional.cross_entropy(model(ids[:, :-1]).logits.flatten(0, 1), ids[:, 1:].flatten())
        loss.backward()
        losses.append({"loss": loss.item(), "grad_norm": torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()})
        optimizer.step()
        optimizer.zero_grad()
        for router in routers:
            load = router.chosen.flatten().bincount(minlength=len(router.weight)).double()
            router.e_score_correction_bias += (rate * (load.mean() - load).sign()).float()
    return losses, {name: buffer for name, buffer in model.named_buffers() if "e_score" in name}


BIASED = (
    "deepseek_v3",
    "deepseek_v32",
    "dots1",
    "exaone_moe",
    "glm4_moe",
    "glm4_moe_lite",
    "glm_moe_dsa",
    "solar_open",
)


@pytest.mark.parametrize("kind", only("deepseek_v3", BIASED))
def test_a_bias_follows_the_whole_steps_counts(tmp_path, kind):
    keys = {"optimizer": {"weight_decay": 0}, "schedule": {"name": "constant", "warmup": 0}, "train": {"steps": 4}}
    config = shrunk(kind, num_key_value_heads=4, **{"dots1": {"n_shared_experts": 1}}.get(kind, {}))
    tiny = Tiny(tmp_path, config, **keys)
    expected, biases = plain_loop_with_a_bias(tiny, 4, 1e-3)
    for step, layout in enumerate(("ep", "deepspeed3") if kind == "deepseek_v3" else (), 1):
        tiny.fit(2, stop_at=step, **layout_keys(layout))
    assert_same_steps(tiny.fit(), expected)
    found = dict(tiny.finished_model(tiny.run / "model").named_buffers())
    assert biases and all(bias.any() and torch.equal(found[name], bias) for name, bias in biases.items())


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", ["ep", "bmtrain3", "deepspeed3"])
def test_a_bias_stays_in_fp32_in_half_precision(tmp_path, layout):
    tiny = Tiny(tmp_path, MODELS["DeepSeek-V3"], train={"steps": 1, "precision": "bf16"}, **layout_keys(layout))
    tiny.fit(2)
    biases = [one for name, one in load_file(tiny.run / "model/model.safetensors").items() if "e_score" in name]
    assert torch.cat(biases).abs().max() == torch.tensor(1e-3)


@pytest.mark.parametrize(
    ("task", "config", "model", "message"),
    [
        ("sft", MODELS["Mixtral"], {}, "is for the routers that docs/guides/experts.md lists"),
        ("sft", MODELS["DeepSeek-V3"], {"lora": {}}, "an adapter cannot hold the routers' biases"),
        ("dpo", MODELS["DeepSeek-V3"], {}, "needs a next-token loss"),
    ],
)
def test_a_bias_that_cannot_train_is_refused(tmp_path, task, config, model, message):
    with pytest.raises(UserError, match=f"train.balance_bias: {message}"):
        Job(tmp_path, task, config, model=model, train={"balance_bias": 0.01}).fit()
