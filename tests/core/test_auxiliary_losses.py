"""The z-loss against a plain loop, the balance loss against megatron-core, and a plugin's loss."""

import warnings
from functools import partial

import pytest
import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM

from tests.finetuning.support import Job
from tests.harness.families import FAMILIES
from tests.harness.layouts import layout_keys
from tests.harness.runs import TINY, Tiny, records
from trainer_core import EnvTrainer, UserError, hookimpl
from trainer_core.conformance.reference import bits_of
from trainer_core.model.kernels.chunk_scores import Scoring, Squash, by_fused_softmax, by_softmax
from trainer_core.model.kernels.chunked_loss import chunked_loss

MORE = pytest.mark.exhaustive
STEADY = {"schedule": {"name": "constant", "warmup": 0}, "optimizer": {"weight_decay": 0}}
TOUR = [("bmtrain3", 2), ("deepspeed3", 2), ("fsdp+cp", 2), ("ddp", 1)]


def megatrons_balance(logits, rows, function, weight):
    with warnings.catch_warnings(action="ignore"):
        moe = pytest.importorskip("megatron.core.transformer.moe.moe_utils")
    total = 0
    for row in logits.unflatten(0, (rows, -1)):
        chosen, scores = moe.compute_routing_scores_for_aux_loss(row, 2, function)
        total += moe.switch_load_balancing_loss_func(scores, chosen.sum(0), len(row), 2, row.shape[1], weight)
    return total / rows, sum(moe.compute_routing_scores_for_aux_loss(logits, 2, function)[0].float())


@pytest.mark.parametrize(
    ("family", "function", "tour"),
    [
        ("Mixtral", "softmax", TOUR),
        ("GLM-4.5", "sigmoid", TOUR[3:]),
        *(pytest.param(name, "softmax", TOUR[3:], marks=MORE) for name in ("Qwen3 MoE", "gpt-oss", "Gemma 4 MoE")),
    ],
)
def test_both_equal_a_plain_loop(tmp_path, family, function, tour):
    train = {"steps": 4, "z_loss": 0.01, "balance_loss": 0.1, "balance_bias": 0}
    tiny = Tiny(tmp_path, FAMILIES[family], train=train, model={"activation_checkpointing": 2}, **STEADY)
    for step, (layout, ranks) in enumerate(tour, 1):
        found = tiny.fit(ranks, stop_at=step if step < len(tour) else None, **layout_keys(layout))
    model, rows, routed = AutoModelForCausalLM.from_pretrained(tmp_path / "start"), tiny.rows(), {}

    def keep(layer, module, inputs, output):
        routed[layer] = output[0] if isinstance(output, tuple) else output

    for name, module in model.named_modules():
        if name.endswith(("mlp.gate", "mlp.router", "router.proj")):
            module.register_forward_hook(partial(keep, name.split(".")[2]))
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3, (0.9, 0.95), weight_decay=0)
    for step, record in enumerate(found):
        ids = torch.stack([torch.tensor(rows[row]["input_ids"]) for row in range(step * 7, step * 7 + 7)])
        logits = model(ids[:, :-1]).logits
        layers = {layer: megatrons_balance(scores, 7, function, 0.1) for layer, scores in routed.items()}
        terms = {
            "loss": functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()),
            "z_loss": 0.01 * logits.logsumexp(-1).square().mean(),
            "balance_loss": sum(loss for loss, _ in layers.values()),
        }
        sum(terms.values()).backward()
        terms |= {f"expert_load/{layer}": counts.max() / counts.mean() for layer, (_, counts) in layers.items()}
        assert {name: record[name] for name in terms} == pytest.approx(
            {k: v.item() for k, v in terms.items()}, abs=1e-5
        )
        assert record["grad_norm"] == pytest.approx(
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item(), rel=1e-4
        )
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("softmax", [by_softmax, by_fused_softmax])
def test_the_z_loss_goes_through_capped_logits(softmax):
    torch.manual_seed(0)
    inputs, labels = [torch.randn(shape, requires_grad=True) for shape in ((9, 8), (50, 8), (50,))], torch.arange(9)
    ours = chunked_loss(*inputs, labels, Scoring(Squash(0.5, 3.0), softmax, z_weight=0.1))
    logits = 3 * (functional.linear(*inputs) * 0.5 / 3).tanh()
    plain = functional.cross_entropy(logits, labels, reduction="sum")
    torch.testing.assert_close(ours, plain)
    whole = plain + 0.1 * logits.logsumexp(-1).square().sum()
    torch.testing.assert_close(torch.autograd.grad(ours, inputs), torch.autograd.grad(whole, inputs))


def test_padding_and_an_unfused_output_layer_change_neither(tmp_path):
    class Unfuses:
        @hookimpl
        def trainer_model_built(self, model):
            model.lm_head.register_forward_hook(lambda *_: None)

    job = Job(tmp_path, "sft", FAMILIES["Mixtral"], train={"steps": 2, "z_loss": 0.01, "balance_loss": 0.1})
    padded = job.fit(train={"micro_batch": 5}, data={"pack": False}, run_dir=str(tmp_path / "padded"))
    job.values["train"]["micro_batch"], job.values["data"]["pack"] = 1, False
    EnvTrainer(job.values, plugins=[Unfuses()]).fit()
    for ours, alone in zip(padded, records(job.run), strict=True):
        for name in ("z_loss", "balance_loss", "grad_norm", "expert_load/1"):
            assert ours[name] == pytest.approx(alone[name], rel=1e-5)


@MORE
def test_an_exact_run_stays_exact(tmp_path):
    tiny = Tiny(tmp_path, FAMILIES["Mixtral"], train={"steps": 4, "z_loss": 0.01, "balance_loss": 0.1, "exact": True})
    tiny.fit(2, stop_at=2, env="bmtrain")
    moved, alone = tiny.fit(3, **layout_keys("fsdp")), tiny.fit(run_dir=str(tmp_path / "alone"))
    assert bits_of(moved) == bits_of(alone)
    assert [(one["z_loss"], one["balance_loss"]) for one in moved] == [
        (one["z_loss"], one["balance_loss"]) for one in alone
    ]


@MORE
@pytest.mark.parametrize(("layout", "ranks", "lora"), [("ddp", 1, None), ("fsdp+cp", 2, None), ("ddp", 1, {"rank": 4})])
def test_compiling_changes_neither(tmp_path, layout, ranks, lora):
    train = {"steps": 3, "z_loss": 0.01, "balance_loss": 0.1, "hang_timeout": "20m"}
    tiny = Tiny(tmp_path, FAMILIES["Mixtral"], train=train, model={"lora": lora})
    expected = tiny.fit(run_dir=str(tmp_path / "eager"))
    for ours, theirs in zip(tiny.fit(ranks, train={"compile": True}, **layout_keys(layout)), expected, strict=True):
        for name in ("loss", "z_loss", "balance_loss", "grad_norm", "expert_load/1"):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-5)


@MORE
def test_the_balance_loss_evens_a_skewed_start(tmp_path):
    tiny = Tiny(
        tmp_path, FAMILIES["gpt-oss"] | {"num_local_experts": 8}, train={"steps": 200, "micro_batch": 7}, **STEADY
    )
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "start")
    for layer in model.model.layers:
        layer.mlp.router.bias.data[:2] = 2.0
    model.save_pretrained(tmp_path / "start")
    runs = [tiny.fit(run_dir=str(tmp_path / str(weight)), train={"balance_loss": weight}) for weight in (0, 0.1)]
    without, balanced = ([max(one["expert_load/0"], one["expert_load/1"]) for one in run] for run in runs)
    assert without[0] == balanced[0] > 3.5 and min(without[-5:]) > 3
    assert sum(balanced[-20:]) / 20 < 2  # one step has so few tokens that its load varies by 0.4 either way


def test_a_plugins_named_loss_is_trained_on_and_logged(tmp_path):
    class Doubles:
        def __init__(self, name):
            self.name = name

        @hookimpl
        def trainer_before_backward(self, loss):
            return {self.name: loss}

    tiny = Tiny(tmp_path, train={"steps": 1})
    with pytest.raises(UserError, match="returns a loss called lr"):
        EnvTrainer(tiny.recipe(), plugins=[Doubles("lr")]).fit()
    EnvTrainer(tiny.recipe(), plugins=[Doubles("second_loss")]).fit()
    [doubled], [plain] = records(tiny.run), tiny.fit(fresh=True)
    assert doubled["second_loss"] == doubled["loss"] == plain["loss"]
    assert doubled["grad_norm"] == pytest.approx(2 * plain["grad_norm"])


def test_only_active_experts_count_as_work(tmp_path):
    from tests.finetuning.test_published_formats import blueprint_of

    experts, dense = FAMILIES["Mixtral"], TINY | {"intermediate_size": 2 * 48}
    work = [
        blueprint_of(Job(tmp_path / str(n), "sft", one)).flops_per_token() for n, one in enumerate((experts, dense))
    ]
    assert work[0] == work[1] + 6 * 2 * 4 * 32  # the routers


@pytest.mark.parametrize(
    ("task", "key", "cause"), [("dpo", "z_loss", "next-token"), ("sft", "balance_loss", "has none")]
)
def test_one_that_cannot_apply_is_refused(tmp_path, task, key, cause):
    with pytest.raises(UserError, match=f"train.{key}: .*{cause}"):
        Job(tmp_path, task, train={key: 0.1}).fit()
